//! One load per key on this instance: follow the flight that is on it, or lead a new one.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::{Read, Wanted};
use crate::entry::Nothing;
use crate::family::Site;
use crate::local::{Answer, Directory, Flight, Outcome};

/// How many loads of one key may run after each failure. After the last, all of them.
const WAVES: [usize; 4] = [1, 1, 2, 16];

/// A batch waits for overlapping flights this often, and then leads whatever is left.
const BATCH_ROUNDS: usize = 3;

/// The place of a key, its flight, and this call's ticket there.
type Follows = SmallVec<[(usize, Arc<Flight>, usize); 1]>;

impl Read {
    /// Leaves every key either answered or led. A call never waits while it leads, so two
    /// batches cannot wait for each other.
    pub(super) async fn board(&mut self) {
        // An enclosing load that may fill L2 must not take what this instance remembers:
        // the notice of its invalidation could still be on the way.
        let trusts_memory = !self.parent.as_ref().is_some_and(|parent| parent.may_fill_l2);
        if trusts_memory {
            self.rule_out_unknown_keys();
        }
        let mut called = None;
        for round in 0.. {
            let follows = self.follow_or_lead(trusts_memory, round, &mut called);
            if follows.is_empty() {
                return;
            }
            self.counters().waits.add(follows.len() as u64);
            for (at, flight, ticket) in follows {
                match Box::pin(flight.wait(called.unwrap_or_default())).await {
                    Outcome::Answered(answer) if self.may_see_uncommitted(answer.names()) => {
                        self.wanted[at].widen(ticket);
                    }
                    Outcome::Answered(answer) => {
                        self.inherit(&answer);
                        self.wanted[at].value = Some(answer.value);
                    }
                    Outcome::Failed => self.wanted[at].widen(ticket),
                    Outcome::Shed => return self.shed(),
                    Outcome::Retry => {}
                }
            }
            self.wake();
        }
    }

    fn follow_or_lead(
        &mut self,
        trusts_memory: bool,
        round: usize,
        called: &mut Option<u64>,
    ) -> Follows {
        let (now, is_single) = (self.woke, self.wanted.len() == 1);
        let (mut follows, mut inherited) = (Follows::new(), Vec::new());
        let deadline = self.deadline_before_load(now);
        let mut directory = self.core.local.lock();
        called.get_or_insert(directory.position());
        let unanswered =
            self.wanted.iter_mut().enumerate().filter(|(_, wanted)| wanted.value.is_none());
        for (at, wanted) in unanswered.filter(|_| trusts_memory) {
            let may_follow =
                wanted.wave < WAVES.len() && (is_single || round < BATCH_ROUNDS + wanted.wave);
            let entry = directory.entry(self.site, &wanted.packed, &self.rules);
            let is_usable = |answer: &Answer| {
                !(self.site.takes_connection
                    && self.core.invalidator.may_be_uncommitted(answer.names()))
            };
            if let Some(answer) = entry.filter(is_usable) {
                wanted.value = Some(answer.value.clone());
                inherited.push(answer);
            } else if let Some(flight) =
                directory.flight(self.site, &wanted.packed, wanted.lane, now).filter(|_| may_follow)
            {
                follows.push((at, flight.clone(), flight.take_ticket()));
            }
        }
        if follows.is_empty() {
            for wanted in self.wanted.iter_mut().filter(|wanted| wanted.value.is_none()) {
                wanted.lead(&mut directory, self.site, deadline);
            }
        }
        drop(directory);
        inherited.iter().for_each(|answer| self.inherit(answer));
        follows
    }

    /// Leaves a leader the time to give up on another instance and start its own load.
    pub(super) fn deadline_before_load(&self, now: Instant) -> Instant {
        now + self.rules.max_wait + 2 * self.core.invalidator.link.timeout
    }

    fn rule_out_unknown_keys(&mut self) {
        let invalidator = &self.core.invalidator;
        // Without notices, a row that another instance inserts would stay unknown.
        let usable = self.nullable && invalidator.is_subscribed.load(Ordering::Acquire);
        let Some(filter) = invalidator.filters.of(self.site.family.pattern).filter(|_| usable)
        else {
            return;
        };
        for wanted in self.wanted.iter_mut().filter(|wanted| filter.rules_out(&wanted.name)) {
            self.family.counters.null_hits.add(1);
            wanted.value = Some(Arc::new(Nothing::None));
            self.outer.iter().for_each(|outer| outer.end_by(self.woke + self.rules.max_age(true)));
        }
    }
}

impl Wanted {
    /// The flight exists before L2 is read, so that no invalidation can slip between the two.
    pub(super) fn lead(
        &mut self,
        directory: &mut Directory,
        site: &'static Site,
        deadline: Instant,
    ) {
        let flight = directory.lead(site, &self.packed, &self.name, self.lane, deadline);
        self.declared.iter().for_each(|name| directory.depend(&flight, name));
        self.flight = Some(flight);
    }

    fn widen(&mut self, ticket: usize) {
        self.wave += 1;
        self.lane = WAVES.get(self.wave).map_or(0, |width| ticket % width);
    }

    /// From the second wave on, the lease is likely held by a sibling that is meant to run beside.
    pub(super) fn waits_for_leases(&self) -> bool {
        self.wave < 2
    }
}
