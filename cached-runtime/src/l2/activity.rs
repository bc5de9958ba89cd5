//! Whether an instance is serving calls. An idle one checks on the store less often, since some
//! services bill each command.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const IDLE_AFTER: Duration = Duration::from_secs(2);

/// The check of the subscription, and the look for dead writers.
const IDLE_CHECKS: u32 = 2;

pub(crate) struct Activity {
    /// The time between two commands while it is idle. `None` if it never counts as idle.
    idle_interval: Option<Duration>,
    last_active: Mutex<Instant>,
}

impl Activity {
    pub fn new(idle_interval: Option<Duration>) -> Self {
        Self { idle_interval, last_active: Instant::now().into() }
    }

    pub fn note(&self) {
        *self.last_active.lock() = Instant::now();
    }

    pub fn is_idle(&self) -> bool {
        self.idle_interval.is_some() && self.last_active.lock().elapsed() >= IDLE_AFTER
    }

    /// The interval of a check that goes on while the instance is idle.
    pub fn interval(&self, usual: Duration) -> Duration {
        match self.idle_interval {
            Some(interval) if self.is_idle() => usual.max(IDLE_CHECKS * interval),
            _ => usual,
        }
    }
}
