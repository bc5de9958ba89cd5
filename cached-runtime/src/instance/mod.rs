//! What all calls on one cache share.

mod functions;
mod leases;
#[cfg(feature = "admin")]
mod switches;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(crate) use functions::{FunctionState, Functions};
pub(crate) use leases::{LEASE, Lease, Leases, TOKEN_LIFE};
#[cfg(feature = "admin")]
pub use switches::{SwitchError, Switches};

use crate::invalidation::Invalidator;
use crate::l1::L1;
use crate::l2::ClientSlot;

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

pub(crate) struct Instance {
    pub l1: Arc<L1>,
    pub l2: Arc<ClientSlot>,
    pub invalidator: Arc<Invalidator>,
    pub leases: Arc<Leases>,
    #[cfg(feature = "verify")]
    pub verifier: crate::verify::Verifier,
    /// One permit for each background reload that may run.
    pub reloads: Arc<Semaphore>,
    /// One permit for each KiB of the fills that may run in the background.
    fills: Arc<Semaphore>,
    uses_l2: AtomicBool,
    jitter: f64,
}

impl Instance {
    pub fn new(invalidator: Arc<Invalidator>, jitter: f64, max_reloads: usize) -> Self {
        Self {
            l1: invalidator.l1.clone(),
            l2: invalidator.l2.clone(),
            leases: Leases::new(invalidator.l2.clone()),
            invalidator,
            #[cfg(feature = "verify")]
            verifier: Default::default(),
            reloads: Semaphore::new(max_reloads.min(Semaphore::MAX_PERMITS)).into(),
            fills: Semaphore::new(BACKGROUND_KIB as usize).into(),
            uses_l2: AtomicBool::new(true),
            jitter,
        }
    }

    pub fn room_for_fill(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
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
        self.uses_l2.store(matches!(mode, Mode::Both | Mode::L2Only), Relaxed);
        self.l1.set_enabled(matches!(mode, Mode::Both | Mode::L1Only));
    }

    /// Jitter only shortens, so that a TTL stays an upper bound.
    pub fn jittered(&self, ttl: Duration) -> Duration {
        let nanos = ttl.as_nanos() as u64;
        Duration::from_nanos(
            nanos.saturating_sub((nanos as f64 * self.jitter * fastrand::f64()) as u64),
        )
    }
}
