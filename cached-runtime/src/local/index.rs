//! The part of L1 that a hit reads: no lock, no allocation, and no write to shared memory
//! except while samples are wanted.

use std::any::Any;
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering};
use std::sync::{Arc, OnceLock};

use crossbeam_queue::ArrayQueue;
use crossbeam_utils::CachePadded;
use seize::{Collector, Guard};

use super::Id;
use super::holders::Holder;
use super::table::{AnyTable, Table};
use crate::entry::{Cacheable, Nothing};
use crate::family::{Rules, Site};
use crate::key::Parts;
use crate::stats::Counters;

/// The most hits that are reported between two looks at the samples.
pub(super) const SAMPLES: usize = 256;

const SHELF: usize = 256;

/// A table for each site. A program with more sites gets more shelves, so that no table moves.
struct Shelf {
    tables: [OnceLock<Box<dyn AnyTable>>; SHELF],
    next: OnceLock<Box<Shelf>>,
}

impl Shelf {
    fn new() -> Self {
        Self { tables: [const { OnceLock::new() }; SHELF], next: OnceLock::new() }
    }

    #[inline(always)]
    fn place(&self, site: &Site) -> &OnceLock<Box<dyn AnyTable>> {
        let id = site.id as usize;
        self.tables.get(id).unwrap_or_else(|| self.further(id))
    }

    #[cold]
    fn further(&self, id: usize) -> &OnceLock<Box<dyn AnyTable>> {
        let shelf =
            (0..id / SHELF).fold(self, |shelf, _| shelf.next.get_or_init(|| Box::new(Self::new())));
        &shelf.tables[id % SHELF]
    }
}

pub(crate) struct Index {
    shelf: Shelf,
    /// Frees what the tables remove, once no hit can be reading it.
    collector: Arc<Collector>,
    /// How many more hits should report themselves. Misses raise it, since what to evict
    /// matters only while there are misses; so does the passing of time, for the hot keys.
    wanted: CachePadded<AtomicIsize>,
    samples: ArrayQueue<Id>,
    /// Sends readers that are given a connection down the miss path, which checks each name.
    has_uncommitted: AtomicBool,
}

impl Index {
    pub(super) fn new() -> Self {
        Self {
            shelf: Shelf::new(),
            collector: Arc::default(),
            wanted: AtomicIsize::new(SAMPLES as isize).into(),
            samples: ArrayQueue::new(SAMPLES),
            has_uncommitted: AtomicBool::new(false),
        }
    }

    /// A remembered "nothing" goes to `nothing`, so that a value is cloned straight into its place.
    /// With one copy of this, all that it calls has one caller, and is inlined.
    #[inline(never)]
    pub fn hit<V: Cacheable>(
        &self,
        site: &Site,
        rules: Option<&Rules>,
        parts: &impl Parts,
        nothing: &Cell<Option<Nothing>>,
    ) -> Option<V> {
        if site.takes_connection && self.has_uncommitted.load(Ordering::Acquire) {
            return None;
        }
        let table: &dyn Any = self.table(site)?;
        table.downcast_ref::<Table<V>>()?.hit(&site.key(parts)?, rules, |id, value| {
            self.count(id);
            value.as_ref().inspect_err(|kind| nothing.set(Some(**kind))).ok().cloned()
        })
    }

    #[inline(always)]
    pub fn table(&self, site: &Site) -> Option<&dyn AnyTable> {
        Some(&**self.shelf.place(site).get()?)
    }

    pub fn set_has_uncommitted(&self, has_any: bool) {
        self.has_uncommitted.store(has_any, Ordering::Release);
    }

    pub fn ensure_table<V: Cacheable>(&self, site: &Site, counters: &Arc<Counters>) {
        let new = || Box::new(Table::<V>::new(self.collector.clone(), counters.clone())) as _;
        self.shelf.place(site).get_or_init(new);
    }

    #[inline(always)]
    pub(super) fn count(&self, id: &Id) {
        if self.wanted.load(Ordering::Relaxed) > 0 {
            self.sample(id);
        }
    }

    #[cold]
    fn sample(&self, id: &Id) {
        self.wanted.fetch_sub(1, Ordering::Relaxed);
        let _ = self.samples.push(*id);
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

    /// Removes an entry from its table.
    pub(super) fn bury(&self, holder: Holder) {
        self.table(holder.site).into_iter().for_each(|table| table.remove(&holder.key, holder.id));
        if holder.is_heavy() {
            self.reclaim();
        }
    }

    /// Frees what this thread has removed. Left alone, that waits for a batch to fill up.
    pub(super) fn reclaim(&self) {
        self.collector.enter().flush();
    }
}
