//! A flight is one instance's work on one missing key. One caller leads it, and the others that
//! want the key wait for its outcome.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::time::{Instant, timeout_at};

use super::table::Entry;
use super::{L1, Lifetime};
use crate::codec::{Stamp, Token, Value};
use crate::key::{MissedKey, Name};
use crate::liveness::{CHECK_EVERY, Liveness};

#[derive(Clone)]
pub(crate) struct Answer {
    pub value: Value,
    pub is_null: bool,
    /// What it was built from; with the marker's token, if the value was checked against one.
    pub dependencies: Vec<(Name, Option<Token>)>,
    pub stamp: Stamp,
    /// Neither it nor anything that is built on it may be kept in L1 for longer.
    pub fresh_until: Instant,
    /// The same for L2.
    pub fresh_in_l2_until: Instant,
    /// The TTL of the call that has loaded or read it.
    pub max_age: std::time::Duration,
    /// `Some` for a fresh hit.
    pub origin: Option<Origin>,
}

/// One of the cache's two levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// Process memory.
    L1,
    /// Redis, or the store in its place.
    L2,
}

/// Where a hit was found, and how long it had been there.
type Origin = (Level, Option<std::time::Duration>);

impl Answer {
    pub fn names(&self) -> impl Iterator<Item = &Name> + Clone {
        self.dependencies.iter().map(|(name, _)| name)
    }
}

#[derive(Clone)]
pub(crate) enum Outcome {
    /// The flag is set if one of its dependencies was invalidated during the flight.
    Answered(Answer, bool),
    /// The load failed, panicked or is overdue.
    Failed,
    /// The load limits turned the leader away.
    Shed,
    /// Nothing went wrong, but there is no value for this follower.
    Retry,
}

pub(crate) struct Flight {
    pub(super) key: Arc<MissedKey>,
    /// After failures, several flights of one key run side by side. This tells them apart.
    pub(super) retry_slot: usize,
    /// How many invalidations this instance had seen when the flight began.
    pub(super) began: u64,
    /// When followers give up on it.
    pub deadline: Mutex<Instant>,
    pub(super) leader: Arc<Liveness>,
    /// Set while its leader queues for `max_loads`.
    pub is_queued: AtomicBool,
    pub(super) followers: AtomicUsize,
    pub(super) outcome: SetOnce<Outcome>,
}

impl Flight {
    /// Waits on behalf of a call that began when this instance had seen `called` invalidations.
    /// A call that `holds_a_slot` must not wait for a leader that may need that slot.
    pub async fn wait(
        &self,
        called: u64,
        holds_a_slot: bool,
        gives_up: impl Fn() -> bool,
    ) -> Outcome {
        loop {
            if holds_a_slot && self.is_queued.load(Ordering::Relaxed) {
                return Outcome::Retry;
            }
            let deadline = (Instant::now() + CHECK_EVERY).min(*self.deadline.lock());
            match timeout_at(deadline, self.outcome.wait()).await {
                // That invalidation may have returned before this call began.
                Ok(Outcome::Answered(_, true)) if called > self.began => return Outcome::Retry,
                Ok(outcome) => return outcome.clone(),
                Err(_) if self.leader.is_parked() => {
                    *self.deadline.lock() = Instant::now();
                    return Outcome::Retry;
                }
                Err(_) if *self.deadline.lock() <= Instant::now() || gives_up() => {
                    return Outcome::Failed;
                }
                Err(_) => {}
            }
        }
    }
}

/// The duty to end a flight. If it is dropped, one of the followers takes over.
pub(crate) struct Leader {
    pub(super) l1: Arc<L1>,
    pub flight: Arc<Flight>,
    pub(super) has_ended: bool,
}

impl Leader {
    /// Hands `answer` to the followers. With `keep`, which gives the value's size and lifetime,
    /// L1 keeps a copy, unless an invalidation has overtaken the flight. Returns whether it did.
    pub fn complete(mut self, answer: &Answer, keep: Option<(usize, Lifetime)>) -> bool {
        let (l1, key) = (&self.l1, &self.flight.key);
        let mut copy = keep.filter(|_| l1.is_enabled()).and_then(|(bytes, lifetime)| {
            let (table, entry) = (l1.table(key.packed.id)?, Entry::new(key, answer, bytes));
            if entry.weight as usize > l1.max_entry {
                return None;
            }
            let is_admitted = l1.admission.admits(key.packed.id, entry.weight);
            table.owner().1.evictions.add((!is_admitted).into());
            is_admitted.then(|| (entry, table.copy(&answer.value), lifetime))
        });
        let was_offered = copy.is_some();
        let is_outdated = l1.lock().end_flight(&self.flight, answer, &mut copy);
        self.tell(|| Outcome::Answered(answer.clone(), is_outdated));
        was_offered && copy.is_none()
    }

    /// Ends the flight with no value.
    pub fn abandon(&mut self, outcome: Outcome) {
        if !self.has_ended {
            self.l1.lock().detach(&self.flight);
            self.tell(|| outcome);
        }
    }

    /// The flight has been detached, so nobody else can join now.
    fn tell(&mut self, outcome: impl FnOnce() -> Outcome) {
        self.has_ended = true;
        if self.flight.followers.load(Ordering::Relaxed) > 0 {
            let _ = self.flight.outcome.set(outcome());
        }
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        self.abandon(Outcome::Retry);
    }
}
