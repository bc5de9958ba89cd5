//! Decides whether the cache may serve what the outbox covers.

use std::time::Duration;

use cached_runtime::feed::Feed;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::connection::Pool;
use crate::error::Error;

/// How far a follower may be behind a database that answers.
const MAX_LAG: Duration = Duration::from_secs(10);

pub(super) struct Health {
    state: Mutex<State>,
}

struct State {
    /// This instance sees every write that was committed before this.
    current_at: Instant,
    /// What has stopped the last round.
    error: Option<String>,
    suspended_at: Option<Instant>,
}

impl Health {
    pub fn new() -> Self {
        Self { state: State { current_at: Instant::now(), error: None, suspended_at: None }.into() }
    }

    pub fn problem(&self) -> Option<String> {
        let state = self.state.lock();
        if state.suspended_at.is_none() {
            return state.error.clone();
        }
        let cause = state.error.as_deref().unwrap_or("the follower is behind the database");
        Some(format!("{cause}; until then, what the outbox covers is not cached"))
    }

    /// For a round that began at `started`, and has read all there was.
    pub fn note_success(&self, feed: &Feed, started: Instant) {
        let mut state = self.state.lock();
        state.current_at = started;
        let resumes =
            state.suspended_at.is_some_and(|at| at < started) && started.elapsed() < MAX_LAG;
        if resumes {
            state.suspended_at = None;
            feed.resume();
        }
        if state.error.take().is_some() || resumes {
            tracing::info!("the outbox is followed again");
        }
    }

    pub fn note_failure(&self, feed: &Feed, error: &Error) {
        let mut state = self.state.lock();
        if state.error.replace(error.to_string()).is_none() {
            tracing::warn!(cause = %error, "the outbox is not being followed");
        }
        // Writes may be going unrecorded.
        if matches!(error, Error::Mapping(_)) && state.suspended_at.is_none() {
            state.suspend(feed);
        }
    }

    pub fn suspend(&self, feed: &Feed) {
        self.state.lock().suspend(feed);
    }

    /// While the database is down nobody writes, and old answers are better than none.
    pub async fn watch(&self, feed: &Feed, pool: &dyn Pool) {
        let is_behind =
            |state: &State| state.suspended_at.is_none() && state.current_at.elapsed() > MAX_LAG;
        loop {
            sleep(MAX_LAG / 20).await;
            if is_behind(&self.state.lock()) && timeout(MAX_LAG / 5, pool.is_up()).await == Ok(true)
            {
                let mut state = self.state.lock();
                if is_behind(&state) {
                    state.suspend(feed);
                }
            }
        }
    }
}

impl State {
    fn suspend(&mut self, feed: &Feed) {
        self.suspended_at = Some(Instant::now());
        feed.suspend();
    }
}
