//! Deadlines that are cheap to check and still follow tokio's paused clock.

use std::time::Duration;

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::time::Instant;

/// More than the coarse clock lags on any supported system (Windows: 16 ms).
const COARSE_LAG: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    /// Until the coarse clock shows this, the deadline is surely ahead.
    pub surely_ahead: u64,
    pub born: Instant,
    pub expires: Instant,
}

impl Deadline {
    /// After `ttl`, but not past `limit`. `None` if that leaves no time.
    pub fn after(ttl: Duration, limit: Instant) -> Option<Self> {
        let (coarse, now) = (coarsetime::Instant::now_without_cache_update(), Instant::now());
        let ttl = Some(ttl.min(limit - now)).filter(|ttl| !ttl.is_zero())?;
        let surely_ahead = match ttl.checked_sub(COARSE_LAG) {
            Some(safe) if !clock_can_pause() => coarse.saturating_add(safe.into()).as_ticks(),
            _ => 0,
        };
        Some(Self { surely_ahead, born: now, expires: now + ttl })
    }
}

/// Checks a deadline's `surely_ahead`. If not, only the precise clock can tell.
#[inline(always)]
pub(crate) fn is_surely_ahead(ticks: u64) -> bool {
    coarsetime::Instant::now_without_cache_update().as_ticks() < ticks
}

/// Only a current-thread runtime built with tokio's `test-util` feature can pause.
fn clock_can_pause() -> bool {
    #[allow(dead_code, reason = "tokio's own shadows it under `test-util`")]
    fn pause() {}
    let has_test_util = {
        #[allow(unused_imports, reason = "it brings `pause` only under `test-util`")]
        use tokio::time::*;
        std::any::type_name_of_val(&pause).starts_with("tokio")
    };
    has_test_util
        && Handle::try_current().is_ok_and(|rt| rt.runtime_flavor() == RuntimeFlavor::CurrentThread)
}

/// Whole milliseconds, the unit of every time in the store.
pub(crate) fn millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}
