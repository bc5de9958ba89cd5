//! Deadlines that are cheap to check and still follow tokio's paused clock.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::time::Instant;

/// More than the coarse clock lags on any supported system (Windows: 16 ms).
const COARSE_LAG: Duration = Duration::from_millis(20);

/// `instant` as a number, which takes half the room and can be atomic.
pub(crate) fn nanos(instant: Instant) -> i64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(|| std::time::Instant::now().into());
    match instant.checked_duration_since(*ORIGIN) {
        Some(after) => after.as_nanos() as i64,
        None => -((*ORIGIN - instant).as_nanos() as i64),
    }
}

/// The time from `now` until a result of [`nanos`], or zero if that has passed.
pub(crate) fn time_until(deadline: i64, now: Instant) -> Duration {
    Duration::from_nanos(deadline.saturating_sub(nanos(now)).max(0) as u64)
}

/// The coarse clock, which is several times as fast to read as the precise one.
#[inline(always)]
pub(crate) fn coarse_now() -> u64 {
    coarsetime::Instant::now_without_cache_update().as_ticks()
}

/// A reading of the coarse clock before which less than `ttl` has surely passed.
pub(crate) fn coarse_deadline(ttl: Duration) -> u64 {
    if ttl < COARSE_LAG || clock_can_pause() {
        return 0;
    }
    coarse_now() + coarsetime::Duration::from(ttl - COARSE_LAG).as_ticks()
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
