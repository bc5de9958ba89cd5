//! L1: values in this process's memory.
//!
//! Each function has a lock-free [`Table`], and a hit reads nothing else. Every change takes the
//! one lock of the [`Registry`], so that "has this load been invalidated?" and "keep its value"
//! are a single step. Values are cloned before that lock is taken, and dropped after it is
//! released. What has to look at every entry reads the tables without the lock.

mod eviction;
mod flight;
mod hot;
mod links;
mod log;
mod registry;
mod sweep;
mod table;

use std::any::Any;
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering};

use crossbeam_queue::ArrayQueue;
use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use seize::Collector;

pub use flight::Level;
pub(crate) use flight::{Answer, Flights, Follower, Keep, Outcome};
pub(crate) use log::ANY_NAME;
pub(crate) use registry::Locked;

use crate::codec::{Cacheable, Nothing};
use crate::function::{Instantiation, Options};
use crate::key::{EntryId, Packed, Parts, packs_to, table_of};
use crate::slots::Slots;
use crate::stats::Counters;
use eviction::{Admission, Policy};
use registry::Registry;
use table::{AnyTable, Table};

type Hasher = foldhash::fast::RandomState;

/// The most hits that are sampled between two looks at the samples.
const SAMPLES: usize = 256;

pub(crate) struct L1 {
    tables: Slots<Box<dyn AnyTable>>,
    /// Frees what the tables remove, once no hit can be reading it.
    collector: Arc<Collector>,
    /// How many more hits should be sampled. Misses raise it, because the eviction policy needs
    /// samples only while there are misses. So does each tick, for the list of hot keys.
    samples_wanted: CachePadded<AtomicIsize>,
    samples: ArrayQueue<EntryId>,
    is_enabled: AtomicBool,
    pub max_entry: usize,
    admission: CachePadded<Admission>,
    policy: Mutex<Option<Policy>>,
    registry: CachePadded<Mutex<Registry>>,
}

impl L1 {
    pub fn new(capacity: u64, max_entry: u64) -> Self {
        Self {
            tables: Slots::new(),
            collector: Arc::default(),
            samples_wanted: AtomicIsize::new(SAMPLES as isize).into(),
            samples: ArrayQueue::new(SAMPLES),
            is_enabled: AtomicBool::new(true),
            max_entry: max_entry.min(u32::MAX.into()) as usize,
            admission: Admission::new(capacity).into(),
            policy: Mutex::default(),
            registry: Mutex::new(Registry::default()).into(),
        }
    }

    /// A remembered "nothing" goes to `nothing`, so that a value is cloned straight into its
    /// place. This is never inlined, so that all that it calls has one caller and is inlined.
    #[inline(never)]
    pub fn hit<V: Cacheable>(
        &self,
        function: &Instantiation,
        options: Option<&Options>,
        parts: &impl Parts,
        nothing: &Cell<Option<Nothing>>,
    ) -> Option<V> {
        let table: &dyn Any = &**self.tables.slot(function.id as usize).get()?;
        let table = table.downcast_ref::<Table<V>>()?;
        let id = function.entry_id(parts)?;
        table.hit(
            id,
            |key| packs_to(parts, key),
            options,
            |_, value| {
                self.sample(id);
                value.as_ref().inspect_err(|kind| nothing.set(Some(**kind))).ok().cloned()
            },
        )
    }

    /// A hit for the miss path, which also needs to know what the value was built from.
    pub fn get(&self, key: &Packed, options: &Options) -> Option<Answer> {
        self.table(key.id)?.get(key, options).inspect(|_| self.sample(key.id))
    }

    pub fn ensure_table<V: Cacheable>(
        &self,
        function: &'static Instantiation,
        counters: &Arc<Counters>,
    ) {
        let new = || Table::<V>::new(function, self.collector.clone(), counters.clone());
        self.tables.slot(function.id as usize).get_or_init(|| Box::new(new()));
    }

    fn table(&self, id: EntryId) -> Option<&dyn AnyTable> {
        Some(&**self.tables.slot(table_of(id)).get()?)
    }

    #[inline(always)]
    fn sample(&self, id: EntryId) {
        #[cold]
        fn push(l1: &L1, id: EntryId) {
            l1.samples_wanted.fetch_sub(1, Ordering::Relaxed);
            let _ = l1.samples.push(id);
        }
        if self.samples_wanted.load(Ordering::Relaxed) > 0 {
            push(self, id);
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.is_enabled.load(Ordering::Relaxed)
    }

    /// A hit never looks at the mode: where L1 is off, it is simply empty.
    pub fn set_enabled(&self, is_enabled: bool) {
        self.is_enabled.store(is_enabled, Ordering::Relaxed);
        if !is_enabled {
            self.invalidate_prefixes(&["".into()]);
        }
    }

    pub fn entry_count(&self) -> u32 {
        self.tables.iter().map(|table| table.len() as u32).sum()
    }

    /// The upkeep of every tick.
    pub fn tidy(&self) {
        self.lock().tidy();
        if self.policy.lock().is_some() {
            self.evict();
        }
    }
}

thread_local! {
    static SLOW_PATH: Cell<bool> = const { Cell::new(false) };
}

/// While one lives, this thread's calls skip [`L1::hit`]: a nested call has dependencies to
/// record, and a writer must see its own rows. One flag is faster to check than two task-locals.
pub(crate) struct SlowPathGuard(bool);

impl SlowPathGuard {
    pub fn enter() -> Self {
        Self(SLOW_PATH.replace(true))
    }

    #[inline(always)]
    pub fn is_held() -> bool {
        SLOW_PATH.get()
    }
}

impl Drop for SlowPathGuard {
    fn drop(&mut self) {
        SLOW_PATH.set(self.0);
    }
}
