//! Dependencies in L2.
//!
//! A name that something depends on has a marker with a random token. An entry records the
//! tokens, and is a miss once any has changed or gone. So an invalidation deletes two keys
//! however many entries depend on it, and Redis may evict a marker at any time.

use std::collections::BTreeMap;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::frame::{Frame, Learnt};
use super::held::TOKEN_LIFE;
use super::look::Candidate;
use super::{Purpose, Read};
use crate::entry::{MAX_DEPENDENCIES, Token, marker_of};
use crate::key::Name;
use crate::store::{Op, Reply, Unavailable};

pub(super) type Tokens = BTreeMap<Name, Token>;

impl Read {
    /// Removes the candidates that were built from something since invalidated.
    pub(super) async fn drop_outdated(
        &mut self,
        candidates: &mut SmallVec<[Candidate; 1]>,
    ) -> Result<(), Unavailable> {
        // Register, then the journal, then the marker: each step sees what the one before missed.
        let mut names = Vec::new();
        for Candidate { at, body, .. } in candidates.iter() {
            let mut directory = self.core.local.lock();
            for (name, _) in &body.dependencies {
                self.wanted[*at].flight.iter().for_each(|flight| directory.depend(flight, name));
                names.push(name.clone());
            }
        }
        names.sort_unstable();
        names.dedup();
        names.retain(|name| self.core.invalidator.pending(name).is_none());
        let replies = self.ask(names.iter().map(|name| Op::Get(marker_of(name))).collect()).await?;
        let current = |name: &Name| replies[names.binary_search(name).ok()?].token();
        candidates.retain(|c| {
            c.body.dependencies.iter().all(|(name, token)| current(name) == Some(*token))
        });
        Ok(())
    }

    /// How long a marker must last for this call's entries, and those of the loads round it.
    pub(super) fn marker_life(&self) -> Duration {
        let own = self.rules.l2_ttl + self.rules.stale_window() + TOKEN_LIFE;
        self.parent.as_ref().map_or(own, |parent| own.max(parent.marker_life))
    }

    /// Gets or makes the markers of `names`. Gives each one's token and age, where it can.
    async fn mark(&mut self, mut names: Vec<Name>) -> BTreeMap<Name, (Token, Duration)> {
        names.sort_unstable();
        names.dedup();
        let life = self.marker_life();
        let ops = names.iter().map(|name| Op::mark(marker_of(name), life)).collect();
        let replies = self.ask(ops).await.unwrap_or_default();
        let marker = |(name, reply)| match reply {
            Reply::Marked(marker, age) => Some((name, (Token::read(&marker)?, age))),
            _ => None,
        };
        names.into_iter().zip(replies).filter_map(marker).collect()
    }

    /// Makes the enclosing load depend on this call's keys, before their data is read.
    pub(super) async fn inform(&mut self, parent: &Frame) {
        if self.wanted.iter().any(|wanted| parent.is_loading(&wanted.name)) {
            // A loader that asks for its own key would wait for itself.
            (self.purpose, self.outer) = (Purpose::Bypass, None);
        }
        let names =
            self.wanted.iter().flat_map(|wanted| wanted.declared.iter().chain([&wanted.name]));
        let names: Vec<Name> = names.cloned().collect();
        let worth_marking = parent.may_fill_l2 && names.len() <= MAX_DEPENDENCIES;
        let markers = if worth_marking { self.mark(names.clone()).await } else { BTreeMap::new() };
        let with_token = |name: Name| {
            let token = markers.get(&name).map(|(token, _)| *token);
            (name, token)
        };
        parent.learn(&names.into_iter().map(with_token).collect::<Vec<_>>());
    }

    pub(super) async fn mark_known_names(&mut self) {
        let filling = self.wanted.iter().filter(|wanted| wanted.may_fill());
        let names =
            filling.flat_map(|wanted| wanted.declared.iter().chain(&wanted.likely)).cloned();
        let markers = self.mark(names.collect()).await;
        self.marked = markers.into_iter().map(|(name, (token, _))| (name, token)).collect();
    }

    /// Adds to `marked` each learnt name whose marker is shown to be older than the data.
    pub(super) async fn prove(&mut self, learnt: &BTreeMap<Name, Learnt>, load_began: Instant) {
        let names: Vec<Name> =
            learnt.keys().filter(|name| !self.marked.contains_key(*name)).cloned().collect();
        let markers = self.mark(names).await;
        // An age on the store's clock against a duration on ours: no two clocks meet.
        let load_took = load_began.elapsed();
        for (name, (token, age)) in markers {
            let Learnt { read_under, read_unguarded } = &learnt[&name];
            if read_under.iter().all(|earlier| *earlier == token)
                && (!read_unguarded || age > load_took)
            {
                self.marked.insert(name, token);
            }
        }
    }
}
