//! Stores what the loader has returned.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;

use super::frame::Learnt;
use super::held::TOKEN_LIFE;
use super::{Read, Wanted};
use crate::clock::millis;
use crate::entry::{Body, Header, MAX_DEPENDENCIES, Summary, Unstorable, Value};
use crate::family::Expiry;
use crate::key::Name;
use crate::local::Answer;
use crate::store::{Op, Ops, Reply};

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
        let fillings: SmallVec<[Filling; 1]> = unanswered
            .zip(values)
            .map(|(at, loaded)| self.plan(at, loaded, learnt.as_ref()))
            .collect();
        let ops: Ops = fillings.iter().filter_map(|filling| self.write(filling, now?)).collect();
        let replies = if ops.is_empty() { None } else { self.ask(ops).await.ok() };
        let mut replies = replies.into_iter().flatten();
        for Filling { at, answer, is_null, summary, mut ttl } in fillings {
            if let Some(reply) = self.wanted[at].token.and_then(|_| replies.next()) {
                self.forget_lease(at);
                if reply != Reply::Done {
                    // The token is gone, so the value may be older than some delete.
                    self.counters().refused_fills.add(1);
                    ttl = Duration::ZERO;
                }
            }
            self.answer(at, answer, is_null, summary.bytes, loaded_at + ttl);
        }
    }

    fn plan(&self, at: usize, loaded: Loaded, learnt: Option<&BTreeMap<Name, Learnt>>) -> Filling {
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
        let summary = if ttl.is_zero() {
            Summary::default()
        } else {
            self.value_type.summary(&*loaded.value)
        };
        let answer = Answer { value: loaded.value, dependencies, is_untracked: learnt.is_none() };
        Filling { at, answer, is_null: loaded.expiry == Expiry::Null, summary, ttl }
    }

    /// The compare-and-set. With nothing to store it leaves a bare header, which ends the lease,
    /// drops a stale value, and still shows whether the load was overtaken.
    fn write(&self, filling: &Filling, now: u64) -> Option<Op> {
        let Wanted { name, seal, token, .. } = &self.wanted[filling.at];
        let token = (*token)?;
        let (value, ttl) = match self.body(filling, now) {
            Some(body) if filling.is_null => (body.write(token, *seal), filling.ttl),
            Some(body) => (body.write(token, *seal), filling.ttl + self.rules.stale_window()),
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
        Filling { answer, is_null, summary, ttl, .. }: &Filling,
        now: u64,
    ) -> Option<Body> {
        // One name that is not proven voids the fill.
        let proven =
            answer.dependencies.iter().map(|(name, token)| Some((name.clone(), (*token)?)));
        let dependencies = proven.collect::<Option<_>>().filter(|_| !ttl.is_zero())?;
        if !self.value_type.is_comparable() {
            self.family.blind_warning.call_once(|| {
                tracing::warn!(
                    template = self.site.family.template,
                    "a `#[serde(skip)]` field in `{}` could go unnoticed; derive `PartialEq` or \
                     `Debug`, and in a generic function also name it as a bound",
                    self.value_type.name
                );
            });
        }
        let payload = self.value_type.encode(&*answer.value, *summary);
        let payload = payload.inspect_err(|why| self.report_unstorable(why)).ok()?;
        if payload.bytes.len() > LARGE_VALUE && self.family.size_warning.allows() {
            tracing::warn!(
                template = self.site.family.template,
                bytes = payload.bytes.len(),
                "a cached value is large"
            );
        }
        Some(Body { fresh_until: now + millis(*ttl), is_null: *is_null, dependencies, payload })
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
