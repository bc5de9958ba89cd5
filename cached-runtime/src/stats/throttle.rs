//! Keeps a warning that every call could raise from flooding the log.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const QUIET: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    /// True at most once a minute.
    pub fn allows(&self) -> bool {
        let mut last = self.0.lock();
        let allowed = last.is_none_or(|last| last.elapsed() >= QUIET);
        if allowed {
            *last = Some(Instant::now());
        }
        allowed
    }
}
