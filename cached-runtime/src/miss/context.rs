//! The load that a task is running. It collects what the loader's value is built from.

use std::collections::{BTreeMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::Miss;
use crate::codec::{MAX_DEPENDENCIES, Stamp, Token, marker_of};
use crate::function::other_spellings;
use crate::instance::{FunctionState, Instance};
use crate::key::{Key, Name, PerKey};
use crate::l1::SlowPathGuard;
use crate::l2::{Op, Ops, Replies, Reply};

/// Each entry of a batch depends on all that its loader read, so the product needs a limit.
const MAX_LINKS: usize = 100_000;

tokio::task_local! {
    static LOAD: Arc<LoadContext>;
}

/// Declares that the value being loaded is built from `name`, so that invalidating that name
/// drops it. Call it inside a cached function, for names that only the query reveals.
///
/// It does nothing outside a load. A task is inside its parent's load only if it comes from
/// [`spawn`](crate::spawn) or [`inherit`](crate::inherit).
pub fn depends_on(name: impl Into<Key>) {
    let Some(load) = LoadContext::current() else { return };
    let Key(name) = name.into();
    let mut names = other_spellings(&name, false);
    names.push(name);
    match load.function.instance.invalidator.feeds.aliases(names.iter()) {
        Ok(aliases) => names.extend(aliases),
        Err(_) => load.end_by(Instant::now()),
    }
    load.depend_on(&Vec::from_iter(names.into_iter().map(|name| (name, None))));
}

/// How a load came by the data behind one name.
#[derive(Default)]
pub(super) struct ObservedDependency {
    /// Tokens that the name's marker had before some of the data was read.
    pub read_under: SmallVec<Token, 1>,
    /// Whether some was read with no look at the marker first.
    pub read_unguarded: bool,
    /// In a batch, the one key that depends on it, if not all do.
    pub only_for: Option<Name>,
}

/// A nested call's answer from this instance's memory. A notice that drops it may be on its way, so
/// its stamp is checked against L2 before anything that is built on it goes there.
#[derive(Clone)]
pub(super) struct LocalAnswer {
    pub name: Name,
    pub stamp: Stamp,
    pub dependencies: Vec<Name>,
    pub fresh_until: Instant,
    pub fresh_in_l2_until: Instant,
}

/// What a loader has used.
#[derive(Default)]
pub(super) struct Observed {
    pub started: Option<Instant>,
    pub dependencies: BTreeMap<Name, ObservedDependency>,
    /// How many of them began as one key's own.
    own_count: usize,
    pub local_answers: BTreeMap<Stamp, LocalAnswer>,
    /// Set if there were too many to list.
    pub is_incomplete: bool,
    /// When the first of the cached answers ends.
    pub ends: Option<Instant>,
    /// Whether there were rows that may not be committed, which only this caller may see.
    pub is_private: bool,
}

impl Observed {
    /// `limit` is for those that all keys share.
    fn dependency(
        &mut self,
        name: &Name,
        only_for: Option<&Name>,
        limit: usize,
    ) -> Option<&mut ObservedDependency> {
        let count = self.dependencies.len();
        if !self.dependencies.contains_key(name) {
            if count - self.own_count >= limit || count >= MAX_DEPENDENCIES {
                self.is_incomplete = true;
                return None;
            }
            self.own_count += usize::from(only_for.is_some());
            let new = ObservedDependency { only_for: only_for.cloned(), ..Default::default() };
            self.dependencies.insert(name.clone(), new);
        }
        let known = self.dependencies.get_mut(name)?;
        known.only_for.take_if(|key| Some(&*key) != only_for);
        Some(known)
    }

    fn read(&mut self, name: &Name, token: Option<Token>, only_for: Option<&Name>, limit: usize) {
        match (self.dependency(name, only_for, limit), token) {
            (Some(known), Some(token)) if !known.read_under.contains(&token) => {
                known.read_under.push(token)
            }
            (Some(known), None) => known.read_unguarded = true,
            _ => {}
        }
    }

    /// The names that the entry under `key` depends on.
    pub fn names_for<'a>(&'a self, key: &'a Name) -> impl Iterator<Item = &'a Name> {
        let is_own = move |known: &ObservedDependency| {
            known.only_for.as_ref().is_none_or(|only| only == key)
        };
        self.dependencies
            .iter()
            .filter(move |(name, known)| *name != key && is_own(known))
            .map(|(name, _)| name)
    }
}

pub(crate) struct LoadContext {
    pub function: Arc<FunctionState>,
    /// The keys that are being loaded.
    pub keys: PerKey<Name>,
    /// The same, for a batch that makes nested calls.
    key_set: OnceLock<HashSet<Name>>,
    /// The load whose loader started this one, on any cache.
    outer: Option<Arc<LoadContext>>,
    is_reload: bool,
    /// Whether this load, or one round it, can store its value in L2.
    pub(super) may_fill_l2: bool,
    /// Set once L2 has failed its loader, which then does not wait for it again.
    has_lost_l2: AtomicBool,
    pub(super) marker_life: Duration,
    /// The markers that were made before the loader started.
    pub(super) markers: BTreeMap<Name, Token>,
    /// `None` once the load has ended, which a spawned task can outlive.
    observed: Mutex<Option<Observed>>,
}

impl LoadContext {
    pub(super) fn of(miss: &Miss) -> Arc<Self> {
        Arc::new(Self {
            function: miss.function.clone(),
            keys: miss
                .unanswered()
                .into_iter()
                .map(|at| miss.flights.key(at).name.clone())
                .collect(),
            key_set: OnceLock::new(),
            outer: miss.nesting.outer.clone(),
            is_reload: miss.is_reload,
            may_fill_l2: miss.has_a_token() || miss.nesting.may_fill_l2(),
            has_lost_l2: miss.l2.is_none().into(),
            marker_life: miss.marker_life(),
            markers: miss.markers.proven.clone(),
            observed: Some(Observed { started: Some(miss.now), ..Observed::default() }).into(),
        })
    }

    pub fn current() -> Option<Arc<Self>> {
        LOAD.try_with(|load| load.running().next().cloned()).ok()?
    }

    /// Polls the loader as this load.
    pub fn enter<T>(self: &Arc<Self>, poll: impl FnOnce() -> T) -> T {
        let _slow_path = SlowPathGuard::enter();
        LOAD.sync_scope(self.clone(), poll)
    }

    pub(super) fn end(&self) -> Option<Observed> {
        self.observed.lock().take()
    }

    /// Those of this load and the loads round it that have not ended, innermost first.
    fn running(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        std::iter::successors(Some(self), |load| load.outer.as_ref())
            .filter(|load| load.observed.lock().is_some())
    }

    /// The same, but only those on `instance`.
    pub(super) fn on<'a>(
        self: &'a Arc<Self>,
        instance: &'a Arc<Instance>,
    ) -> impl Iterator<Item = &'a Arc<Self>> {
        self.running().filter(|load| Arc::ptr_eq(&load.function.instance, instance))
    }

    /// The same, on this load's own cache.
    pub fn and_enclosing(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        self.on(&self.function.instance)
    }

    pub(super) fn is_loading(&self, name: &Name) -> bool {
        match &self.keys[..] {
            [only] => only == name,
            all => self.key_set.get_or_init(|| all.iter().cloned().collect()).contains(name),
        }
    }

    /// Makes this load, and those round it on the same cache, depend on `names`.
    pub(super) fn depend_on(self: &Arc<Self>, names: &[(Name, Option<Token>)]) {
        self.observe(|observed, limit| {
            names.iter().for_each(|(name, token)| observed.read(name, *token, None, limit));
        });
    }

    /// The same for names whose data is about to be read, each perhaps for only one of this load's
    /// keys. It first makes the markers that it lacks, so that they need no proof of their age.
    pub async fn mark_and_depend_on(self: &Arc<Self>, names: Vec<(Name, Option<Name>)>) {
        let known = |name| self.markers.get(name).copied();
        let mut tokens = BTreeMap::from_iter(names.iter().map(|(name, _)| (name, known(name))));
        let client = self.function.instance.l2.client();
        if let Some(client) = client.filter(|_| self.may_fill_l2 && !self.has_lost_l2.load(Relaxed))
        {
            let unknown = Vec::from_iter(tokens.iter_mut().filter(|(_, token)| token.is_none()));
            let ops = Ops::from_iter(
                unknown.iter().map(|(name, _)| Op::mark(marker_of(name), self.marker_life)),
            );
            let replies = if ops.is_empty() { Replies::new() } else { client.run(ops).await };
            self.has_lost_l2.fetch_or(replies.iter().any(Reply::is_failure), Relaxed);
            unknown.into_iter().zip(replies).for_each(|((_, token), reply)| *token = reply.token());
        }
        for load in self.and_enclosing() {
            load.change(|observed, limit| {
                for (name, only_for) in &names {
                    let only_for = only_for.as_ref().filter(|_| Arc::ptr_eq(load, self));
                    observed.read(name, tokens[name], only_for, limit);
                }
            });
        }
    }

    pub fn has_read(&self) -> bool {
        self.observed.lock().as_ref().is_none_or(|observed| !observed.dependencies.is_empty())
    }

    /// The same for names whose data has not been read, or was read from `answer`.
    pub(super) fn note<'a>(
        self: &Arc<Self>,
        names: impl Iterator<Item = &'a Name> + Clone,
        answer: Option<LocalAnswer>,
    ) {
        self.observe(|observed, limit| {
            names.clone().for_each(|name| _ = observed.dependency(name, None, limit));
            if let Some(answer) = &answer
                && !observed.is_incomplete
            {
                observed.local_answers.entry(answer.stamp).or_insert_with(|| answer.clone());
            }
        });
    }

    fn observe(self: &Arc<Self>, change: impl Fn(&mut Observed, usize)) {
        self.and_enclosing().for_each(|load| load.change(&change));
    }

    /// `change` also gets the most dependencies that the load's keys may share.
    fn change(&self, change: impl FnOnce(&mut Observed, usize)) {
        if let Some(observed) = &mut *self.observed.lock() {
            change(observed, MAX_LINKS / self.keys.len().max(1));
        }
    }

    /// Keeps this load's value for no longer than until `end`.
    pub fn end_by(&self, end: Instant) {
        if let Some(Observed { ends, .. }) = &mut *self.observed.lock() {
            *ends = Some(ends.map_or(end, |earlier| earlier.min(end)));
        }
    }

    /// Keeps the values of this load, and of all round it, to their own callers.
    pub fn make_private(self: &Arc<Self>) {
        for load in self.running() {
            if let Some(observed) = &mut *load.observed.lock() {
                observed.is_private = true;
            }
        }
    }

    /// If this is a background reload for which `has_context` is false, discards its value, and
    /// leaves the function's later reloads to its callers.
    pub fn check_reload_context(&self, has_context: impl FnOnce() -> bool) {
        if self.is_reload && !catch_unwind(AssertUnwindSafe(has_context)).unwrap_or(false) {
            self.end_by(Instant::now());
            if !self.function.reloads_in_caller.swap(true, Relaxed) {
                tracing::warn!(
                    template = self.function.template(),
                    "`with` or `cache` gives something else in a background task, so \
                     `stale_while_revalidate` is off; pass the task-local as an argument"
                );
            }
        }
    }
}
