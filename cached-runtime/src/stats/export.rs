//! Reports snapshots to the `metrics` facade, so that a hit never has to.

use std::time::{Duration, Instant};

use metrics::{counter, gauge};
use parking_lot::Mutex;

use super::{Breaker, FamilyStats, Stats};

const EXPORT_EVERY: Duration = Duration::from_millis(500);

pub(crate) struct Exporter {
    namespace: String,
    last: Mutex<(Instant, Option<Stats>)>,
}

impl Exporter {
    pub fn new(namespace: &str) -> Self {
        Self { namespace: namespace.into(), last: Mutex::new((Instant::now(), None)) }
    }

    pub fn export_if_due(&self, stats: impl FnOnce() -> Stats) {
        let mut last = self.last.lock();
        if last.0.elapsed() >= EXPORT_EVERY {
            let now = stats();
            export(&self.namespace, last.1.as_ref(), &now);
            *last = (Instant::now(), Some(now));
        }
    }
}

/// Adds what has changed since `before`, so that the counters of several caches sum up.
fn export(namespace: &str, before: Option<&Stats>, now: &Stats) {
    let unseen = FamilyStats::default();
    for family in &now.families {
        let earlier = before.and_then(|stats| stats.family(family.template)).unwrap_or(&unseen);
        let labels =
            [("namespace", namespace.to_owned()), ("template", family.template.to_owned())];
        for ((name, now), (_, before)) in totals(family).into_iter().zip(totals(earlier)) {
            counter!(format!("cache_{name}_total"), &labels).increment(now - before);
        }
        for (name, level) in family.levels() {
            gauge!(format!("cache_l1_{name}"), &labels).set(level as f64);
        }
    }
    let labels = [("namespace", namespace.to_owned())];
    gauge!("cache_breaker_open", &labels).set(u8::from(now.breaker == Breaker::Open));
    gauge!("cache_queued_invalidations", &labels).set(now.queued_invalidations as f64);
}

fn totals(family: &FamilyStats) -> Vec<(&'static str, u64)> {
    let mut totals = family.counts();
    totals.extend([
        ("load_microseconds", family.load_latency.total.as_micros() as u64),
        ("l2_requests", family.l2_latency.count),
        ("l2_microseconds", family.l2_latency.total.as_micros() as u64),
    ]);
    totals
}
