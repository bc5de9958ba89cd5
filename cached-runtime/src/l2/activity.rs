//! Whether an instance is serving calls. An idle one checks on the store less often, since some
//! services bill each command.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

const IDLE_AFTER: Duration = Duration::from_secs(2);

/// The check of the subscription, and the look for dead writers.
const IDLE_CHECKS: u32 = 2;

pub(crate) struct Activity {
    /// The time between two commands while it is idle.
    interval: Duration,
    /// False with key tracking, whose heartbeat is what finds a `FLUSHALL`.
    may_idle: bool,
    last_active: Mutex<Instant>,
    is_idle: watch::Sender<bool>,
}

impl Activity {
    pub fn new(interval: Duration, may_idle: bool) -> Self {
        Self {
            interval,
            may_idle,
            last_active: Instant::now().into(),
            is_idle: watch::Sender::new(false),
        }
    }

    pub fn note(&self, is_active: bool) {
        let mut last_active = self.last_active.lock();
        if is_active {
            *last_active = Instant::now();
        }
        let now = self.may_idle && last_active.elapsed() >= IDLE_AFTER;
        self.is_idle.send_if_modified(|is_idle| std::mem::replace(is_idle, now) != now);
    }

    pub fn is_idle(&self) -> bool {
        *self.is_idle.borrow()
    }

    /// For a check that stops while the instance is idle.
    pub async fn pause_until_active(&self, usual: Duration) {
        sleep(usual).await;
        let _ = self.is_idle.subscribe().wait_for(|is_idle| !is_idle).await;
    }

    /// For a check that goes on while the instance is idle.
    pub async fn pause(&self, usual: Duration) {
        let _ =
            timeout(usual.max(IDLE_CHECKS * self.interval), self.pause_until_active(usual)).await;
    }
}
