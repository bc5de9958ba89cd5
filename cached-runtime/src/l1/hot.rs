//! The keys that the latest sampled hits went to.

use std::collections::HashMap;

use super::Hasher;
use crate::key::{EntryId, Name};

/// Counts are halved after this many samples, which also bounds the table at twice as many keys.
const HALVE_AFTER: u32 = 1_024;
/// Each tick counts as this many samples, so that a quiet cache forgets too.
const SAMPLES_PER_TICK: u32 = 10;

/// A key counts as hot from 1% of the samples, and this many of them.
const HOT_FROM: u32 = 8;

#[derive(Default)]
pub(super) struct HotKeys {
    /// Each key's samples, and its name once a tick has looked that up.
    keys: HashMap<EntryId, (u32, Option<Name>), Hasher>,
    total: u32,
    since_halving: u32,
}

impl HotKeys {
    pub fn record(&mut self, id: EntryId) {
        self.keys.entry(id).or_default().0 += 1;
        self.total += 1;
        self.age(1);
    }

    pub fn tidy(&mut self, name_of: impl Fn(EntryId) -> Option<Name>) {
        self.age(SAMPLES_PER_TICK);
        for (id, (_, name)) in &mut self.keys {
            if name.is_none() {
                *name = name_of(*id);
            }
        }
    }

    fn age(&mut self, samples: u32) {
        self.since_halving += samples;
        if self.since_halving >= HALVE_AFTER {
            self.keys.values_mut().for_each(|(samples, _)| *samples /= 2);
            self.keys.retain(|_, (samples, _)| *samples > 0);
            self.total = self.total.div_ceil(2);
            self.since_halving = 0;
        }
    }

    pub fn is_hot(&self, id: EntryId) -> bool {
        self.keys.get(&id).is_some_and(|(samples, _)| *samples >= HOT_FROM.max(self.total / 100))
    }

    /// The `count` hottest keys, each with its share of the samples.
    #[cfg(feature = "admin")]
    pub fn top(&self, count: usize) -> Vec<(EntryId, Name, f64)> {
        let share = |samples: u32| f64::from(samples) / f64::from(self.total);
        let named = self
            .keys
            .iter()
            .filter_map(|(id, (samples, name))| Some((*id, name.clone()?, share(*samples))));
        let mut all = Vec::from_iter(named);
        all.sort_unstable_by(|a, b| b.2.total_cmp(&a.2).then_with(|| a.1.cmp(&b.1)));
        all.truncate(count);
        all
    }
}
