//! Decides what stays in L1. mini-moka is the policy, and holds only ids and weights.
//!
//! Its single-threaded cache takes about half the memory of its concurrent one for each entry,
//! and cannot crash as that one can when a key is inserted twice. But it is not `Send`.
//! So it lives on a thread of its own, and hears of changes in batches.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};
use std::sync::mpsc::{Receiver, Sender, channel};

use mini_moka::unsync::Cache;

use super::sweep::STEP;
use super::table::ENTRY_OVERHEAD;
use super::{Hasher, L1};
use crate::key::EntryId;

/// A batch is sent at this length, or when it adds this part of the capacity. L1 can exceed its
/// capacity by two batches.
const BATCH_LEN: usize = 4_096;
const BATCHES_PER_CAPACITY: u64 = 64;

/// Turns keys away before their values are copied.
pub(super) struct Admission {
    capacity: u64,
    pub used: AtomicU64,
    /// Set when the policy is to start, or to hear of a full batch of changes.
    pub is_eviction_due: AtomicBool,
    /// Fingerprints of keys that were offered lately. A new one overwrites an older one.
    offered: OnceLock<Box<[AtomicU16]>>,
}

impl Admission {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, used: 0.into(), is_eviction_due: false.into(), offered: OnceLock::new() }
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

    /// There is nothing to decide until L1 is nearly half full, so a roomy one needs neither the
    /// thread nor mini-moka's memory.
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

/// What the policy has yet to hear of.
#[derive(Default)]
pub(super) struct Changes {
    list: Vec<Change>,
    weight: u64,
}

impl Changes {
    pub fn record(&mut self, change: Change, admission: &Admission) {
        if let Change::Inserted(_, weight) = change {
            self.weight += u64::from(weight);
        }
        self.list.push(change);
        if self.list.len() >= BATCH_LEN || self.weight > admission.capacity / BATCHES_PER_CAPACITY {
            admission.is_eviction_due.store(true, Relaxed);
        }
    }
}

/// The thread ends when this is dropped.
pub(super) struct Policy {
    batches: Sender<Vec<Change>>,
    /// One answer for each batch. There is always exactly one that has not been read.
    evicted: Receiver<Vec<EntryId>>,
}

impl L1 {
    /// Sends the changes so far to the policy, and removes what the batch before has evicted. The
    /// thread has had a whole batch's time for that, so this rarely waits, and never under L1's lock.
    pub(super) fn evict(&self) {
        let evicted = {
            let mut policy = self.policy.lock();
            let policy = policy.get_or_insert_with(|| self.start_policy());
            let changes = self.lock().registry.changes.replace(Changes::default());
            self.admission.is_eviction_due.store(false, Relaxed);
            let _ = policy.batches.send(changes.unwrap_or_default().list);
            policy.evicted.recv().unwrap_or_default()
        };
        for ids in evicted.chunks(STEP) {
            let mut locked = self.lock();
            for id in ids {
                if locked.remove(*id)
                    && let Some(table) = self.table(*id)
                {
                    table.counters().evictions.add(1);
                }
            }
        }
    }

    fn start_policy(&self) -> Policy {
        // Changes are recorded from before the tables are read, so that none falls between the two.
        self.lock().registry.changes = Some(Changes::default());
        let guard = self.collector.enter_owned();
        let mut first = Vec::from_iter(
            self.entries(&guard).map(|(id, entry)| Change::Inserted(id, entry.weight)),
        );
        // mini-moka sizes its popularity sketch once, when it is half full, to its entries times
        // how full it is. We insert and remove one heavy dummy entry, so that it is large enough.
        let capacity = self.admission.capacity;
        let dummy = (capacity / 2).try_into().unwrap_or(u32::MAX);
        first.extend([Change::Inserted(0, dummy), Change::Removed(0)]);
        let (batches, received) = channel();
        let (answers, evicted) = channel();
        std::thread::spawn(move || {
            let builder = Cache::builder().max_capacity(capacity).weigher(|_, weight| *weight);
            let mut cache = builder.build_with_hasher(Hasher::default());
            for batch in [first].into_iter().chain(received) {
                let _ = answers.send(apply(&mut cache, batch));
            }
        });
        Policy { batches, evicted }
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
