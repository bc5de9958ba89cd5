//! One instance's work on one missing key, as those who wait for it see it.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::time::{Instant, timeout_at};

use super::Id;
use crate::entry::{Token, Value};
use crate::key::Name;

#[derive(Clone)]
pub(crate) struct Answer {
    pub value: Value,
    /// What it was built from; with the marker's token, if the value was checked against one.
    pub dependencies: Vec<(Name, Option<Token>)>,
    /// Nothing that is built on it may be kept for longer.
    pub fresh_until: Instant,
}

impl Answer {
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.dependencies.iter().map(|(name, _)| name)
    }
}

#[derive(Clone)]
pub(crate) enum Outcome {
    Answered(Answer),
    /// The load failed, panicked or is overdue.
    Failed,
    /// The load limits turned the leader away.
    Shed,
    /// Nothing went wrong, but there is no value for this follower.
    Retry,
}

pub(crate) struct Flight {
    pub(super) id: Id,
    pub name: Name,
    /// The position of the invalidation log when the flight began.
    pub(super) began: u64,
    /// Set if the flight turns out to depend on a name invalidated since then.
    pub(super) outdated: AtomicBool,
    deadline: Mutex<Instant>,
    followers: AtomicUsize,
    outcome: SetOnce<Outcome>,
}

impl Flight {
    pub(super) fn new(id: Id, name: Name, began: u64, deadline: Instant) -> Self {
        let (outdated, followers) = Default::default();
        Self {
            id,
            name,
            began,
            outdated,
            deadline: deadline.into(),
            followers,
            outcome: SetOnce::new(),
        }
    }

    pub(super) fn is_overdue(&self, now: Instant) -> bool {
        *self.deadline.lock() <= now
    }

    /// Followers give up on the flight at `deadline`.
    pub fn set_deadline(&self, deadline: Instant) {
        *self.deadline.lock() = deadline;
    }

    /// Joins the flight, under the directory's lock. No other follower gets the same number.
    pub fn take_ticket(&self) -> usize {
        self.followers.fetch_add(1, Ordering::Relaxed)
    }

    /// Call it after the flight has left the directory, when nobody can join any more.
    pub fn finish(&self, outcome: impl FnOnce() -> Outcome) {
        if self.followers.load(Ordering::Relaxed) > 0 {
            let _ = self.outcome.set(outcome());
        }
    }

    /// Waits on behalf of a call that began when the invalidation log stood at `called`.
    pub async fn wait(&self, called: u64) -> Outcome {
        loop {
            let deadline = *self.deadline.lock();
            match timeout_at(deadline, self.outcome.wait()).await {
                // The invalidation may have returned before this call began.
                Ok(Outcome::Answered(_))
                    if self.outdated.load(Ordering::Acquire) && called > self.began =>
                {
                    return Outcome::Retry;
                }
                Ok(outcome) => return outcome.clone(),
                Err(_) if self.is_overdue(Instant::now()) => return Outcome::Failed,
                Err(_) => {}
            }
        }
    }
}
