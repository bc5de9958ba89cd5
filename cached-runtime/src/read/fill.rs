//! Stores what the loader has returned.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;

use super::frame::{Frame, Learnt};
use super::held::TOKEN_LIFE;
use super::{Read, Wanted};
use crate::clock::millis;
use crate::entry::{Body, Header, MAX_DEPENDENCIES, Summary, Uncacheable, Unstorable, Value};
use crate::family::{Expiry, FOREVER};
use crate::key::Name;
use crate::local::{Answer, Outcome};
use crate::store::{Op, Ops, Reply};
use crate::walk::Unwalkable;

const LARGE_VALUE: usize = 512 << 10;

pub(crate) struct Loaded {
    pub value: Value,
    pub expiry: Expiry,
}

struct Filling {
    at: usize,
    answer: Answer,
    is_null: bool,
    summary: Summary,
    /// Zero if the value is not to be kept.
    ttl: Duration,
    /// How long after `ttl` it may be served stale, if not for as long as the reader likes.
    stale_limit: Option<Duration>,
}

impl Read {
    /// Gives one of `values` to each key that has none yet, in order.
    pub async fn fill(&mut self, values: SmallVec<[Loaded; 1]>) {
        let (Some(began), Some(frame)) = (self.end_load(), self.frame.take()) else {
            let unanswered = self.wanted.iter_mut().filter(|wanted| wanted.value.is_none());
            return unanswered
                .zip(values)
                .for_each(|(wanted, loaded)| wanted.value = Some(loaded.value));
        };
        let learnt = frame.take_learnt();
        let has_token = self.wanted.iter().any(Wanted::may_fill);
        if let Some(learnt) = learnt.as_ref().filter(|learnt| has_token && !learnt.is_empty()) {
            Box::pin(self.prove(learnt, began)).await;
        }
        let (loaded_at, now) = (self.woke, self.store_time().ok());
        let unanswered = (0..self.wanted.len()).filter(|at| self.wanted[*at].value.is_none());
        let mut fillings = SmallVec::<[Filling; 1]>::new();
        for (at, loaded) in SmallVec::<[usize; 1]>::from_iter(unanswered).into_iter().zip(values) {
            match self.examine(at, &loaded.value, &frame, learnt.as_ref()) {
                Some(summary) => {
                    fillings.push(self.plan(at, loaded, summary, &frame, learnt.as_ref()))
                }
                None => {
                    self.keep_outer_out();
                    self.wanted[at].value = Some(loaded.value);
                }
            }
        }
        let ops: Ops = fillings.iter().filter_map(|filling| self.write(filling, now?)).collect();
        let replies = if ops.is_empty() { None } else { self.ask(ops).await.ok() };
        let mut replies = replies.into_iter().flatten();
        for Filling { at, mut answer, is_null, summary, .. } in fillings {
            if let Some(reply) = self.wanted[at].token.and_then(|_| replies.next()) {
                self.forget_lease(at);
                if reply != Reply::Done {
                    // The token is gone, so the value may be older than some delete.
                    self.counters().refused_fills.add(1);
                    answer.fresh_until = loaded_at;
                }
            }
            self.answer(at, answer, is_null, summary.bytes);
        }
    }

    /// `None` for a value that only this call's own caller may get. Its flight ends as after a
    /// failure, so that those who wait load for themselves.
    fn examine(
        &mut self,
        at: usize,
        value: &Value,
        frame: &Frame,
        learnt: Option<&BTreeMap<Name, Learnt>>,
    ) -> Option<Summary> {
        let Wanted { name, declared, .. } = &self.wanted[at];
        let names =
            declared.iter().chain([name]).chain(learnt.into_iter().flat_map(BTreeMap::keys));
        if frame.is_private.load(Ordering::Acquire) || self.may_see_uncommitted(names) {
            self.keep_outer_private();
            return None;
        }
        match self.value_type.examine(&**value, self.core.local.max_entry as usize) {
            Ok(summary) => return Some(summary),
            Err(Uncacheable::HoldsError) => {
                self.counters().load_errors.add(1);
                self.ending = Outcome::Failed;
            }
            Err(why) => {
                self.counters().unstorable.add(1);
                if self.family.size_warning.allows() {
                    let (template, name) = (self.site.family.template, self.value_type.name);
                    tracing::warn!(template, "a `{name}` is not cached: {why}");
                }
                // Too much to keep, but safe to hand to those who wait.
                return (why == Unwalkable::TooLarge.into()).then_some(Summary::TOO_LARGE);
            }
        }
        None
    }

    fn plan(
        &self,
        at: usize,
        loaded: Loaded,
        summary: Summary,
        frame: &Frame,
        learnt: Option<&BTreeMap<Name, Learnt>>,
    ) -> Filling {
        let declared = self.wanted[at]
            .declared
            .iter()
            .filter(|name| !learnt.is_some_and(|all| all.contains_key(*name)));
        let names = declared.chain(learnt.into_iter().flat_map(BTreeMap::keys));
        let dependencies: Vec<_> =
            names.map(|name| (name.clone(), self.marked.get(name).copied())).collect();
        let mut ttl = self.core.jittered(self.rules.lifetime(loaded.expiry));
        if learnt.is_none() || dependencies.len() > MAX_DEPENDENCIES {
            self.counters().unstorable.add(1);
            ttl = Duration::ZERO;
        }
        let own_end = if let Expiry::After(life) = loaded.expiry { Some(life) } else { None };
        let inner_end = frame.ends.lock().map(|end| end - self.woke);
        let end = own_end
            .into_iter()
            .chain(inner_end)
            .chain((summary.bytes == usize::MAX).then_some(Duration::ZERO))
            .min();
        let ttl = end.map_or(ttl, |end| ttl.min(end));
        let answer = Answer { value: loaded.value, dependencies, fresh_until: self.woke + ttl };
        let stale_limit = end.map(|end| FOREVER.min(end - ttl));
        Filling { at, answer, is_null: loaded.expiry == Expiry::Null, summary, ttl, stale_limit }
    }

    /// The compare-and-set. With nothing to store it leaves a bare header, which ends the lease,
    /// drops a stale value, and still shows whether the load was overtaken.
    fn write(&self, filling: &Filling, now: u64) -> Option<Op> {
        let Wanted { name, seal, token, .. } = &self.wanted[filling.at];
        let token = (*token)?;
        let (value, ttl) = match self.body(filling, now) {
            Some(body) if filling.is_null => (body.write(token, *seal), filling.ttl),
            Some(body) => {
                let window = self.rules.stale_window().min(filling.stale_limit.unwrap_or(FOREVER));
                (body.write(token, *seal), filling.ttl + window)
            }
            None => (Bytes::copy_from_slice(&Header::released(token).to_bytes()), TOKEN_LIFE),
        };
        Some(Op::Replace {
            key: name.clone(),
            expect: value.slice(..token.prefix().len()),
            value,
            ttl,
        })
    }

    fn body(
        &self,
        Filling { answer, is_null, summary, ttl, stale_limit, .. }: &Filling,
        now: u64,
    ) -> Option<Body> {
        // One name that is not proven voids the fill.
        let proven =
            answer.dependencies.iter().map(|(name, token)| Some((name.clone(), (*token)?)));
        let dependencies = proven.collect::<Option<_>>().filter(|_| !ttl.is_zero())?;
        let payload = self.value_type.encode(&*answer.value, *summary);
        let payload = payload.inspect_err(|why| self.report_unstorable(why)).ok()?;
        if payload.bytes.len() > LARGE_VALUE && self.family.size_warning.allows() {
            tracing::warn!(
                template = self.site.family.template,
                bytes = payload.bytes.len(),
                "a cached value is large"
            );
        }
        Some(Body {
            fresh_until: now + millis(*ttl),
            lifetime: millis(*ttl).try_into().ok(),
            stale_limit: stale_limit.map(millis),
            is_null: *is_null,
            dependencies,
            payload,
        })
    }

    fn report_unstorable(&self, why: &Unstorable) {
        let (template, name) = (self.site.family.template, self.value_type.name);
        self.counters().unstorable.add(1);
        match why {
            Unstorable::Lossy => self.family.lossy_error.call_once(|| {
                tracing::error!(template, "a `{name}` is kept out of Redis: {why}");
            }),
            Unstorable::TooLarge if self.family.size_warning.allows() => {
                tracing::warn!(template, "a `{name}` is kept out of Redis: {why}");
            }
            Unstorable::TooLarge => {}
        }
    }
}
