//! Reads entries from L2, and answers with those that are sound.

use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::{Purpose, Read, Wanted};
use crate::entry::{Body, MAGIC, Nothing};
use crate::local::{Answer, Outcome};
use crate::store::{Op, Reply, Unavailable};

/// An entry that will do, if its dependencies hold.
pub(super) struct Candidate {
    pub at: usize,
    pub body: Body,
    fresh_for: Duration,
}

impl Read {
    /// Answers the keys whose entries are fresh, or stale for less than `grace`.
    pub(super) async fn look(&mut self, grace: Duration) -> Result<(), Unavailable> {
        let open = self.wanted.iter().filter(|wanted| wanted.is_open());
        let reads = open.map(|wanted| Op::Get(wanted.name.clone())).collect();
        let mut replies = self.ask(reads).await?.into_iter();
        let (now, read_at) = (self.store_time()?, self.woke);
        let mut candidates = SmallVec::<[Candidate; 1]>::new();
        for at in 0..self.wanted.len() {
            let Some(reply) = self.wanted[at].is_open().then(|| replies.next()).flatten() else {
                continue;
            };
            self.wanted[at].note(&reply);
            self.family.absences.note(reply == Reply::Absent);
            if let Reply::Found(entry) = reply
                && let Some(candidate) = self.candidate(at, &entry, now, grace)
            {
                candidates.push(candidate);
            }
        }
        if candidates.iter().any(|candidate| !candidate.body.dependencies.is_empty()) {
            Box::pin(self.drop_outdated(&mut candidates)).await?;
        }
        for candidate in candidates {
            self.accept(candidate, now, read_at);
        }
        Ok(())
    }

    fn candidate(
        &mut self,
        at: usize,
        entry: &Bytes,
        now: u64,
        grace: Duration,
    ) -> Option<Candidate> {
        if !entry.starts_with(&MAGIC) || !Body::is_in(entry) {
            return None;
        }
        let Some(body) = Body::read(entry, Some(self.wanted[at].seal)) else {
            self.counters().mismatches.add(1);
            return None;
        };
        self.wanted[at].likely = body.dependencies.iter().map(|(name, _)| name.clone()).collect();
        let fresh_until = body.fresh_until_within(self.rules.max_age(body.is_null), now)?;
        let fresh_for = Duration::from_millis(fresh_until.saturating_sub(now));
        let in_grace = !body.is_null
            && Duration::from_millis(now.saturating_sub(fresh_until)) < grace
            && body.stale_limit.is_none_or(|limit| now.saturating_sub(body.fresh_until) < limit);
        if self.may_see_uncommitted(body.dependencies.iter().map(|(name, _)| name)) {
            return None;
        }
        (in_grace || !fresh_for.is_zero()).then_some(Candidate { at, body, fresh_for })
    }

    fn accept(&mut self, Candidate { at, body, fresh_for }: Candidate, now: u64, read_at: Instant) {
        let decoded = self.value_type.decode(&body.payload);
        let Some((value, bytes)) =
            decoded.filter(|(value, _)| self.nullable || !value.is::<Nothing>())
        else {
            return self.counters().mismatches.add(1);
        };
        let after_failure = matches!(self.ending, Outcome::Failed | Outcome::Shed);
        if after_failure && !self.leads().all(|flight| self.core.local.lock().is_attached(flight)) {
            return;
        }
        if fresh_for.is_zero() {
            self.counters().stale_answers.add(1);
            self.wants_reload = !after_failure && self.wanted[at].seen.holder(now).is_none();
        } else if self.purpose == Purpose::Answer {
            self.counters().l2_hits.add(1);
            if body.is_null {
                self.counters().null_hits.add(1);
            }
        }
        let dependencies = body.dependencies.into_iter().map(|(name, token)| (name, Some(token)));
        let answer = Answer {
            value,
            dependencies: dependencies.collect(),
            fresh_until: read_at + fresh_for,
        };
        self.inherit(&answer);
        self.answer(at, answer, body.is_null, bytes);
    }

    /// After a failed load, looks for a stale value. What an earlier read showed may have been
    /// invalidated since, so it reads again.
    pub async fn fall_back(&mut self) {
        if self.wanted.iter().any(Wanted::may_fill) {
            let _ = self.look(self.rules.stale_if_error).await;
        }
    }
}
