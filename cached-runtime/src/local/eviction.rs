//! Decides what stays in L1. mini-moka holds no values here, only their weights.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crossbeam_queue::SegQueue;
use mini_moka::sync::{Cache, ConcurrentCacheExt};

use super::Id;

/// An entry's key in mini-moka. Inserting an equal key twice can crash mini-moka, so the id,
/// which is never reused, is part of `Eq`. It is not hashed, so popularity outlives an entry.
struct Ticket {
    hash: u64,
    id: Id,
    /// mini-moka has no eviction listener: dropping the inserted ticket reports it.
    dropped: Option<Arc<SegQueue<Id>>>,
}

impl Ticket {
    fn lookup(hash: u64, id: Id) -> Self {
        Self { hash, id, dropped: None }
    }
}

impl Hash for Ticket {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

impl PartialEq for Ticket {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Ticket {}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(dropped) = &self.dropped {
            dropped.push(self.id);
        }
    }
}

pub(super) struct Eviction {
    weights: Cache<Ticket, u32, super::Hasher>,
    dropped: Arc<SegQueue<Id>>,
}

impl Eviction {
    pub fn new(capacity: u64) -> Self {
        let builder = Cache::builder().max_capacity(capacity).weigher(|_, weight: &u32| *weight);
        Self { weights: builder.build_with_hasher(Default::default()), dropped: Arc::default() }
    }

    /// The miss that led here counts towards the key's popularity too.
    pub fn offer(&self, hash: u64, id: Id, weight: u32) {
        self.touch(hash, id);
        self.weights.insert(Ticket { hash, id, dropped: Some(self.dropped.clone()) }, weight);
    }

    pub fn touch(&self, hash: u64, id: Id) {
        self.weights.get(&Ticket::lookup(hash, id));
    }

    pub fn withdraw(&self, hash: u64, id: Id) {
        self.weights.invalidate(&Ticket::lookup(hash, id));
    }

    /// Decides on the offers that mini-moka has put off.
    pub fn settle(&self) {
        self.weights.sync();
    }

    /// An entry that was evicted, turned down or withdrawn.
    pub fn next_dropped(&self) -> Option<Id> {
        self.dropped.pop()
    }
}
