//! What may be done with a value that the loader has returned.

use std::time::Duration;

use tokio::time::Instant;

use super::Miss;
use super::context::Observed;
use crate::codec::{
    MAX_DEPENDENCIES, Payload, Stamp, Summary, Token, Uncacheable, Unstorable, Value,
};
use crate::function::Expiry;
use crate::l1::{ANY_NAME, Answer};

const LARGE_VALUE: usize = 512 << 10;

/// The size of a value that followers may have, but that is too large to keep.
const TOO_LARGE: usize = usize::MAX;

/// What the loader returned for one key.
pub(crate) struct Loaded {
    pub value: Value,
    pub expiry: Expiry,
}

impl Miss {
    /// `None` for a value that only this call's own caller may have: an error, one that was read in
    /// a transaction, or one whose clones would share state.
    pub(super) fn examine(&self, value: &Value, observed: &Observed) -> Option<Summary> {
        if observed.is_private {
            return None;
        }
        let value_type = &self.request.value_type;
        let why = match value_type.examine(&**value, self.instance().l1.max_entry) {
            Ok(summary) => return Some(summary),
            Err(Uncacheable::HoldsError) => {
                self.function.counters.load_errors.add(1);
                return None;
            }
            Err(why) => why,
        };
        self.function.counters.unstorable.add(1);
        if self.function.size_warning.allows() {
            tracing::warn!(
                template = self.function.template(),
                "a `{}` is not cached: {why}",
                value_type.name
            );
        }
        why.is_safe_to_clone().then_some(Summary { bytes: TOO_LARGE, ..Summary::default() })
    }

    /// Works out the value's dependencies and its life. Also gives the time after which it may not
    /// even be served stale, if there is one.
    pub(super) fn describe(
        &self,
        at: usize,
        loaded: Loaded,
        summary: Summary,
        observed: &Observed,
        token: Option<Token>,
    ) -> (Answer, Option<Instant>) {
        let key = self.flights.key(at);
        let declared =
            key.declared.iter().filter(|name| !observed.dependencies.contains_key(*name));
        let learnt = observed.names_for(&key.name);
        let mut dependencies =
            Vec::from_iter(declared.chain(learnt).map(|name| (name.clone(), None)));
        let mut life = if let Expiry::After(life) = loaded.expiry { Some(life) } else { None };
        if observed.is_incomplete || dependencies.len() > MAX_DEPENDENCIES {
            self.function.counters.unstorable.add(1);
            dependencies.push((ANY_NAME.into(), None));
            life = Some(Duration::ZERO);
        }
        if summary.bytes == TOO_LARGE {
            life = Some(Duration::ZERO);
        }

        let local_answers = observed.local_answers.values();
        let ends = [
            life.and_then(|life| self.now.checked_add(life)),
            observed.ends,
            local_answers.clone().map(|answer| answer.fresh_in_l2_until).min(),
        ];
        let ends = ends.into_iter().flatten().min().map(|end| end.max(self.now));
        let by_ttl =
            self.now + self.instance().jittered(self.request.options.lifetime(loaded.expiry));
        let fresh_in_l2_until = ends.map_or(by_ttl, |end| end.min(by_ttl));

        // Local answers are checked only later, and the fill then gives the value its stamp.
        let stamp = match token {
            Some(token) if observed.local_answers.is_empty() => {
                self.markers.stamp(token, dependencies.iter().map(|(name, _)| name))
            }
            _ => None,
        };
        let is_null = loaded.expiry == Expiry::Null;
        let answer = Answer {
            value: loaded.value,
            is_null,
            dependencies,
            stamp: stamp.unwrap_or_else(Stamp::unproven),
            fresh_until: local_answers
                .map(|answer| answer.fresh_until)
                .fold(fresh_in_l2_until, Instant::min),
            fresh_in_l2_until,
            max_age: self.request.options.max_age(is_null),
            origin: None,
        };
        self.nesting.note_loaded(&answer);
        (answer, ends)
    }

    pub(super) fn encode(&self, value: &Value, summary: Summary) -> Option<Payload> {
        let function = &self.function;
        let template = function.template();
        let name = self.request.value_type.name;
        let payload = self.request.value_type.encode(&**value, summary);
        function.counters.unstorable.add(payload.is_err().into());
        match &payload {
            Ok(Payload { bytes, .. })
                if bytes.len() > LARGE_VALUE && function.size_warning.allows() =>
            {
                tracing::warn!(template, bytes = bytes.len(), "a cached value is large");
            }
            Err(why @ Unstorable::Lossy) => {
                function.lossy_error.call_once(|| {
                    tracing::error!(template, "a `{name}` is kept out of Redis: {why}")
                });
            }
            Err(why) if function.size_warning.allows() => {
                tracing::warn!(template, "a `{name}` is kept out of Redis: {why}");
            }
            _ => {}
        }
        payload.ok()
    }
}
