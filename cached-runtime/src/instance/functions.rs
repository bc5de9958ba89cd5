//! Each function's state in one cache.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Once, OnceLock};

use parking_lot::{Mutex, RwLock};

use super::Instance;
#[cfg(feature = "admin")]
use super::Switches;
use crate::function::{Definition, Instantiation};
use crate::limits::Limits;
use crate::slots::Slots;
use crate::stats::{Counters, FamilyStats, Throttle};

/// A call needs to hold only this, since it leads to the rest of the cache.
pub(crate) struct FunctionState {
    pub instance: Arc<Instance>,
    pub definition: &'static Definition,
    pub counters: Arc<Counters>,
    /// Counts the changes of its options. A value that was loaded under older ones is not kept.
    pub options_version: AtomicU64,
    #[cfg(feature = "admin")]
    pub(super) switches: RwLock<Switches>,
    /// Set by the first call that has any.
    pub limits: OnceLock<Arc<Limits>>,
    /// The templates of the functions inside whose loads it has been called.
    callers: RwLock<Vec<&'static str>>,
    /// How many of its latest reads in a row have found their key in L2.
    pub found_in_a_row: AtomicU8,
    /// Set once a background reload has lacked its caller's context.
    pub reloads_in_caller: AtomicBool,
    pub size_warning: Throttle,
    pub lossy_error: Once,
    pub transaction_warning: Once,
}

impl FunctionState {
    pub fn template(&self) -> &'static str {
        self.definition.template
    }

    pub fn is_called_by(&self, other: &Self) -> bool {
        self.callers.read().contains(&other.template())
    }

    pub fn note_caller(&self, other: &Self) {
        if !self.is_called_by(other) {
            self.callers.write().push(other.template());
        }
    }
}

pub(crate) struct Functions {
    pub instance: Arc<Instance>,
    #[cfg(feature = "metrics")]
    exporter: crate::stats::Exporter,
    /// By the id of an instantiation. Those of one function share its state.
    by_id: Slots<Arc<FunctionState>>,
    pub(super) all: Mutex<Vec<Arc<FunctionState>>>,
    /// By template. It is locked after `all`.
    #[cfg(feature = "admin")]
    pub switches: Mutex<std::collections::BTreeMap<String, Switches>>,
}

impl Functions {
    pub fn new(instance: Arc<Instance>, _namespace: &str) -> Self {
        Self {
            instance,
            #[cfg(feature = "metrics")]
            exporter: crate::stats::Exporter::new(_namespace),
            by_id: Slots::new(),
            all: Mutex::default(),
            #[cfg(feature = "admin")]
            switches: Mutex::default(),
        }
    }

    pub fn state_of(&self, function: &Instantiation) -> &Arc<FunctionState> {
        self.by_id.slot(function.id as usize).get_or_init(|| self.add(function.definition))
    }

    fn add(&self, definition: &'static Definition) -> Arc<FunctionState> {
        let mut all = self.all.lock();
        if let Some(state) = all.iter().find(|state| std::ptr::eq(state.definition, definition)) {
            return state.clone();
        }
        // Functions that share a template share their figures.
        let twin = all.iter().find(|other| other.template() == definition.template);
        let state = Arc::new(FunctionState {
            instance: self.instance.clone(),
            definition,
            counters: twin.map(|twin| twin.counters.clone()).unwrap_or_default(),
            options_version: 0.into(),
            #[cfg(feature = "admin")]
            switches: RwLock::default(),
            limits: OnceLock::new(),
            callers: RwLock::default(),
            found_in_a_row: 0.into(),
            reloads_in_caller: false.into(),
            size_warning: Throttle::default(),
            lossy_error: Once::new(),
            transaction_warning: Once::new(),
        });
        #[cfg(feature = "admin")]
        state.switch(&self.switches.lock());
        #[cfg(feature = "metrics")]
        self.exporter.attach(definition.template, &state.counters);
        all.push(state.clone());
        state
    }

    /// A number that grows with every answer.
    pub fn answers(&self) -> u64 {
        self.all.lock().iter().map(|function| function.counters.answers()).sum()
    }

    pub fn stats(&self) -> Vec<FamilyStats> {
        let mut all =
            Vec::from_iter(self.all.lock().iter().map(|f| f.counters.snapshot(f.template())));
        all.sort_by_key(|stats| stats.template);
        all.dedup_by_key(|stats| stats.template);
        all
    }

    #[cfg(feature = "metrics")]
    pub fn export(&self, stats: crate::Stats) {
        // The recorder may have been installed after a function's first call.
        self.all.lock().iter().for_each(|f| self.exporter.attach(f.template(), &f.counters));
        self.exporter.export(stats);
    }
}
