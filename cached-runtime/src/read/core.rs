//! What all calls on one cache share.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Once};
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::absences::Absences;
use super::held::Leases;
use crate::family::{Family, Rules};
use crate::invalidate::Invalidator;
use crate::local::Local;
use crate::protect::Limits;
use crate::stats::{Counters, FamilyStats, Throttle};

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
pub(crate) struct FamilyState {
    pub template: &'static str,
    pub counters: Arc<Counters>,
    pub limits: Option<Limits>,
    pub(super) absences: Absences,
    pub size_warning: Throttle,
    pub lossy_error: Once,
    /// Set once a background reload has lacked its caller's context.
    pub reloads_in_caller: AtomicBool,
}

pub(crate) struct Core {
    pub local: Arc<Local>,
    pub invalidator: Arc<Invalidator>,
    pub leases: Leases,
    /// Turns for background reloads.
    pub(super) reloads: Arc<Semaphore>,
    jitter: f64,
    mode: AtomicCell<Mode>,
    /// By the address of the `Family`.
    families: RwLock<HashMap<usize, Arc<FamilyState>, foldhash::fast::RandomState>>,
}

impl Core {
    pub fn new(invalidator: Arc<Invalidator>, jitter: f64, max_reloads: usize) -> Self {
        Self {
            local: invalidator.local.clone(),
            invalidator,
            leases: Leases::default(),
            reloads: Semaphore::new(max_reloads.min(Semaphore::MAX_PERMITS)).into(),
            jitter,
            mode: AtomicCell::default(),
            families: RwLock::default(),
        }
    }

    pub fn mode(&self) -> Mode {
        self.mode.load()
    }

    /// A hit never looks at the mode: where L1 is off, it is simply empty.
    pub fn set_mode(&self, mode: Mode) {
        let mut directory = self.local.lock();
        self.mode.store(mode);
        directory.set_keeps_entries(matches!(mode, Mode::Both | Mode::L1Only));
    }

    /// Saves copying a value that L1 would turn down.
    pub(super) fn would_keep(&self, bytes: usize) -> bool {
        matches!(self.mode(), Mode::Both | Mode::L1Only) && bytes as u64 <= self.local.max_entry
    }

    /// Jitter only shortens, so that a TTL stays an upper bound.
    pub(super) fn jittered(&self, ttl: Duration) -> Duration {
        let nanos = ttl.as_nanos() as u64;
        Duration::from_nanos(
            nanos.saturating_sub((nanos as f64 * self.jitter * fastrand::f64()) as u64),
        )
    }

    pub(super) fn family(&self, family: &'static Family, rules: &Rules) -> Arc<FamilyState> {
        let address = std::ptr::from_ref(family).addr();
        if let Some(state) = self.families.read().get(&address) {
            return state.clone();
        }
        let mut families = self.families.write();
        // Functions that share a template share their figures.
        let twin = families.values().find(|other| other.template == family.template);
        let state = FamilyState {
            template: family.template,
            counters: twin.map(|twin| twin.counters.clone()).unwrap_or_default(),
            limits: Limits::of(rules),
            absences: Absences::default(),
            size_warning: Throttle::default(),
            lossy_error: Once::new(),
            reloads_in_caller: AtomicBool::new(false),
        };
        families.entry(address).or_insert(state.into()).clone()
    }

    pub fn family_stats(&self) -> Vec<FamilyStats> {
        let families = self.families.read();
        let mut all: Vec<_> = families.values().map(|f| f.counters.snapshot(f.template)).collect();
        all.sort_by_key(|stats| stats.template);
        all.dedup_by_key(|stats| stats.template);
        all
    }
}
