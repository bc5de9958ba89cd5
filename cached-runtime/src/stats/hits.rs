//! Counts L1 hits where no other thread writes.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Room for two runtimes' workers and a few other threads.
static THREADS: LazyLock<usize> =
    LazyLock::new(|| 8 + 2 * std::thread::available_parallelism().map_or(1, usize::from));

/// Hits of a value, and of a remembered "nothing". It has a cache line to itself.
#[derive(Default)]
#[repr(align(64))]
struct Tally([AtomicU64; 2]);

pub(crate) struct Hits {
    by_thread: Box<[Tally]>,
    other_threads: Tally,
}

impl Default for Hits {
    fn default() -> Self {
        let by_thread = (0..*THREADS).map(|_| Tally::default()).collect();
        Self { by_thread, other_threads: Tally::default() }
    }
}

impl Hits {
    /// `thread` is a small number that no other living thread has.
    #[inline(always)]
    pub fn count(&self, thread: usize, is_null: bool) {
        let kind = usize::from(is_null);
        match self.by_thread.get(thread) {
            Some(Tally(own)) => own[kind].store(own[kind].load(Relaxed) + 1, Relaxed),
            None => _ = self.other_threads.0[kind].fetch_add(1, Relaxed),
        }
    }

    pub fn total(&self, is_null: bool) -> u64 {
        let tallies = self.by_thread.iter().chain([&self.other_threads]);
        tallies.map(|tally| tally.0[usize::from(is_null)].load(Relaxed)).sum()
    }
}
