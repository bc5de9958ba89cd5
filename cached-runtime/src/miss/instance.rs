//! What all calls on one cache share.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Once, OnceLock};
use std::time::Duration;

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::lease::Leases;
use super::switches::{SwitchError, Switches, check_share};
use crate::function::Definition;
use crate::invalidation::Invalidator;
use crate::l1::L1;
use crate::l2::ClientSlot;
use crate::limits::Limits;
use crate::stats::{Counters, FamilyStats, Throttle};
use crate::verify::Verifier;

/// Past this, callers wait for their own fills.
const BACKGROUND_KIB: u32 = 32 << 10;

/// Which levels a cache uses. Invalidations and notices go on in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Process memory, then L2.
    #[default]
    Both,
    /// Calls neither read nor fill L2.
    L1Only,
    /// Process memory is emptied, and stays empty.
    L2Only,
    /// Every call runs its loader, within the function's load limits.
    Off,
}

/// One function's state in one cache.
pub(crate) struct FunctionState {
    pub template: &'static str,
    pub counters: Arc<Counters>,
    /// Whether they have ever been set, which spares other functions the lock.
    is_switched: AtomicBool,
    switches: RwLock<Switches>,
    /// Set by a share of 0 of its own, which also holds inside a verified load.
    pub is_never_verified: AtomicBool,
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
    transaction_warning: Once,
}

impl FunctionState {
    pub fn note_call_in_transaction(&self) {
        self.counters.in_transaction.add(1);
        self.transaction_warning.call_once(|| {
            tracing::warn!(
                template = self.template,
                "a reader is not cached, because its connection may be in a transaction; give it a \
                 pool, or add `outside_transaction` to its attribute if none is ever open"
            );
        });
    }

    pub fn is_called_by(&self, other: &Self) -> bool {
        self.callers.read().contains(&other.template)
    }

    pub fn note_caller(&self, other: &Self) {
        if !self.is_called_by(other) {
            self.callers.write().push(other.template);
        }
    }

    pub fn switches(&self) -> Switches {
        if self.is_switched.load(SeqCst) { *self.switches.read() } else { Switches::default() }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Settings {
    /// The share of hits that are verified.
    pub verify: f64,
    /// By template.
    pub switches: BTreeMap<String, Switches>,
}

impl Settings {
    fn check(&self) -> Result<(), SwitchError> {
        check_share(self.verify)?;
        self.switches.iter().try_for_each(|(template, switches)| switches.check(template))
    }
}

pub(crate) struct Instance {
    pub l1: Arc<L1>,
    pub l2: Arc<ClientSlot>,
    pub invalidator: Arc<Invalidator>,
    pub leases: Arc<Leases>,
    pub verifier: Verifier,
    #[cfg(feature = "metrics")]
    pub exporter: crate::stats::Exporter,
    settings: RwLock<Settings>,
    /// One permit for each background reload that may run.
    pub(super) reloads: Arc<Semaphore>,
    /// One permit for each KiB of the fills that may run in the background.
    fills: Arc<Semaphore>,
    pub(super) uses_l2: AtomicBool,
    jitter: f64,
    /// By the address of the `Definition`.
    functions: RwLock<HashMap<usize, Arc<FunctionState>, foldhash::fast::RandomState>>,
}

impl Instance {
    pub fn new(
        invalidator: Arc<Invalidator>,
        jitter: f64,
        max_reloads: usize,
        _namespace: &str,
    ) -> Self {
        Self {
            verifier: Verifier::default(),
            #[cfg(feature = "metrics")]
            exporter: crate::stats::Exporter::new(_namespace),
            settings: RwLock::default(),
            l1: invalidator.l1.clone(),
            l2: invalidator.l2.clone(),
            leases: Leases::new(invalidator.l2.clone()),
            invalidator,
            reloads: Semaphore::new(max_reloads.min(Semaphore::MAX_PERMITS)).into(),
            fills: Semaphore::new(BACKGROUND_KIB as usize).into(),
            uses_l2: AtomicBool::new(true),
            jitter,
            functions: RwLock::default(),
        }
    }

    pub(super) fn room_for_fill(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.fills.clone().try_acquire_many_owned((2 + bytes / 1024).try_into().ok()?).ok()
    }

    /// Waits for the fills that are running in the background.
    pub async fn finish_fills(&self) {
        let _ = self.fills.acquire_many(BACKGROUND_KIB).await;
    }

    pub fn mode(&self) -> Mode {
        match (self.l1.is_enabled(), self.uses_l2.load(Relaxed)) {
            (true, true) => Mode::Both,
            (true, false) => Mode::L1Only,
            (false, true) => Mode::L2Only,
            (false, false) => Mode::Off,
        }
    }

    pub fn set_mode(&self, mode: Mode) {
        let mut l1 = self.l1.lock();
        self.uses_l2.store(matches!(mode, Mode::Both | Mode::L2Only), Relaxed);
        l1.set_enabled(matches!(mode, Mode::Both | Mode::L1Only));
    }

    pub fn settings(&self) -> Settings {
        self.settings.read().clone()
    }

    pub fn change_settings(&self, change: impl FnOnce(&mut Settings)) -> Result<(), SwitchError> {
        let (functions, mut settings) = (self.functions.write(), self.settings.write());
        let mut new = settings.clone();
        change(&mut new);
        new.check()?;
        let is_verifying = new.verify > 0.0 || new.switches.values().any(|s| s.verify > Some(0.0));
        self.l1.is_verifying.store(is_verifying || self.verifier.is_asserting(), Relaxed);
        let switched = functions.values().filter(|function| self.switch(function, &new));
        let templates = Vec::from_iter(switched.map(|function| function.template));
        *settings = new;
        drop((functions, settings));
        // A hit in L1 looks at no switch, so what was stored under the old ones has to go.
        if !templates.is_empty() {
            self.l1.lock().remove_functions(&templates);
        }
        Ok(())
    }

    /// True if its mode or a TTL has changed.
    fn switch(&self, function: &FunctionState, settings: &Settings) -> bool {
        let mut new = settings.switches.get(function.template).copied().unwrap_or_default();
        function.is_never_verified.store(new.verify == Some(0.0), Relaxed);
        let share = new.verify.take().unwrap_or(settings.verify);
        function.counters.verified_share.set(if self.verifier.is_asserting() {
            1.0
        } else {
            share
        });
        let has_changed = std::mem::replace(&mut *function.switches.write(), new) != new;
        function.is_switched.fetch_or(has_changed, SeqCst);
        has_changed
    }

    /// For a recorder that was installed after a function's first call.
    #[cfg(feature = "metrics")]
    pub fn attach_histograms(&self) {
        self.functions.read().values().for_each(|f| self.exporter.attach(f.template, &f.counters));
    }

    /// Jitter only shortens, so that a TTL stays an upper bound.
    pub(super) fn jittered(&self, ttl: Duration) -> Duration {
        let nanos = ttl.as_nanos() as u64;
        Duration::from_nanos(
            nanos.saturating_sub((nanos as f64 * self.jitter * fastrand::f64()) as u64),
        )
    }

    pub(super) fn state_of(&self, function: &'static Definition) -> Arc<FunctionState> {
        let address = std::ptr::from_ref(function).addr();
        if let Some(state) = self.functions.read().get(&address) {
            return state.clone();
        }
        let mut functions = self.functions.write();
        // Functions that share a template share their figures.
        let twin = functions.values().find(|other| other.template == function.template);
        let state = FunctionState {
            template: function.template,
            is_never_verified: AtomicBool::new(false),
            is_switched: AtomicBool::new(false),
            switches: RwLock::default(),
            counters: twin.map(|twin| twin.counters.clone()).unwrap_or_default(),
            limits: OnceLock::new(),
            callers: RwLock::default(),
            found_in_a_row: AtomicU8::new(0),
            reloads_in_caller: AtomicBool::new(false),
            size_warning: Throttle::default(),
            lossy_error: Once::new(),
            transaction_warning: Once::new(),
        };
        self.switch(&state, &self.settings.read());
        #[cfg(feature = "metrics")]
        self.exporter.attach(state.template, &state.counters);
        functions.entry(address).or_insert(state.into()).clone()
    }

    /// A number that grows with every answer.
    pub fn calls(&self) -> u64 {
        self.functions.read().values().map(|function| function.counters.answers()).sum()
    }

    pub fn family_stats(&self) -> Vec<FamilyStats> {
        let functions = self.functions.read();
        let mut all: Vec<_> = functions.values().map(|f| f.counters.snapshot(f.template)).collect();
        all.sort_by_key(|stats| stats.template);
        all.dedup_by_key(|stats| stats.template);
        all
    }
}
