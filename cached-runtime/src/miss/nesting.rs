//! What a call that is made inside a loader tells that load.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::context::LocalAnswer;
use super::{LoadContext, Miss};
use crate::codec::MAX_DEPENDENCIES;
use crate::instance::FunctionState;
use crate::key::{MissedKey, Name};
use crate::l1::Answer;

pub(super) struct Nesting {
    /// The load whose loader made this call.
    pub outer: Option<Arc<LoadContext>>,
    /// The innermost one on this cache. Only that records dependencies, and passes them on.
    parent: Option<Arc<LoadContext>>,
}

impl Nesting {
    pub fn new(
        outer: Option<Arc<LoadContext>>,
        function: &FunctionState,
        keys: &[MissedKey],
    ) -> Self {
        let parent = outer.as_ref().and_then(|outer| outer.on(&function.instance).next().cloned());
        if let Some(parent) = &parent {
            parent.note(keys.iter().flat_map(MissedKey::names), None);
            parent.and_enclosing().for_each(|load| function.note_caller(&load.function));
        }
        Self { outer, parent }
    }

    pub fn may_fill_l2(&self) -> bool {
        self.parent.as_ref().is_some_and(|parent| parent.may_fill_l2)
    }

    pub fn marker_life(&self) -> Duration {
        self.parent.as_ref().map_or(Duration::ZERO, |parent| parent.marker_life)
    }

    /// What is built on this call's answer may be kept only until `end`.
    pub fn limit(&self, end: Instant) {
        if let Some(outer) = &self.outer {
            outer.end_by(end);
        }
    }

    pub fn note_answer(&self, answer: &Answer) {
        if let Some(parent) = &self.parent {
            parent.depend_on(&answer.dependencies);
        }
        self.limit(answer.fresh_until);
    }

    /// For an answer from this instance's memory, which may be outdated already.
    pub fn note_local_answer(&self, key: &MissedKey, answer: &Answer) {
        let Some(parent) = self.parent.as_ref().filter(|parent| parent.may_fill_l2) else {
            return self.note_answer(answer);
        };
        let local = LocalAnswer {
            name: key.name.clone(),
            stamp: answer.stamp,
            dependencies: answer.names().cloned().collect(),
            fresh_until: answer.fresh_until,
            fresh_in_l2_until: answer.fresh_in_l2_until,
        };
        parent.note(answer.names(), Some(local));
        self.note_loaded(answer);
    }

    /// A load on this cache knows of the local answers behind `answer`, and keeps to their times
    /// in L1 by itself.
    pub fn note_loaded(&self, answer: &Answer) {
        let is_on_this_cache =
            self.outer.as_ref().map(Arc::as_ptr) == self.parent.as_ref().map(Arc::as_ptr);
        self.limit(if is_on_this_cache { answer.fresh_in_l2_until } else { answer.fresh_until });
    }
}

impl Miss {
    /// The running loads on this cache that this call is inside, innermost first.
    pub fn enclosing(&self) -> impl Iterator<Item = &Arc<LoadContext>> {
        self.nesting.parent.iter().flat_map(LoadContext::and_enclosing)
    }

    #[cfg(feature = "verify")]
    pub fn limit_outer(&self, end: Instant) {
        self.nesting.limit(end);
    }

    /// If a loader asks for its own key, the call must go straight to the loader, or it would wait
    /// for itself. The enclosing loads then depend on the data that it reads.
    pub fn is_recursive(&self) -> bool {
        let Some(parent) = &self.nesting.parent else { return false };
        let is_recursive =
            self.enclosing().any(|load| self.flights.keys().any(|key| load.is_loading(&key.name)));
        if is_recursive {
            let names = self.flights.keys().flat_map(MissedKey::names);
            parent.depend_on(&Vec::from_iter(names.map(|name| (name.clone(), None))));
        }
        is_recursive
    }

    /// An enclosing load that may fill L2 checks our answers from memory against L2. A function
    /// with no L2 has nothing to check them against, so it must load afresh.
    pub(super) fn trusts_memory(&self) -> bool {
        !self.request.options.l2_ttl.is_zero() || !self.nesting.may_fill_l2()
    }

    /// Makes the markers of the led keys before their data is read, so that an invalidation from
    /// now on outdates the enclosing loads' entries.
    pub(super) async fn mark_for_outer(&mut self) {
        let Some(parent) = self.nesting.parent.clone() else { return };
        let names = self.led.iter().flat_map(|led| self.flights.key(led.at).names());
        let mut names =
            Vec::from_iter(names.map(|name| (name.clone(), parent.markers.get(name).copied())));
        if names.len() <= MAX_DEPENDENCIES {
            let unknown: Vec<Name> = names
                .iter()
                .filter(|(_, token)| token.is_none())
                .map(|(name, _)| name.clone())
                .collect();
            let markers = self.mark(unknown).await;
            for (name, token) in &mut names {
                *token = token.or(markers.get(name).map(|marker| marker.0));
            }
        }
        parent.depend_on(&names);
    }
}
