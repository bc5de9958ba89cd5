//! One load per key across instances.
//!
//! The lock is a token inside the entry's own key, and a fill is a compare-and-set on it. So any
//! delete also voids every load under way, with no assumption about time. The lease beside the
//! token only says who should load; taking it over or releasing it keeps the token.

use std::sync::atomic::Ordering;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::{Instant, sleep, timeout};

use super::held::LEASE;
use super::wanted::Seen;
use super::{Purpose, Read, Wanted};
use crate::clock::millis;
use crate::entry::Token;
use crate::invalidate::Receipt;
use crate::local::Outcome;
use crate::store::{Op, Ops, Reply, Unavailable};

/// A call waits for this many holders, and loses this many claims, before it loads anyway.
const HOLDERS: usize = 2;
const LOST_CLAIMS: usize = 4;

type Places = SmallVec<[usize; 1]>;

impl Read {
    /// Leaves every key that it can either answered or leased.
    pub(super) async fn consult_l2(&mut self) -> Result<(), Unavailable> {
        self.avoid_unconfirmed().await?;
        let is_reload = self.purpose == Purpose::Reload;
        let serves_stale = !is_reload && !self.family.reloads_in_caller.load(Ordering::Relaxed);
        let grace = if serves_stale { self.rules.stale_while_revalidate } else { Duration::ZERO };
        let give_up = self.woke + self.rules.max_wait;
        let mut skips_read =
            !is_reload && self.wanted.len() == 1 && self.family.absences.are_the_rule();
        let (mut holders, mut lost_claims) = (0, 0);
        loop {
            if !std::mem::take(&mut skips_read) {
                self.look(grace).await?;
            }
            if !self.wanted.iter().any(Wanted::is_open) {
                return Ok(());
            }
            let now = self.store_time()?;
            let held = self
                .open_keys(|wanted| wanted.waits_for_leases() && wanted.seen.holder(now).is_some());
            let is_patient = !is_reload && holders < HOLDERS && lost_claims < LOST_CLAIMS;
            if is_patient && !held.is_empty() && self.woke < give_up {
                self.counters().waits.add(held.len() as u64);
                Box::pin(self.outwait(held, give_up)).await?;
                holders += 1;
            } else if Box::pin(self.claim()).await? || !is_patient {
                return Ok(());
            } else {
                // Waiting with some leases in hand could deadlock two batches.
                self.release_leases();
                lost_claims += 1;
            }
        }
    }

    /// L2 may still hold what this instance has invalidated. A key is confirmed within a round
    /// trip, which is worth waiting for; otherwise the load goes ahead on its own.
    async fn avoid_unconfirmed(&mut self) -> Result<(), Unavailable> {
        let invalidator = &self.core.invalidator;
        let mut awaited: Option<Receipt> = None;
        for wanted in self.wanted.iter_mut().filter(|wanted| wanted.flight.is_some()) {
            match invalidator.pending(&wanted.name) {
                Some(receipt) if receipt.needs_a_scan() => wanted.seen = Seen::OffLimits,
                Some(receipt) => awaited = Some(receipt.and(awaited.unwrap_or_default())),
                None => {}
            }
        }
        let Some(receipt) = awaited else { return Ok(()) };
        if Box::pin(timeout(invalidator.link.timeout, invalidator.confirmed(receipt))).await
            != Ok(true)
        {
            self.line = None;
            return Err(Unavailable);
        }
        self.wake();
        Ok(())
    }

    fn open_keys(&self, matches: impl Fn(&Wanted) -> bool) -> Places {
        let places = self.wanted.iter().enumerate();
        places.filter(|(_, wanted)| wanted.is_open() && matches(wanted)).map(|(at, _)| at).collect()
    }

    /// Polls the headers until each key has lost the holder that it has now.
    async fn outwait(&mut self, mut held: Places, give_up: Instant) -> Result<(), Unavailable> {
        let started = Instant::now();
        while !held.is_empty() && self.woke < give_up {
            // A sixteenth of the time so far adds little to the wait, and little to Redis's work.
            let pause = (started.elapsed() / 16)
                .clamp(Duration::from_micros(500), Duration::from_millis(100));
            sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            let replies = self
                .ask(held.iter().map(|at| Op::Peek(self.wanted[*at].name.clone())).collect())
                .await?;
            let (now, mut replies) = (self.store_time()?, replies.into_iter());
            held.retain(|at| {
                let wanted = &mut self.wanted[*at];
                let before = wanted.seen.header();
                wanted.note(&replies.next().unwrap_or(Reply::Absent));
                wanted
                    .seen
                    .holder(now)
                    .is_some_and(|holder| before.is_some_and(|b| b.holder == holder))
            });
        }
        Ok(())
    }

    /// Claims the keys that nobody holds. False if someone else was faster on any of them.
    async fn claim(&mut self) -> Result<bool, Unavailable> {
        let now = self.store_time()?;
        let free = self.open_keys(|wanted| wanted.seen.holder(now).is_none());
        if free.is_empty() {
            return Ok(true);
        }
        let (mut ops, mut tokens) = (Ops::new(), SmallVec::<[Token; 1]>::new());
        for at in &free {
            let wanted = &mut self.wanted[*at];
            let (header, op) = wanted.claim(now + millis(LEASE));
            // Noted before it is sent, so that a cancelled call releases it too.
            wanted.lease = Some(self.core.leases.hold(wanted.name.clone(), header));
            ops.push(op);
            tokens.push(header.token);
        }
        let replies = self.ask(ops).await.inspect_err(|_| self.release_leases())?;
        let mut none_lost = true;
        for ((at, token), reply) in free.into_iter().zip(tokens).zip(replies) {
            if reply == Reply::Done {
                self.wanted[at].token = Some(token);
            } else {
                self.forget_lease(at);
                self.wanted[at].note(&reply);
                none_lost &= !self.wanted[at].is_open();
            }
        }
        Ok(none_lost)
    }

    /// For a lease that was never won, or that a fill has ended.
    pub(super) fn forget_lease(&mut self, at: usize) {
        if let Some(lease) = self.wanted[at].lease.take() {
            self.core.leases.forget(lease);
        }
    }

    pub(super) fn release_leases(&mut self) {
        // A failed reload lets its lease run out instead, which makes every instance back off.
        let backs_off = self.purpose == Purpose::Reload && !matches!(self.ending, Outcome::Retry);
        for id in self.wanted.iter_mut().filter_map(|wanted| wanted.lease.take()) {
            if backs_off {
                self.core.leases.forget(id);
            } else {
                self.core.leases.release(id, &self.core.invalidator.link);
            }
        }
    }
}
