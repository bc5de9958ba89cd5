//! How long a call waits for someone else's load, on this instance or on another.
//!
//! A call that is not nested waits for up to `max_wait`. A nested one must also keep out of a
//! circle, in which the load that it waits for needs a key or a slot that its own outer load holds.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::remote::Read;
use super::{LoadContext, Miss};
use crate::key::PerKey;
use crate::l1::{Flights, Follower, Locked, Outcome};
use crate::l2::Unavailable;
use crate::limits::Overloaded;

/// How many loads of one key may run after each failure. After the last, all of them.
const WAVES: [usize; 4] = [1, 1, 2, 16];
/// For each of its keys, a call waits for this many holders, and loses this many claims, before
/// it loads anyway.
const HOLDERS: usize = 2;
const LOST_CLAIMS: usize = 4;
/// How long a call waits for a load that may be waiting for it in turn.
const CIRCULAR_WAIT: Duration = Duration::from_millis(500);

/// One call's waits for flights.
pub(super) struct FlightWaits {
    since: Instant,
    /// How many invalidations this instance had seen when the call first looked.
    called: Option<u64>,
    /// By a key's place: how many flights have failed it, and which of the next wave it joins.
    retries: BTreeMap<usize, (usize, usize)>,
}

impl FlightWaits {
    pub fn new(miss: &Miss) -> Self {
        Self { since: miss.now, called: None, retries: BTreeMap::new() }
    }

    pub fn failures(&self, at: usize) -> usize {
        self.retries.get(&at).map_or(0, |(failures, _)| *failures)
    }

    pub fn retry_slot(&self, at: usize) -> usize {
        self.retries.get(&at).map_or(0, |(_, slot)| *slot)
    }

    /// Joins the flights of the unanswered keys, as far as there are any worth waiting for.
    pub fn follow(&mut self, miss: &Miss, l1: &Locked<'_>) -> Vec<(usize, Follower)> {
        self.called.get_or_insert(l1.invalidations());
        // Otherwise a batch could wait for one flight after another.
        let is_patient =
            miss.answers.len() == 1 || miss.now - self.since < miss.request.options.max_wait;
        let is_wanted =
            |other: &Flights| !miss.must_not_wait_for_queue(other.is_queued.load(Relaxed));
        let mut followed = Vec::new();
        for at in miss.unanswered() {
            let failures = self.failures(at);
            if miss.trusts_memory() && failures < WAVES.len() && (is_patient || failures > 0) {
                followed.extend(
                    l1.follow(&miss.flights, at, self.retry_slot(at), is_wanted)
                        .map(|follower| (at, follower)),
                );
            }
        }
        followed
    }
}

/// One call's waits for leases.
pub(super) struct LeaseWaits {
    since: Instant,
    holders_left: usize,
    claims_left: usize,
}

impl LeaseWaits {
    pub fn new(miss: &Miss) -> Self {
        let keys = if miss.is_reload { 0 } else { miss.answers.len() };
        Self { since: miss.now, holders_left: HOLDERS * keys, claims_left: LOST_CLAIMS * keys }
    }

    pub fn allows_another(&self, miss: &Miss) -> bool {
        self.holders_left > 0
            && self.claims_left > 0
            && miss.now - self.since < miss.request.options.max_wait
            && !miss.may_be_in_a_circle(self.since)
    }

    /// Counts a lost claim.
    pub fn allows_another_claim(&mut self) -> bool {
        let is_patient = self.holders_left > 0 && self.claims_left > 0;
        self.claims_left = self.claims_left.saturating_sub(1);
        is_patient
    }
}

impl Miss {
    /// Leaves a leader the time to give up on another instance and start its own load.
    pub(super) fn deadline_to_start_loading(&self) -> Instant {
        self.now + self.request.options.max_wait + 2 * self.instance().l2.timeout
    }

    /// Leaves each key answered, or ready for another try.
    pub(super) async fn wait_for_flights(
        &mut self,
        followed: Vec<(usize, Follower)>,
        waits: &mut FlightWaits,
    ) -> Result<(), Overloaded> {
        self.function.counters.waits.add(followed.len() as u64);
        let since = self.now;
        for (at, follower) in followed {
            let gives_up = |is_queued| {
                if self.must_not_wait_for_queue(is_queued) {
                    return Some(Outcome::Retry);
                }
                self.may_be_in_a_circle(since).then_some(Outcome::Failed)
            };
            let outcome = follower.wait(waits.called.unwrap_or_default(), gives_up).await;
            self.now = Instant::now();
            match outcome {
                Outcome::Answered(answer) | Outcome::Outdated(answer) => {
                    self.nesting.note_local_answer(self.flights.key(at), &answer);
                    self.answers[at] = Some(*answer);
                }
                Outcome::Failed => {
                    // To get out of a circle, it must meet neither that flight nor its lease again.
                    let failures = if self.may_be_in_a_circle(since) {
                        WAVES.len()
                    } else {
                        waits.failures(at) + 1
                    };
                    let slot = WAVES.get(failures).map_or(0, |width| follower.number % width);
                    waits.retries.insert(at, (failures, slot));
                }
                Outcome::Shed => return Err(self.shed()),
                Outcome::Retry => {}
            }
        }
        Ok(())
    }

    /// Polls until each key has lost the holder that it has now. The poll that finds an entry also
    /// answers its key.
    pub(super) async fn poll_leases(&mut self, waits: &mut LeaseWaits) -> Result<(), Unavailable> {
        let started = self.now;
        let mut awaited = self.awaited_holders()?;
        self.function.counters.waits.add(awaited.len() as u64);
        while !awaited.is_empty() && waits.allows_another(self) {
            // A sixteenth of the time so far adds little to the wait, and little to Redis's work.
            let pause = ((self.now - started) / 16)
                .clamp(Duration::from_micros(500), Duration::from_millis(100));
            // A longer round trip is pause enough.
            if self.l2.as_ref().is_some_and(|client| client.clock.round_trip() < pause) {
                sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
                self.now = Instant::now();
            }
            self.read(Read::IfChanged, self.grace()).await?;
            let holders = self.awaited_holders()?;
            awaited.retain(|holder| holders.binary_search(holder).is_ok());
        }
        waits.holders_left -= 1;
        // A batch's other keys may have been filled meanwhile.
        if self.answers.len() > 1 {
            self.read(Read::Plain, self.grace()).await?;
        }
        Ok(())
    }

    /// The place of each key that waits for a lease, with that lease's holder.
    fn awaited_holders(&self) -> Result<PerKey<(usize, u32)>, Unavailable> {
        let now = self.l2_now()?;
        Ok(self.led.iter().filter_map(|led| Some((led.at, led.awaited(now)?))).collect())
    }

    /// A load that has a slot must not wait for a leader that is queueing for one.
    fn must_not_wait_for_queue(&self, is_queued: bool) -> bool {
        is_queued && self.slot_holder().is_some()
    }

    /// An enclosing batch holds unrelated keys, and a limited load holds a slot. If this function's
    /// loads call that function, the load that we have awaited `since` then may be waiting for those.
    fn may_be_in_a_circle(&self, since: Instant) -> bool {
        let holds_more = |load: &LoadContext| {
            let holds_a_slot = load.function.limits.get().is_some()
                && !Arc::ptr_eq(&load.function, &self.function);
            load.keys.len() > 1 || holds_a_slot
        };
        self.enclosing().any(|load| holds_more(load) && load.function.is_called_by(&self.function))
            && since.elapsed() >= CIRCULAR_WAIT
    }
}
