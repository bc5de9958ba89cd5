//! The load that a task is running, which collects what its loader reads.

use std::collections::{BTreeMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::core::FamilyState;
use super::{Core, Purpose, Read, Wanted};
use crate::entry::{MAX_DEPENDENCIES, Token};
use crate::family::other_spellings;
use crate::key::{Key, Name};
use crate::local::{Detour, Flight};

/// Each entry of a batch depends on all that its loader read, so the product needs a limit.
const MAX_LINKS: usize = 100_000;

tokio::task_local! {
    static LOAD: Arc<Frame>;
}

/// Declares that the value being loaded is built from `name`, so that invalidating that name
/// drops it. Call it inside a cached function, for names that only the query reveals.
///
/// It does nothing outside a load. A task is inside its parent's load only if it comes from
/// [`spawn`](crate::spawn) or [`inherit`](crate::inherit).
pub fn depends_on(name: impl Into<Key>) {
    let Some(frame) = Frame::current() else { return };
    let Key(name) = name.into();
    let names = other_spellings(&name, false).into_iter().chain([name]);
    frame.learn(&Vec::from_iter(names.map(|name| (name, None))));
}

/// How a load came by the data behind one name.
#[derive(Default)]
pub(super) struct Learnt {
    /// Tokens that the marker had before some of the data was read.
    pub read_under: SmallVec<[Token; 1]>,
    /// Whether some was read with no look at the marker first.
    pub read_unguarded: bool,
}

pub(crate) struct Frame {
    core: Arc<Core>,
    family: Arc<FamilyState>,
    flights: SmallVec<[Arc<Flight>; 1]>,
    names: OnceLock<HashSet<Name>>,
    /// The nearest enclosing load on the same cache, and on any cache.
    parent: Option<Arc<Frame>>,
    outer: Option<Arc<Frame>>,
    /// Whether this load, or one round it, holds a token.
    pub(super) may_fill_l2: bool,
    pub(super) marker_life: Duration,
    /// `None` once there are too many.
    learnt: Mutex<Option<BTreeMap<Name, Learnt>>>,
    /// When the first of the cached answers ends that the loader has used.
    pub(super) ends: Mutex<Option<Instant>>,
    /// Whether the loader has seen rows that may not be committed, and are its caller's alone.
    pub(super) is_private: AtomicBool,
    pub(super) has_ended: AtomicBool,
    is_reload: bool,
}

impl Frame {
    pub(super) fn new(read: &Read) -> Arc<Self> {
        let has_token = read.wanted.iter().any(Wanted::may_fill);
        Arc::new(Self {
            core: read.core.clone(),
            family: read.family.clone(),
            flights: read.leads().cloned().collect(),
            names: OnceLock::new(),
            parent: read.parent.clone(),
            outer: Self::current(),
            may_fill_l2: has_token || read.parent.as_ref().is_some_and(|parent| parent.may_fill_l2),
            marker_life: read.marker_life(),
            learnt: Mutex::new(Some(BTreeMap::new())),
            ends: Mutex::new(None),
            is_private: AtomicBool::new(false),
            has_ended: AtomicBool::new(false),
            is_reload: read.purpose == Purpose::Reload,
        })
    }

    /// Polls the loader as this load.
    pub fn run(self: Arc<Self>, poll: impl FnOnce()) {
        let _detour = Detour::enter();
        LOAD.sync_scope(self, poll);
    }

    /// The loads that this task is inside, innermost first. A task can outlive one.
    fn running() -> impl Iterator<Item = Arc<Self>> {
        std::iter::successors(LOAD.try_get().ok(), |frame| frame.outer.clone())
            .filter(|frame| !frame.has_ended.load(Ordering::Acquire))
    }

    pub fn current() -> Option<Arc<Self>> {
        Self::running().next()
    }

    pub(super) fn enclosing(core: &Arc<Core>) -> Option<Arc<Self>> {
        Self::running().find(|frame| Arc::ptr_eq(&frame.core, core))
    }

    /// Keeps this load's value for no longer than until `end`.
    pub fn end_by(&self, end: Instant) {
        let mut ends = self.ends.lock();
        *ends = Some(ends.map_or(end, |earlier| earlier.min(end)));
    }

    /// If this is a background reload for which `has_context` is false, discards its value, and
    /// leaves the function's later reloads to its callers.
    pub fn check_reload_context(&self, has_context: impl FnOnce() -> bool) {
        if self.is_reload && !catch_unwind(AssertUnwindSafe(has_context)).unwrap_or(false) {
            self.end_by(Instant::now());
            if !self.family.reloads_in_caller.swap(true, Ordering::Relaxed) {
                tracing::warn!(
                    template = self.family.template,
                    "`with` or `cache` gives something else in a background task, so \
                     `stale_while_revalidate` is off; pass the task-local as an argument"
                );
            }
        }
    }

    fn and_parents(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |frame| frame.parent.as_deref())
    }

    pub(super) fn is_loading(&self, name: &Name) -> bool {
        self.and_parents().any(|frame| match &frame.flights[..] {
            [only] => only.name == *name,
            all => frame
                .names
                .get_or_init(|| all.iter().map(|f| f.name.clone()).collect())
                .contains(name),
        })
    }

    pub(super) fn is_within(&self, family: &Arc<FamilyState>) -> bool {
        self.and_parents().any(|frame| Arc::ptr_eq(&frame.family, family))
    }

    /// Makes this load, and those round it, depend on `names`.
    pub(super) fn learn(&self, names: &[(Name, Option<Token>)]) {
        if !names.is_empty() {
            self.and_parents().for_each(|frame| frame.learn_alone(names));
        }
    }

    fn learn_alone(&self, names: &[(Name, Option<Token>)]) {
        let limit = MAX_DEPENDENCIES.min(MAX_LINKS / self.flights.len().max(1));
        let (mut guard, mut directory) = (self.learnt.lock(), self.core.local.lock());
        for (name, token) in names {
            let Some(all) = &mut *guard else { return };
            if !all.contains_key(name) {
                if all.len() >= limit {
                    self.flights.iter().for_each(|flight| directory.outdate(flight));
                    return *guard = None;
                }
                self.flights.iter().for_each(|flight| directory.depend(flight, name));
            }
            let learnt = all.entry(name.clone()).or_default();
            match token {
                Some(token) if learnt.read_under.contains(token) => {}
                Some(token) => learnt.read_under.push(*token),
                None => learnt.read_unguarded = true,
            }
        }
    }

    pub(super) fn take_learnt(&self) -> Option<BTreeMap<Name, Learnt>> {
        self.learnt.lock().take()
    }
}
