//! Markers: how an entry in L2 comes to be outdated by a name that is not its key.
//!
//! An entry records the token of each dependency's marker, and invalidating a name deletes its
//! marker. So the entry is current for as long as those tokens are there. For that to hold, each
//! token must be older than the data that the loader has read.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::Miss;
use super::context::Observed;
use super::entries::Entry;
use super::remote::{Led, Read};
use crate::codec::{Stamp, Token, marker_of};
use crate::instance::TOKEN_LIFE;
use crate::key::Name;
use crate::l2::{Op, Ops, Reply, Unavailable};

#[derive(Default)]
pub(super) struct Markers {
    /// The tokens of the markers that existed before the data behind them was read.
    pub proven: BTreeMap<Name, Token>,
    /// The tokens that markers have had since this call's flights began.
    pub seen: BTreeSet<(Name, Token)>,
}

impl Markers {
    /// For replies that have come before the load.
    pub fn note(&mut self, names: &[Name], replies: &[Reply]) {
        for (name, reply) in names.iter().zip(replies) {
            let Some(token) = reply.token() else { continue };
            self.seen.insert((name.clone(), token));
            // A marker that was only read might not last as long as the entry.
            if let Reply::Marked(..) = reply {
                self.proven.insert(name.clone(), token);
            }
        }
    }

    /// `None` if one of `dependencies` has no proven marker.
    pub fn stamp<'a>(
        &self,
        token: Token,
        mut dependencies: impl Iterator<Item = &'a Name> + Clone,
    ) -> Option<Stamp> {
        let tokens = dependencies.clone().map(|name| self.proven[name]);
        dependencies.all(|name| self.proven.contains_key(name)).then(|| Stamp::of(token, tokens))
    }
}

impl Miss {
    /// Has the markers of the expected dependencies come in the same round trip as the keys.
    /// With a claim it also makes them. Gives their names.
    pub(super) fn add_markers(&self, read: Read, asked: &[usize], ops: &mut Ops) -> Vec<Name> {
        if read == Read::IfChanged {
            return Vec::new();
        }
        let names = self.readable(asked.iter().flat_map(|place| self.expected(&self.led[*place])));
        for name in &names {
            if read == Read::Claim
                || (read == Read::OrClaim && self.flights.key(0).declared.contains(name))
            {
                ops.push(Op::mark(marker_of(name), self.marker_life()));
            } else {
                ops.push(Op::Get(marker_of(name)));
            }
        }
        names
    }

    fn expected<'a>(&'a self, led: &'a Led) -> impl Iterator<Item = &'a Name> {
        self.flights.key(led.at).declared.iter().chain(&led.likely)
    }

    /// Sorts them, and leaves out the names that this instance has invalidated, whose markers L2
    /// may still have.
    fn readable<'a>(&self, names: impl Iterator<Item = &'a Name>) -> Vec<Name> {
        let is_readable = |name: &&Name| {
            !self.instance().invalidator.is_pending(name) && self.can_reach_marker(name)
        };
        let mut names = Vec::from_iter(names.filter(is_readable).cloned());
        names.sort_unstable();
        names.dedup();
        names
    }

    fn can_reach_marker(&self, name: &str) -> bool {
        self.l2.as_ref().is_some_and(|client| client.is_whole() || client.serves(&marker_of(name)))
    }

    /// An entry is outdated unless each of its tokens was still there at some time during this
    /// flight. The markers of `just_read` came with the entries.
    pub(super) async fn drop_outdated(
        &mut self,
        entries: &mut [Option<Entry>],
        just_read: &[Name],
    ) -> Result<(), Unavailable> {
        let recorded = entries.iter().flatten().flat_map(|entry| &entry.body.dependencies);
        let unknown = recorded.filter(|pair| {
            just_read.binary_search(&pair.0).is_err() && !self.markers.seen.contains(*pair)
        });
        let names = self.readable(unknown.map(|(name, _)| name));
        let replies =
            self.send(names.iter().map(|name| Op::Get(marker_of(name))).collect()).await?;
        self.markers.note(&names, &replies);
        for entry in entries {
            entry.take_if(|entry| {
                !entry.body.dependencies.iter().all(|pair| self.markers.seen.contains(pair))
            });
        }
        Ok(())
    }

    /// The expected dependencies that have no marker yet, if there are any.
    pub(super) fn unmarked_dependencies(&self) -> Option<Vec<Name>> {
        let fillable = self.led.iter().filter(|led| led.remote.token().is_some());
        let unmarked = fillable
            .flat_map(|led| self.expected(led))
            .filter(|name| !self.markers.proven.contains_key(*name));
        Some(Vec::from_iter(unmarked.cloned())).filter(|names| !names.is_empty())
    }

    /// A marker that is made before the load needs no proof of its age afterwards.
    pub(super) async fn mark_before_load(&mut self, names: Vec<Name>) {
        let markers = self.mark(names).await;
        self.markers.proven.extend(markers.into_iter().map(|(name, (token, _))| (name, token)));
    }

    /// Gets or makes the markers of `names`. Gives the token and the age of those that it can.
    pub(super) async fn mark(&mut self, mut names: Vec<Name>) -> BTreeMap<Name, (Token, Duration)> {
        names.sort_unstable();
        names.dedup();
        names.retain(|name| self.can_reach_marker(name));
        let ops = names.iter().map(|name| Op::mark(marker_of(name), self.marker_life())).collect();
        let replies = self.send(ops).await.unwrap_or_default();
        let marker = |(name, reply)| match reply {
            Reply::Marked(marker, age) => Some((name, (Token::read(&marker)?, age))),
            _ => None,
        };
        names.into_iter().zip(replies).filter_map(marker).collect()
    }

    /// A marker must last for this call's entries, and for those of the loads round it.
    pub(super) fn marker_life(&self) -> Duration {
        let options = &self.request.options;
        (options.l2_ttl + options.stale_window() + TOKEN_LIFE).max(self.nesting.marker_life())
    }

    /// Whether the loader has used nothing that [`prove`](Self::prove) would have to ask L2 about.
    pub(super) fn is_proven(&self, observed: &Observed) -> bool {
        observed.local_answers.is_empty()
            && observed.dependencies.keys().all(|name| self.markers.proven.contains_key(name))
    }

    /// Finds markers for the names that the loader has revealed. False if it has used a nested
    /// answer that may be outdated.
    pub(super) async fn prove(&mut self, observed: &Observed) -> bool {
        let unproven =
            observed.dependencies.keys().filter(|name| !self.markers.proven.contains_key(*name));
        let markers = self.mark(unproven.cloned().collect()).await;
        // This compares an age on L2's clock with a duration on ours, so clock skew cannot matter.
        let load_took = observed.started.map_or(Duration::MAX, |started| Instant::now() - started);
        for (name, (token, age)) in markers {
            // A younger marker may have been made after an invalidation that the data does not show.
            let read = &observed.dependencies[&name];
            if read.read_under.iter().all(|earlier| *earlier == token)
                && (!read.read_unguarded || age > load_took)
            {
                self.markers.proven.insert(name, token);
            }
        }
        self.are_current(observed).await
    }

    /// Whether each local answer's key and dependencies still have the tokens that it was loaded
    /// under. The markers exist by now, and an invalidation deletes an entry before its marker. So
    /// any later invalidation has yet to delete a marker, and will outdate our entry when it does.
    async fn are_current(&mut self, observed: &Observed) -> bool {
        let answers = observed.local_answers.values();
        let reads = answers.clone().map(|answer| Op::Get(answer.name.clone()));
        let Ok(replies) = self.send(reads.collect()).await else { return false };
        answers.zip(replies).all(|(answer, reply)| {
            let stamp = reply
                .token()
                .and_then(|token| self.markers.stamp(token, answer.dependencies.iter()));
            stamp == Some(answer.stamp)
        })
    }
}
