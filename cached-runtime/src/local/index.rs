//! The part of L1 that a hit reads: no lock, no allocation, and no write to shared memory
//! except while samples are wanted.

use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering};

use crossbeam_queue::ArrayQueue;
use crossbeam_utils::CachePadded;
use papaya::{Guard, ResizeMode};

use super::{Hasher, Id};
use crate::clock::Deadline;
use crate::entry::Value;
use crate::key::{Packed, Packer};
use crate::stats::Counters;

/// The most hits that are reported between two looks at the samples.
pub(super) const SAMPLES: usize = 256;

pub(super) struct Slot {
    pub value: Value,
    pub deadline: Deadline,
    pub counters: Arc<Counters>,
    pub id: Id,
    pub is_null: bool,
}

pub(crate) struct Index {
    slots: papaya::HashMap<Packed, Slot, Hasher>,
    /// How many more hits should report themselves. Misses raise it, since what to evict
    /// matters only while there are misses; so does the passing of time, for the hot keys.
    wanted: CachePadded<AtomicIsize>,
    samples: ArrayQueue<Id>,
}

impl Index {
    pub(super) fn new() -> Self {
        // Writers take turns anyway, and an unfinished resize would slow every hit.
        let slots =
            papaya::HashMap::builder().hasher(Hasher::default()).resize_mode(ResizeMode::Blocking);
        let wanted = AtomicIsize::new(SAMPLES as isize).into();
        Self { slots: slots.build(), wanted, samples: ArrayQueue::new(SAMPLES) }
    }

    /// Gives the live value under `key` to `read`, and counts the hit if `read` takes it.
    #[inline(always)]
    pub fn hit<R>(&self, key: &Packer, read: impl FnOnce(&Value) -> Option<R>) -> Option<R> {
        let guard = self.slots.guard();
        let slot = self.slots.get(key, &guard).filter(|slot| slot.deadline.is_ahead())?;
        self.count(slot);
        read(&slot.value)
    }

    /// The same, for a call that is already off the fast path.
    pub(super) fn get(&self, key: &Packed) -> Option<(Id, Value)> {
        let slots = self.slots.pin();
        let slot = slots.get(key).filter(|slot| slot.deadline.is_ahead())?;
        self.count(slot);
        Some((slot.id, slot.value.clone()))
    }

    #[inline(always)]
    fn count(&self, slot: &Slot) {
        slot.counters.count_l1_hit(slot.is_null);
        if self.wanted.load(Ordering::Relaxed) > 0 {
            self.sample(slot.id);
        }
    }

    #[cold]
    fn sample(&self, id: Id) {
        self.wanted.fetch_sub(1, Ordering::Relaxed);
        let _ = self.samples.push(id);
    }

    pub(super) fn next_sample(&self) -> Option<Id> {
        self.samples.pop()
    }

    pub(super) fn want_samples(&self, more: usize) {
        let wanted = self.wanted.load(Ordering::Relaxed).max(0) as usize;
        if wanted < SAMPLES {
            self.wanted.store(SAMPLES.min(wanted + more) as isize, Ordering::Relaxed);
        }
    }

    /// Returns the id of the entry that it replaces.
    pub(super) fn insert(&self, key: Packed, slot: Slot) -> Option<Id> {
        self.slots.pin().insert(key, slot).map(|old| old.id)
    }

    /// Removes the entry `id`, and not one that has replaced it.
    pub(super) fn remove(&self, key: &Packed, id: Id) {
        let _ = self.slots.pin().remove_if(key, |_, slot| slot.id == id);
    }

    /// Frees what this thread has removed. Left alone, that waits for a batch to fill up.
    pub(super) fn reclaim(&self) {
        self.slots.guard().flush();
    }
}
