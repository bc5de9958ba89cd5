//! L1: values in this process's memory.
//!
//! Each function has a lock-free [`Table`], and a hit reads nothing else. Every change takes the
//! one lock of the [`Registry`], so that "has this load been invalidated?" and "keep its value"
//! are a single step. Values are cloned before that lock is taken, and dropped after it is
//! released.

mod eviction;
mod flight;
mod hot;
mod log;
mod registry;
mod table;

use std::any::Any;
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering};
use std::sync::{Arc, OnceLock};

use crossbeam_queue::ArrayQueue;
use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use seize::Collector;
use tokio::time::Instant;

pub use flight::Level;
pub(crate) use flight::{Answer, Flight, Leader, Outcome};
pub(crate) use log::ANY_NAME;
pub(crate) use table::Lifetime;

use crate::codec::{Cacheable, Nothing};
use crate::function::{Instantiation, Options};
use crate::key::{EntryId, Packed, Parts, packs_to, table_of};
use crate::stats::Counters;
use eviction::Admission;
use registry::Registry;
use table::{AnyTable, Table};

type Hasher = foldhash::fast::RandomState;

/// The most hits that are sampled between two looks at the samples.
const SAMPLES: usize = 256;
const SEGMENT_LEN: usize = 256;

/// Tables by number. A program with more functions gets more segments, so that no table moves.
struct Segment {
    tables: [OnceLock<Box<dyn AnyTable>>; SEGMENT_LEN],
    next: OnceLock<Box<Segment>>,
}

impl Segment {
    fn new() -> Self {
        Self { tables: [const { OnceLock::new() }; SEGMENT_LEN], next: OnceLock::new() }
    }

    #[inline(always)]
    fn get(&self, number: usize) -> &OnceLock<Box<dyn AnyTable>> {
        self.tables.get(number).unwrap_or_else(|| self.get_later(number))
    }

    #[cold]
    fn get_later(&self, number: usize) -> &OnceLock<Box<dyn AnyTable>> {
        self.next.get_or_init(|| Box::new(Self::new())).get(number - SEGMENT_LEN)
    }
}

pub(crate) struct L1 {
    tables: Segment,
    /// Frees what the tables remove, once no hit can be reading it.
    collector: Arc<Collector>,
    /// How many more hits should be sampled. Misses raise it, because the eviction policy needs
    /// samples only while there are misses. So does each tick, for the list of hot keys.
    samples_wanted: CachePadded<AtomicIsize>,
    samples: ArrayQueue<EntryId>,
    /// Whether any function has a share of its hits verified.
    pub is_verifying: AtomicBool,
    is_enabled: AtomicBool,
    pub max_entry: usize,
    admission: CachePadded<Admission>,
    registry: CachePadded<Mutex<Registry>>,
}

impl L1 {
    pub fn new(capacity: u64, max_entry: u64) -> Self {
        Self {
            tables: Segment::new(),
            collector: Arc::default(),
            samples_wanted: AtomicIsize::new(SAMPLES as isize).into(),
            samples: ArrayQueue::new(SAMPLES),

            is_verifying: AtomicBool::new(false),
            is_enabled: AtomicBool::new(true),
            max_entry: max_entry.min(u32::MAX.into()) as usize,
            admission: Admission::new(capacity).into(),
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
        if self.is_verifying.load(Ordering::Relaxed) && self.draws(function) {
            return None;
        }
        let table: &dyn Any = &**self.tables.get(function.id as usize).get()?;
        let (table, id) = (table.downcast_ref::<Table<V>>()?, function.entry_id(parts)?);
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

    /// Whether this call is to be verified, which the miss path does.
    #[cold]
    fn draws(&self, function: &Instantiation) -> bool {
        let table = self.tables.get(function.id as usize).get();
        table.is_some_and(|table| table.owner().1.verified_share.draw_for_l1(function.id))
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
        self.tables.get(function.id as usize).get_or_init(|| Box::new(new()));
    }

    fn table(&self, id: EntryId) -> Option<&dyn AnyTable> {
        Some(&**self.tables.get(table_of(id)).get()?)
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

    /// Frees expired entries, a few at a time. It looks only if there can be any.
    pub async fn sweep(&self) {
        let mut position = self.lock().start_sweep(Instant::now());
        while let Some(from) = position {
            position = self.lock().sweep_from(from, Instant::now());
            tokio::task::yield_now().await;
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
