//! From the replies of a read to answers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Miss;
use super::remote::{Led, Remote};
use crate::codec::{Body, Nothing, Stamp};
use crate::key::{MissedKey, PerKey};
use crate::l1::{Answer, Level};
use crate::l2::{Replies, Reply, Unavailable};

/// A function's keys count as mostly found after this many in a row.
pub(super) const MOSTLY_FOUND: u8 = 8;

/// An entry that this function has written, and that is not too old.
pub(super) struct Entry {
    pub body: Body,
    /// Zero if it is stale.
    fresh_for: Duration,
    age: Option<Duration>,
}

impl Miss {
    /// Records what the replies show of each key that was asked for. Gives one item for each led key.
    pub(super) fn entries_in(
        &mut self,
        asked: &[usize],
        replies: Replies,
        grace: Duration,
    ) -> Result<PerKey<Option<Entry>>, Unavailable> {
        let now = self.l2_now()?;
        let mut entries = PerKey::from_iter(self.led.iter().map(|_| None));
        for (place, reply) in asked.iter().zip(replies) {
            let led = &mut self.led[*place];
            let is_unchanged = reply == Reply::Done && matches!(led.remote, Remote::Present(_));
            if is_unchanged {
                continue;
            }
            let before = self.function.found_in_a_row.load(Relaxed);
            let found =
                if matches!(reply, Reply::Found(_)) { MOSTLY_FOUND.min(before + 1) } else { 0 };
            if found != before {
                self.function.found_in_a_row.store(found, Relaxed);
            }
            led.remote.update(&reply);
            let (Remote::Present(head), Reply::Found(bytes)) = (&led.remote, reply) else {
                continue;
            };
            let Some(body) = Body::read(&bytes, Some(self.flights.key(led.at).seed)) else {
                self.function.counters.mismatches.add(Body::is_in(head).into());
                continue;
            };
            led.likely = body.dependencies.iter().map(|(name, _)| name.clone()).collect();
            if let Some(fresh_for) =
                body.time_left(now, self.request.options.max_age(body.is_null), grace)
            {
                entries[*place] = Some(Entry { age: body.age(now), body, fresh_for });
            }
        }
        Ok(entries)
    }

    /// The answer, and the size of its value.
    pub(super) fn decode(
        &mut self,
        led: &Led,
        Entry { body, fresh_for, age }: Entry,
    ) -> Option<(Answer, usize)> {
        let counters = &self.function.counters;
        let decoded = self.request.value_type.decode(&body.payload);
        let Some((value, bytes)) =
            decoded.filter(|(value, _)| self.request.is_nullable || !value.is::<Nothing>())
        else {
            counters.mismatches.add(1);
            return None;
        };
        if fresh_for.is_zero() {
            self.note_stale_answer(led);
        } else if !self.is_reload {
            counters.l2_hits.add(1);
            counters.null_hits.add(body.is_null.into());
        }
        let fresh_until = self.now + fresh_for;
        let answer = Answer {
            value,
            is_null: body.is_null,
            stamp: Stamp::of(
                led.remote.token()?,
                body.dependencies.iter().map(|(_, token)| *token),
            ),
            dependencies: body
                .dependencies
                .into_iter()
                .map(|(name, token)| (name, Some(token)))
                .collect(),
            fresh_until,
            fresh_in_l2_until: fresh_until,
            max_age: self.request.options.max_age(body.is_null),
            origin: (!fresh_for.is_zero()).then_some((Level::L2, age)),
        };
        self.nesting.note_answer(&answer);
        Some((answer, bytes))
    }

    /// "Nothing", if the filter of known keys rules the key out.
    pub(super) fn known_to_be_missing(&self, key: &MissedKey) -> Option<Answer> {
        let instance = self.instance();
        // Without notices, a row that another instance inserts would stay unknown.
        let is_missing = self.request.is_nullable
            && instance.invalidator.filters.rule_out(self.function.definition.pattern, &key.name)
            && instance.l2.is_subscribed()
            && !instance.invalidator.feeds.is_suspended(&key.name)
            && !self.nesting.may_fill_l2();
        if !is_missing {
            return None;
        }
        self.function.counters.null_hits.add(1);
        let answer =
            Answer::bare(Arc::new(Nothing::None), self.now + self.request.options.max_age(true));
        Some(Answer { is_null: true, origin: Some((Level::L1, None)), ..answer })
    }
}
