//! A verified hit runs its loader too. The caller gets that value, and the verifier any difference.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use super::context::Observed;
use super::{KeyState, Miss, Purpose};
use crate::codec::Value;
use crate::key::MissedKey;
use crate::verify::Difference;

impl Miss {
    pub(super) fn choose_whether_to_verify(&mut self) {
        let is_wanted = |(key, _): &&(Arc<MissedKey>, _)| self.instance.verifier.wants_a_load(key);
        if self.request.purpose == Purpose::Answer && !self.state.is_never_verified.load(Relaxed) {
            self.is_sample = self.state.counters.verified_share.draw(self.request.is_drawn)
                || self.enclosing().next().is_some_and(|load| load.verifies);
            let verifies = self.keys.iter().filter(is_wanted).count() > 0 || self.is_sample;
            self.verifies = verifies.then(|| self.instance.l1.lock().invalidations());
        }
    }

    /// Whether it could be answered without its loader, and a function at its limit should be.
    pub(super) fn is_only_verifying(&self) -> bool {
        self.verifies.is_some()
            && !self.instance.verifier.is_asserting()
            && self
                .keys
                .iter()
                .all(|(_, state)| matches!(state, KeyState::Verifying(_) | KeyState::Answered(_)))
    }

    /// Answers with the hits as they are.
    pub(super) fn keep_hits(&mut self) {
        for (_, state) in &mut self.keys {
            if let KeyState::Verifying(cached) = state {
                *state = KeyState::Answered(cached.value.clone());
            }
        }
    }

    /// True if the key had a hit, and is now answered with `fresh`.
    pub(super) fn verify(
        &mut self,
        at: usize,
        fresh: &Value,
        is_comparable: bool,
        observed: &Observed,
    ) -> bool {
        let is_alike = is_comparable && self.compare(at, Some(fresh), observed);
        let had_a_hit = matches!(self.keys[at].1, KeyState::Verifying(_));
        if had_a_hit && !is_alike {
            // An enclosing load has recorded the hit, and gets something else.
            self.limit_outer(Instant::now());
        }
        if had_a_hit {
            self.keys[at].1 = KeyState::Answered(fresh.clone());
        }
        had_a_hit
    }

    /// The error may say that the row has gone. `stale_if_error` asks for the hit all the same.
    pub(super) fn verify_failure(&self, observed: &Observed) {
        let prefers_the_hit = !self.request.options.stale_if_error.is_zero();
        if self.verifies.is_some() && (!prefers_the_hit || self.instance.verifier.is_asserting()) {
            (0..self.keys.len()).for_each(|at| _ = self.compare(at, None, observed));
        }
    }

    /// True if the key's hit is like `fresh`.
    fn compare(&self, at: usize, fresh: Option<&Value>, observed: &Observed) -> bool {
        let ((key, state), verifier) = (&self.keys[at], &self.instance.verifier);
        let (counters, value_type) = (&self.state.counters, &self.request.value_type);
        let was_suspect = verifier.note_load(key, value_type, fresh);
        let (KeyState::Verifying(cached), Some(invalidations)) = (state, self.verifies) else {
            return false;
        };
        let is_alike =
            fresh.map_or(Some(false), |fresh| value_type.are_alike(&*cached.value, &**fresh));
        counters.verified_hits.add(is_alike.is_some().into());
        if is_alike == Some(false) {
            self.enclosing().next().inspect(|load| load.note_difference());
            if self.is_sample && !was_suspect && !observed.has_differed {
                let function = self.request.function.definition;
                verifier.suspect(Difference {
                    function,
                    counters,
                    value_type,
                    key,
                    cached,
                    fresh,
                    invalidations,
                });
                // So that the key's next call comes this way, for the second load.
                if !verifier.is_asserting() {
                    self.instance.l1.lock().remove(key.packed.id);
                }
            }
        }
        is_alike == Some(true)
    }
}
