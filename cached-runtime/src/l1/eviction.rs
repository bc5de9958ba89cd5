//! Decides what stays in L1. mini-moka is the policy, and holds only ids and weights.
//!
//! Its single-threaded cache takes about half the memory of its concurrent one for each entry,
//! but is not `Send`. So it lives on a thread of its own, and hears of changes in batches.

use std::cell::RefCell;
use std::mem::{ManuallyDrop, take};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};
use std::sync::mpsc::{Receiver, Sender, channel};

use mini_moka::unsync::Cache;

use super::Hasher;
use super::table::ENTRY_OVERHEAD;
use crate::key::EntryId;

/// A batch is sent at this length, or when it adds this part of the capacity. L1 can exceed its
/// capacity by two batches.
const BATCH_LEN: usize = 4_096;
const BATCHES_PER_CAPACITY: u64 = 64;

/// Turns keys away before their values are copied.
pub(super) struct Admission {
    pub capacity: u64,
    pub used: AtomicU64,
    /// Fingerprints of keys that were offered lately. A new one overwrites an older one.
    offered: OnceLock<Box<[AtomicU16]>>,
}

impl Admission {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, used: 0.into(), offered: OnceLock::new() }
    }

    /// A full L1 takes a key at its second offer. mini-moka would nearly always refuse the first.
    pub fn admits(&self, id: EntryId, weight: u32) -> bool {
        if self.used.load(Relaxed) + u64::from(weight) <= self.capacity {
            return true;
        }
        let len = self.capacity / ENTRY_OVERHEAD as u64 + 1;
        let offered = self.offered.get_or_init(|| (0..len).map(|_| 0.into()).collect());
        let fingerprint = (id >> 56 << 8 | id >> 24 & 0xff) as u16;
        offered[(id % len) as usize].swap(fingerprint, Relaxed) == fingerprint
    }

    /// Until then there is nothing to decide, so a roomy L1 needs neither the thread nor
    /// mini-moka's memory.
    pub fn needs_policy(&self) -> bool {
        self.used.load(Relaxed) > self.capacity / 20 * 9
    }
}

#[derive(Clone, Copy)]
pub(super) enum Change {
    Used(EntryId),
    Inserted(EntryId, u32),
    Removed(EntryId),
}

pub(super) struct Policy {
    capacity: u64,
    batch: Vec<Change>,
    batch_weight: u64,
    batches: Sender<Vec<Change>>,
    /// One answer for each batch. There is always exactly one that has not been read.
    evicted: Receiver<Vec<EntryId>>,
}

impl Policy {
    /// The thread ends when this is dropped.
    pub fn start(capacity: u64, entries: impl Iterator<Item = (EntryId, u32)>) -> Self {
        let mut first = Vec::from_iter(entries.map(|(id, weight)| Change::Inserted(id, weight)));
        // mini-moka sizes its popularity sketch once, when it is half full, to its entries times
        // how full it is. We insert and remove one heavy dummy entry, so that it is large enough.
        let dummy = (capacity / 2).try_into().unwrap_or(u32::MAX);
        first.extend([Change::Inserted(0, dummy), Change::Removed(0)]);
        let ((batches, received), (answers, evicted)) = (channel(), channel());
        std::thread::spawn(move || {
            let builder = Cache::builder().max_capacity(capacity).weigher(|_, weight| *weight);
            let mut cache = builder.build_with_hasher(Hasher::default());
            for batch in [first].into_iter().chain(received) {
                let _ = answers.send(apply(&mut cache, batch));
            }
        });
        Self { capacity, batch: Vec::new(), batch_weight: 0, batches, evicted }
    }

    pub fn record(&mut self, change: Change) {
        if let Change::Inserted(_, weight) = change {
            self.batch_weight += u64::from(weight);
        }
        self.batch.push(change);
    }

    /// If the batch is full or `force` is set, sends it and returns what the one before evicted.
    /// The thread has had a whole batch's time for that, so this rarely waits.
    pub fn exchange(&mut self, force: bool) -> Vec<EntryId> {
        if !force
            && self.batch.len() < BATCH_LEN
            && self.batch_weight <= self.capacity / BATCHES_PER_CAPACITY
        {
            return Vec::new();
        }
        self.batch_weight = 0;
        let _ = self.batches.send(take(&mut self.batch));
        self.evicted.recv().unwrap_or_default()
    }
}

thread_local! {
    static DROPPED: RefCell<Vec<EntryId>> = const { RefCell::new(Vec::new()) };
}

/// mini-moka has no eviction listener, so its keys report when they are dropped.
#[derive(PartialEq, Eq, Hash)]
struct Key(EntryId);

impl Drop for Key {
    fn drop(&mut self) {
        DROPPED.with_borrow_mut(|dropped| dropped.push(self.0));
    }
}

fn apply(cache: &mut Cache<Key, u32, Hasher>, batch: Vec<Change>) -> Vec<EntryId> {
    let mut evicted = Vec::new();
    for change in batch {
        match change {
            Change::Used(id) => _ = cache.get(&*ManuallyDrop::new(Key(id))),
            Change::Inserted(id, weight) => cache.insert(Key(id), weight),
            Change::Removed(id) => cache.invalidate(&*ManuallyDrop::new(Key(id))),
        }
        let is_eviction =
            |dropped: &EntryId| !matches!(change, Change::Removed(id) if id == *dropped);
        DROPPED.with_borrow_mut(|dropped| evicted.extend(dropped.drain(..).filter(is_eviction)));
    }
    evicted
}
