//! How a caller learns what has become of its invalidation.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use smallvec::SmallVec;
use tokio::sync::SetOnce;

/// One attempt to deliver a batch of keys, or some prefixes.
#[derive(Default)]
pub(super) struct Attempt {
    /// Until a batch is sent, it also stands for later invalidations of its keys.
    pub is_sent: AtomicBool,
    /// Whether each was delivered, or an empty list if none was.
    pub outcome: SetOnce<Vec<bool>>,
}

/// The attempts that an invalidation is in.
#[derive(Default)]
pub(crate) struct Receipt {
    /// With its places in each.
    pub(super) batches: SmallVec<(Arc<Attempt>, Range<usize>), 1>,
    pub(super) scan: Option<Arc<Attempt>>,
}

impl Receipt {
    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    pub(super) fn add(&mut self, attempt: &Arc<Attempt>, place: usize) {
        match self.batches.last_mut() {
            Some((last, places)) if Arc::ptr_eq(last, attempt) && places.end == place => {
                places.end += 1
            }
            _ => self.batches.push((attempt.clone(), place..place + 1)),
        }
    }
}
