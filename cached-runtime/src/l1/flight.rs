//! A flight is one instance's work on one missing key. One caller leads it, and the others that
//! want the key follow it: they wait for its outcome.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::time::{Instant, timeout_at};

use super::L1;
use super::links::{NameHash, hash_name};
use super::registry::Ending;
use super::table::Entry;
use crate::codec::{Stamp, Token, Value};
use crate::key::{MissedKey, Name, PerKey};
use crate::liveness::{CHECK_EVERY, Liveness};

/// One of the cache's two levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// Process memory.
    L1,
    /// Redis, or the store in its place.
    L2,
}

/// A key's value, and what is known of it.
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
    pub max_age: Duration,
    /// For a fresh hit: where it was found, and how long it had been there.
    #[cfg_attr(not(feature = "verify"), expect(dead_code, reason = "only verification reads it"))]
    pub origin: Option<(Level, Option<Duration>)>,
}

impl Answer {
    /// One that has no dependencies, and that L2 does not vouch for.
    pub fn bare(value: Value, fresh_until: Instant) -> Self {
        Self {
            value,
            is_null: false,
            dependencies: Vec::new(),
            stamp: Stamp::unproven(),
            fresh_until,
            fresh_in_l2_until: fresh_until,
            max_age: Duration::ZERO,
            origin: None,
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> + Clone {
        self.dependencies.iter().map(|(name, _)| name)
    }
}

#[derive(Clone)]
pub(crate) enum Outcome {
    Answered(Box<Answer>),
    /// The same, but one of its dependencies was invalidated during the flight.
    Outdated(Box<Answer>),
    /// The load failed, panicked or is overdue.
    Failed,
    /// The load limits turned the leader away.
    Shed,
    /// Nothing went wrong, but there is no value for this follower.
    Retry,
}

pub(super) struct Flight {
    pub key: MissedKey,
    pub name_hash: NameHash,
    pub followers: AtomicUsize,
    outcome: SetOnce<Outcome>,
}

/// The keys of one call, each with the flight that the call may come to lead.
pub(crate) struct Flights {
    pub(super) all: PerKey<Flight>,
    /// How many invalidations this instance had seen when they began.
    pub(super) began: AtomicU64,
    /// When followers give up on them.
    pub deadline: Mutex<Instant>,
    /// Set while the leader queues for `max_loads`.
    pub is_queued: AtomicBool,
    pub liveness: Liveness,
}

impl Flights {
    pub fn new(keys: PerKey<MissedKey>, now: Instant) -> Arc<Self> {
        let flight = |key: MissedKey| Flight {
            name_hash: hash_name(&key.name),
            key,
            followers: 0.into(),
            outcome: SetOnce::new(),
        };
        Arc::new(Self {
            all: keys.into_iter().map(flight).collect(),
            began: 0.into(),
            deadline: now.into(),
            is_queued: false.into(),
            liveness: Liveness::default(),
        })
    }

    pub fn key(&self, at: usize) -> &MissedKey {
        &self.all[at].key
    }

    pub fn keys(&self) -> impl Iterator<Item = &MissedKey> + Clone {
        self.all.iter().map(|flight| &flight.key)
    }

    /// The flight has been detached, so nobody else can join it now.
    fn tell(&self, at: usize, outcome: impl FnOnce() -> Outcome) {
        if self.all[at].followers.load(Relaxed) > 0 {
            let _ = self.all[at].outcome.set(outcome());
        }
    }
}

/// A place in another call's flight.
pub(crate) struct Follower {
    pub(super) flights: Arc<Flights>,
    pub(super) at: usize,
    /// No other follower of the flight has the same.
    pub number: usize,
}

impl Follower {
    /// Waits on behalf of a call that began when this instance had seen `called` invalidations.
    /// `gives_up` is asked from time to time, with whether the leader is queueing for a slot.
    pub async fn wait(&self, called: u64, gives_up: impl Fn(bool) -> Option<Outcome>) -> Outcome {
        let Flights { all, began, deadline, is_queued, liveness } = &*self.flights;
        loop {
            let next_look = (Instant::now() + CHECK_EVERY).min(*deadline.lock());
            match timeout_at(next_look, all[self.at].outcome.wait()).await {
                // That invalidation may have returned before this call began.
                Ok(Outcome::Outdated(_)) if called > began.load(Relaxed) => return Outcome::Retry,
                Ok(outcome) => return outcome.clone(),
                Err(_) if liveness.is_parked() => {
                    *deadline.lock() = Instant::now();
                    return Outcome::Retry;
                }
                Err(_) if *deadline.lock() <= Instant::now() => return Outcome::Failed,
                Err(_) => {}
            }
            if let Some(outcome) = gives_up(is_queued.load(Relaxed)) {
                return outcome;
            }
        }
    }
}

/// How L1 is to keep a value.
#[derive(Clone, Copy)]
pub(crate) struct Keep {
    pub bytes: usize,
    pub ttl: Duration,
    pub ttl_if_hot: Duration,
}

impl L1 {
    /// Ends a flight, and hands `answer` to its followers. With `keep`, L1 takes a copy, unless an
    /// invalidation has overtaken the flight.
    pub fn complete(&self, flights: &Arc<Flights>, at: usize, answer: &Answer, keep: Option<Keep>) {
        let key = flights.key(at);
        let mut entry = keep.and_then(|keep| self.admit(key, answer, keep.bytes));
        let mut ending = Ending::Detached;
        match (self.table(key.packed.id), keep) {
            (Some(table), Some(keep)) if entry.is_some() => {
                table.with_copy(&answer.value, &mut |insert| {
                    let mut locked = self.lock();
                    ending = locked.end_flight(flights, at, answer);
                    if ending == Ending::Current
                        && let Some(entry) = entry.take()
                    {
                        locked.keep(key.packed.id, entry, keep, answer, insert);
                    }
                })
            }
            _ => ending = self.lock().end_flight(flights, at, answer),
        }
        flights.tell(at, || match ending {
            Ending::Outdated => Outcome::Outdated(answer.clone().into()),
            Ending::Current | Ending::Detached => Outcome::Answered(answer.clone().into()),
        });
        if self.admission.is_eviction_due.load(Relaxed) {
            self.evict();
        }
    }

    fn admit(&self, key: &MissedKey, answer: &Answer, bytes: usize) -> Option<Entry> {
        let entry = Entry::new(key, answer, bytes);
        if !self.is_enabled() || entry.weight as usize > self.max_entry {
            return None;
        }
        if !self.admission.admits(key.packed.id, entry.weight) {
            self.table(key.packed.id)?.counters().evictions.add(1);
            return None;
        }
        Some(entry)
    }

    /// Ends a flight with no value. It does nothing to one that has ended, or never began.
    pub fn abandon(&self, flights: &Arc<Flights>, at: usize, outcome: &Outcome) {
        self.lock().detach(flights, at);
        flights.tell(at, || outcome.clone());
    }
}
