//! `max_loads`, `load_rate` and `shed_after`. They are local, so they hold with Redis away.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until, timeout};

use crate::function::Options;

/// Timers tick in milliseconds, so a high rate has to make up for this much lateness.
const CATCH_UP: Duration = Duration::from_millis(5);

/// The error of a call that has queued for `shed_after`. The function's own error type must
/// implement `From<Overloaded>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("too many loads are waiting for the database")]
pub struct Overloaded;

pub(crate) struct Limits {
    slots: Option<Arc<Semaphore>>,
    /// When the next load may start. The lock is fair, so it is also the queue.
    next_start: Mutex<Instant>,
    interval: Duration,
    shed_after: Duration,
}

impl Limits {
    pub fn of(options: &Options) -> Option<Self> {
        (options.max_loads > 0 || !options.load_interval.is_zero()).then(|| Self {
            slots: (options.max_loads > 0)
                .then(|| Semaphore::new(options.max_loads.min(Semaphore::MAX_PERMITS)).into()),
            next_start: Instant::now().into(),
            interval: options.load_interval,
            shed_after: options.shed_after,
        })
    }

    /// Waits for a turn to load. The load holds what this returns.
    pub async fn admit(&self) -> Result<Option<OwnedSemaphorePermit>, Overloaded> {
        if self.shed_after.is_zero() {
            return Ok(self.turn().await);
        }
        timeout(self.shed_after, self.turn()).await.map_err(|_| Overloaded)
    }

    async fn turn(&self) -> Option<OwnedSemaphorePermit> {
        let slot = match &self.slots {
            Some(slots) => slots.clone().acquire_owned().await.ok(),
            None => None,
        };
        if !self.interval.is_zero() {
            let mut next_start = self.next_start.lock().await;
            if *next_start > Instant::now() {
                sleep_until(*next_start).await;
            }
            let late = next_start.elapsed();
            *next_start += self.interval + if late > CATCH_UP { late } else { Duration::ZERO };
        }
        slot
    }
}
