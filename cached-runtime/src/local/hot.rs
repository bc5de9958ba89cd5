//! The keys that the latest sampled hits went to.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use super::Hasher;
use crate::family::Site;
use crate::key::Name;

/// Counts are halved after this many samples, which also bounds the table at twice as many keys.
const HALVE_AFTER: u32 = 1_024;
/// And at least this often, so that a quiet cache forgets too.
const HALVE_EVERY: Duration = Duration::from_secs(10);

/// A key counts as hot from 1% of the samples, and this many of them.
const HOT_FROM: u32 = 8;

#[derive(Clone)]
pub(crate) struct Heat {
    pub name: Name,
    pub site: &'static Site,
    pub samples: u32,
}

pub(crate) struct Hot {
    keys: HashMap<u64, Heat, Hasher>,
    total: u32,
    fresh: u32,
    halved: Instant,
}

impl Hot {
    pub(super) fn new() -> Self {
        Self { keys: HashMap::default(), total: 0, fresh: 0, halved: Instant::now() }
    }

    pub(super) fn record(&mut self, hash: u64, name: &Name, site: &'static Site) {
        self.keys
            .entry(hash)
            .or_insert_with(|| Heat { name: name.clone(), site, samples: 0 })
            .samples += 1;
        self.total += 1;
        self.fresh += 1;
        if self.fresh >= HALVE_AFTER {
            self.halve();
        }
    }

    pub(super) fn age(&mut self) {
        if self.halved.elapsed() >= HALVE_EVERY {
            self.halve();
        }
    }

    fn halve(&mut self) {
        self.keys.retain(|_, heat| {
            heat.samples /= 2;
            heat.samples > 0
        });
        (self.total, self.fresh, self.halved) = (self.total.div_ceil(2), 0, Instant::now());
    }

    pub(super) fn is_hot(&self, hash: u64) -> bool {
        self.keys.get(&hash).is_some_and(|heat| heat.samples >= HOT_FROM.max(self.total / 100))
    }

    /// The `count` hottest keys, each with its share of the samples.
    pub fn top(&self, count: usize) -> Vec<(Heat, f64)> {
        let mut all: Vec<&Heat> = self.keys.values().collect();
        all.sort_unstable_by(|a, b| b.samples.cmp(&a.samples).then_with(|| a.name.cmp(&b.name)));
        let share = |heat: &Heat| f64::from(heat.samples) / f64::from(self.total);
        all.into_iter().take(count).map(|heat| (heat.clone(), share(heat))).collect()
    }
}
