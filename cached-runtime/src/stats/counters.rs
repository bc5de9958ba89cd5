//! The live figures of one template, and their snapshot.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::Serialize;

use super::hits::Hits;

#[derive(Default)]
pub(crate) struct Count(AtomicU64);

impl Count {
    pub fn add(&self, amount: u64) {
        if amount > 0 {
            self.0.fetch_add(amount, Relaxed);
        }
    }

    pub fn sub(&self, amount: u64) {
        self.0.fetch_sub(amount, Relaxed);
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Default)]
pub(crate) struct Timer {
    count: Count,
    total_nanos: Count,
    max_nanos: AtomicU64,
    #[cfg(feature = "metrics")]
    pub(super) histogram: parking_lot::RwLock<Option<metrics::Histogram>>,
}

impl Timer {
    pub fn record(&self, took: Duration) {
        let nanos = took.as_nanos() as u64;
        #[cfg(feature = "metrics")]
        if let Some(histogram) = &*self.histogram.read() {
            histogram.record(took);
        }
        self.count.add(1);
        self.total_nanos.add(nanos);
        if nanos > self.max_nanos.load(Relaxed) {
            self.max_nanos.fetch_max(nanos, Relaxed);
        }
    }

    fn snapshot(&self) -> Latency {
        Latency {
            count: self.count.get(),
            total: Duration::from_nanos(self.total_nanos.get()),
            max: Duration::from_nanos(self.max_nanos.load(Relaxed)),
        }
    }
}

/// How long something took, over all the times that it happened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Latency {
    /// How often it happened.
    pub count: u64,
    /// All those times together.
    pub total: Duration,
    /// The longest.
    pub max: Duration,
}

impl Latency {
    /// The mean, or zero if it never happened.
    pub fn mean(&self) -> Duration {
        self.total.div_f64(self.count.max(1) as f64)
    }
}

macro_rules! figures {
    (counts { $($(#[doc = $count_doc:literal])* $count:ident,)* } levels { $($(#[doc = $level_doc:literal])* $level:ident,)* }) => {
        #[derive(Default)]
        pub(crate) struct Counters {
            pub fast_hits: Hits,

            $(pub $count: Count,)*
            $(pub $level: Count,)*
            pub load_latency: Timer,
            pub l2_latency: Timer,
        }

        /// The figures of one key template, since the cache was built. A batch counts each key.
        #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
        #[non_exhaustive]
        pub struct FamilyStats {
            /// The key template, or the name of a [`Policy`](crate::Policy).
            pub template: &'static str,
            $($(#[doc = $count_doc])* pub $count: u64,)*
            $($(#[doc = $level_doc])* pub $level: u64,)*
            /// The time spent in the loader.
            pub load_latency: Latency,
            /// The time spent waiting for replies from L2.
            pub l2_latency: Latency,
        }

        impl Counters {
            pub fn snapshot(&self, template: &'static str) -> FamilyStats {
                let mut stats = FamilyStats {
                    template,
                    $($count: self.$count.get(),)*
                    $($level: self.$level.get(),)*
                    load_latency: self.load_latency.snapshot(),
                    l2_latency: self.l2_latency.snapshot(),
                };
                let nulls = self.fast_hits.total(true);
                stats.l1_hits = self.fast_hits.total(false) + nulls;
                stats.null_hits += nulls;
                stats
            }
        }

        impl FamilyStats {
            /// Those of the counts, and then those of the levels.
            #[cfg(feature = "metrics")]
            pub(super) const DESCRIPTIONS: &[&str] = &[$(concat!($($count_doc),*),)* $(concat!($($level_doc),*),)*];

            /// The figures that only grow, by name.
            pub(super) fn counts(&self) -> Vec<(&'static str, u64)> {
                vec![$((stringify!($count), self.$count)),*]
            }

            /// The figures that go up and down, by name.
            pub(super) fn levels(&self) -> Vec<(&'static str, u64)> {
                vec![$((stringify!($level), self.$level)),*]
            }
        }
    };
}

impl Counters {
    pub fn answers(&self) -> u64 {
        let counts =
            [&self.l2_hits, &self.null_hits, &self.stale_answers, &self.loads].map(Count::get);
        self.fast_hits.total(false) + self.fast_hits.total(true) + counts.iter().sum::<u64>()
    }
}

figures! {
    counts {
        /// Answers from process memory.
        l1_hits,
        /// Fresh answers from L2.
        l2_hits,
        /// Those of the hits that were a remembered "nothing", and answers from `known_keys`.
        null_hits,
        /// Answers past `l2_ttl`, under `stale_while_revalidate` or `stale_if_error`.
        stale_answers,
        /// Hits that were compared with a run of the loader.
        verified_hits,
        /// Keys whose hits differed from their loader's value, with no invalidation to explain it.
        outdated_hits,
        /// Runs of the loader. A batch is one run.
        loads,
        /// Runs that returned an error or panicked.
        load_errors,
        /// Waits for someone else's load, here or on another instance.
        waits,
        /// Calls turned away by `shed_after`.
        shed,
        /// Calls that were not cached, because their connection may have been in a transaction.
        in_transaction,
        /// Loaded values that an invalidation overtook, and that were therefore not stored.
        refused_fills,
        /// Entries in L2 that were damaged, or written for another function, type or version.
        mismatches,
        /// Values kept out of L2 for their size, their dependencies or their serde impls.
        unstorable,
        /// Requests to L2 that failed or timed out.
        l2_errors,
        /// Entries that left L1, or were not admitted, for lack of room.
        evictions,
    }
    levels {
        /// Entries now in L1.
        entries,
        /// Their estimated size, bookkeeping included.
        bytes,
    }
}
