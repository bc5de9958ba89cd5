//! Decides what stays in L1. mini-moka holds no values here, only their weights.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crossbeam_queue::SegQueue;
use mini_moka::sync::{Cache, ConcurrentCacheExt};

use super::Id;
use super::holders::{Entry, Holders};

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
    capacity: u64,
    used: u64,
    /// Until L1 is half full there is nothing to decide, and mini-moka is told nothing. From
    /// then on this is the place up to which it has heard of the older entries.
    caught_up: Option<usize>,
    is_sketch_sized: bool,
}

impl Eviction {
    pub fn new(capacity: u64) -> Self {
        let builder = Cache::builder().max_capacity(capacity).weigher(|_, weight: &u32| *weight);
        let weights = builder.build_with_hasher(Default::default());
        Self {
            weights,
            dropped: Arc::default(),
            capacity,
            used: 0,
            caught_up: None,
            is_sketch_sized: false,
        }
    }

    pub fn add(&mut self, id: Id, holders: &mut Holders) {
        let Some((_, _, entry)) = holders.entry_at(id.place()) else { return };
        let weight = u64::from(entry.weight);
        self.used += weight;
        let Some(mut place) = self.caught_up.or((self.used > self.capacity / 2).then_some(0))
        else {
            return;
        };
        // Twice the new weight in older entries, so that all are known before L1 is full.
        let mut offered = 0;
        while offered < 2 * weight && place < holders.places() {
            offered += self.offer(place, holders);
            place += 1;
        }
        self.caught_up = Some(place);
        self.offer(id.place(), holders);
    }

    /// Returns the weight that is new to mini-moka.
    fn offer(&mut self, place: usize, holders: &mut Holders) -> u64 {
        let Some((id, hash, entry)) =
            holders.entry_at(place).filter(|(.., entry)| !entry.is_offered)
        else {
            return 0;
        };
        entry.is_offered = true;
        if !self.is_sketch_sized && self.weights.weighted_size() > self.capacity / 20 * 9 {
            self.size_sketch();
        }
        // The miss that led here counts towards the key's popularity too.
        self.weights.get(&Ticket::lookup(hash, id));
        self.weights.insert(Ticket { hash, id, dropped: Some(self.dropped.clone()) }, entry.weight);
        entry.weight.into()
    }

    /// mini-moka sizes its popularity sketch once, when half full, to its entries times how full
    /// it is: a quarter of what it will hold. A moment of ballast doubles that.
    fn size_sketch(&mut self) {
        self.is_sketch_sized = true;
        self.settle();
        let room = self.capacity.saturating_sub(self.weights.weighted_size());
        self.weights.insert(Ticket::lookup(0, Id::NOBODY), room.try_into().unwrap_or(u32::MAX));
        self.settle();
        self.weights.invalidate(&Ticket::lookup(0, Id::NOBODY));
        self.settle();
    }

    pub fn touch(&self, hash: u64, id: Id) {
        if self.caught_up.is_some() {
            self.weights.get(&Ticket::lookup(hash, id));
        }
    }

    pub fn withdraw(&mut self, hash: u64, id: Id, entry: &Entry) {
        self.used -= u64::from(entry.weight);
        if entry.is_offered {
            self.weights.invalidate(&Ticket::lookup(hash, id));
        }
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
