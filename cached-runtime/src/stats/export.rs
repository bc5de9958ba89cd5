//! Reports snapshots to the `metrics` facade, so that a hit never has to.

use metrics::Histogram;
use parking_lot::Mutex;

use super::{Breaker, Counters, FamilyStats, Stats};

const LOAD_DURATION: &str = "cache_load_duration_seconds";
const L2_DURATION: &str = "cache_l2_request_duration_seconds";
const BREAKER_OPEN: &str = "cache_breaker_open";
const QUEUED: &str = "cache_queued_invalidations";

/// Runs the statements for each version of `metrics`, under the name `facade`. Each version has
/// its own global recorder, and an exporter installs itself in only one.
macro_rules! on_each_facade {
    ($($statements:tt)*) => {{
        {
            use metrics as facade;
            $($statements)*
        }
        #[cfg(feature = "metrics-0-24")]
        {
            use metrics_0_24 as facade;
            $($statements)*
        }
    }};
}

pub(crate) struct Exporter {
    namespace: String,
    last: Mutex<Option<Stats>>,
}

impl Exporter {
    pub fn new(namespace: &str) -> Self {
        Self { namespace: namespace.into(), last: Mutex::default() }
    }

    /// Kubernetes takes the label `namespace` for itself.
    fn labels(&self, template: &str) -> [(&'static str, String); 2] {
        [("cache", self.namespace.clone()), ("template", template.into())]
    }

    /// Has the latencies go straight to the recorder that is installed now.
    pub fn attach(&self, template: &str, counters: &Counters) {
        for (name, timer) in
            [(LOAD_DURATION, &counters.load_latency), (L2_DURATION, &counters.l2_latency)]
        {
            *timer.histogram.write() = Some(histogram(name, &self.labels(template)));
        }
    }

    /// Adds what has changed since the last time, so that the counters of several caches sum up.
    pub fn export(&self, now: Stats) {
        describe();
        let mut last = self.last.lock();
        let unseen = FamilyStats::default();
        for family in &now.families {
            let earlier = last.as_ref().and_then(|stats| stats.family(family.template));
            let labels = self.labels(family.template);
            for ((name, now), (_, before)) in
                family.counts().into_iter().zip(earlier.unwrap_or(&unseen).counts())
            {
                on_each_facade!(
                    facade::counter!(counter_name(name), &labels).increment(now - before)
                );
            }
            for (name, level) in family.levels() {
                on_each_facade!(facade::gauge!(gauge_name(name), &labels).set(level as f64));
            }
        }
        let labels = [("cache", self.namespace.clone())];
        on_each_facade! {
            facade::gauge!(BREAKER_OPEN, &labels).set(u8::from(now.breaker == Breaker::Open));
            facade::gauge!(QUEUED, &labels).set(now.queued_invalidations as f64);
        }
        *last = Some(now);
    }
}

#[cfg(not(feature = "metrics-0-24"))]
fn histogram(name: &'static str, labels: &[(&'static str, String); 2]) -> Histogram {
    metrics::histogram!(name, labels)
}

#[cfg(feature = "metrics-0-24")]
fn histogram(name: &'static str, labels: &[(&'static str, String); 2]) -> Histogram {
    struct Both(Histogram, metrics_0_24::Histogram);

    impl metrics::HistogramFn for Both {
        fn record(&self, value: f64) {
            self.0.record(value);
            self.1.record(value);
        }
    }

    let both = Both(metrics::histogram!(name, labels), metrics_0_24::histogram!(name, labels));
    Histogram::from_arc(std::sync::Arc::new(both))
}

fn counter_name(figure: &str) -> String {
    format!("cache_{figure}_total")
}

fn gauge_name(figure: &str) -> String {
    format!("cache_l1_{figure}")
}

/// Each time, since a recorder may be installed after the cache was built.
fn describe() {
    let figures = FamilyStats::default();
    let mut texts = FamilyStats::DESCRIPTIONS.iter().map(|text| text.trim());
    for ((name, _), text) in figures.counts().into_iter().zip(&mut texts) {
        on_each_facade!(facade::describe_counter!(counter_name(name), text));
    }
    for ((name, _), text) in figures.levels().into_iter().zip(texts) {
        on_each_facade!(facade::describe_gauge!(gauge_name(name), text));
    }
    on_each_facade! {
        let seconds = facade::Unit::Seconds;
        facade::describe_histogram!(LOAD_DURATION, seconds, "The time of each run of the loader.");
        facade::describe_histogram!(L2_DURATION, seconds, "The time of each request to L2.");
        facade::describe_gauge!(BREAKER_OPEN, "1 while L2, or one of its primaries, is not in use.");
        facade::describe_gauge!(QUEUED, "Invalidations that L2 has not confirmed yet.");
    }
}
