//! The miss path. It is not generic and never sees the loader.
//!
//! ```text
//! acquire ── flight ── someone is on it: wait for them              board.rs
//!              └ lead ── L2 read ── fresh: keep in L1                look.rs
//!                          └ missing ── claim ── held: poll          lease.rs
//!                                         └ won ── (the caller loads)
//! fill ── prove the dependencies ── store if the token is still there ── keep in L1
//! ```
//!
//! A key that is likely absent is claimed unread. A single call is a batch of one.
//! Dropping a [`Read`] releases whatever it still holds.

mod absences;
mod board;
mod core;
mod fill;
mod frame;
mod held;
mod lease;
mod look;
mod markers;
mod reload;
mod wanted;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;
use tracing::Span;

pub(crate) use self::core::Core;
pub use self::core::Mode;
pub(crate) use fill::Loaded;
pub(crate) use frame::Frame;
pub use frame::depends_on;
pub(crate) use wanted::Wanted;

use self::core::FamilyState;
use crate::clock::Deadline;
use crate::entry::{Cacheable, Value, ValueType};
use crate::family::{Rules, Site};
use crate::key::Name;
use crate::local::{Answer, Flight, Keep, Outcome};
use crate::stats::Counters;
use crate::store::{Line, Ops, Reply, Unavailable};
use markers::Tokens;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Answer,
    /// A background reload: it waits for nobody, and nobody waits for it.
    Reload,
    /// The cache is off, but the load limits still hold.
    LimitOnly,
    /// Straight to the loader. An enclosing load still comes to depend on the keys.
    Bypass,
}

/// One call that has missed L1.
pub(crate) struct Read {
    core: Arc<Core>,
    family: Arc<FamilyState>,
    site: &'static Site,
    rules: Rules,
    value_type: ValueType,
    pub purpose: Purpose,
    /// Whether the function has a way to return "nothing".
    nullable: bool,
    pub wanted: SmallVec<[Wanted; 1]>,
    pub span: Span,
    /// The load on the same cache whose loader made this call.
    parent: Option<Arc<Frame>>,
    /// The same on any cache. Its value may live no longer than this call's answers.
    outer: Option<Arc<Frame>>,
    /// Gone after the first failure, so that L2 costs a call one timeout at most.
    line: Option<Arc<Line>>,
    /// Stands for "now", which is dear to read. Every wait must end with [`Self::wake`].
    woke: Instant,
    /// The markers that existed before the loader started.
    marked: Tokens,
    /// What the loader runs in, and when it started.
    pub frame: Option<Arc<Frame>>,
    loading_since: Option<Instant>,
    slot: Option<OwnedSemaphorePermit>,
    /// What followers are told if this ends with keys unanswered.
    ending: Outcome,
    /// Whether the answer was stale, and nobody is reloading it.
    wants_reload: bool,
}

impl Read {
    pub fn new(
        core: &Arc<Core>,
        site: &'static Site,
        rules: &Rules,
        value_type: ValueType,
        purpose: Purpose,
    ) -> Box<Self> {
        Box::new(Self {
            family: core.family(site.family, rules),
            parent: Frame::enclosing(core),
            outer: Frame::current(),
            core: core.clone(),
            site,
            rules: rules.bounded(),
            value_type,
            purpose: if purpose == Purpose::Answer && core.mode() == Mode::Off {
                Purpose::LimitOnly
            } else {
                purpose
            },
            nullable: false,
            wanted: SmallVec::new(),
            span: tracing::info_span!("cache_miss", template = site.family.template),
            line: None,
            woke: Instant::now(),
            marked: Tokens::default(),
            frame: None,
            loading_since: None,
            slot: None,
            ending: Outcome::Retry,
            wants_reload: false,
        })
    }

    /// Says what the function returns: values of type `V`, and perhaps "nothing".
    pub fn returns<V: Cacheable>(&mut self, nullable: bool) {
        self.nullable = nullable;
        self.core.local.index.ensure_table::<V>(self.site, &self.family.counters);
    }

    /// Answers the keys that it can. If [`Self::must_load`] afterwards, the rest are the caller's.
    pub async fn acquire(&mut self) {
        let may_use_l2 = matches!(self.core.mode(), Mode::Both | Mode::L2Only);
        self.line = self.core.invalidator.link.line().filter(|_| may_use_l2);
        let names = self.wanted.iter().flat_map(|w| w.declared.iter().chain([&w.name]));
        if self.may_see_uncommitted(names) {
            self.purpose =
                if self.purpose == Purpose::Bypass { self.purpose } else { Purpose::LimitOnly };
            self.keep_outer_private();
        }
        if let Some(parent) = self.parent.clone() {
            Box::pin(self.inform(&parent)).await;
        }
        match self.purpose {
            Purpose::Answer => self.board().await,
            _ => self.keep_outer_out(),
        }
        if self.leads().next().is_some() && !self.rules.l2_ttl.is_zero() && self.line.is_some() {
            // Without L2 the load simply goes ahead.
            let _ = self.consult_l2().await;
        }
        if self.purpose == Purpose::Reload {
            self.leave_unless_leased();
        }
        if self.must_load() && self.purpose != Purpose::Bypass {
            self.prepare_to_load().await;
        }
    }

    pub fn must_load(&self) -> bool {
        !self.is_shed() && self.wanted.iter().any(|wanted| wanted.value.is_none())
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> + Clone {
        self.wanted.iter().map(|wanted| &wanted.name)
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.ending, Outcome::Failed)
    }

    /// Each key's value, if it has one. Only the keys that have none stay wanted.
    pub fn take_answers(&mut self) -> Vec<Option<Value>> {
        let mut answers = Vec::with_capacity(self.wanted.len());
        self.wanted.retain(|wanted| {
            if let Some(lease) = wanted.lease.filter(|_| wanted.value.is_some()) {
                self.core.leases.release(lease, &self.core.invalidator.link);
            }
            if let Some(flight) = wanted.flight.take_if(|_| wanted.value.is_some()) {
                self.core.local.lock().land(&flight, None);
                flight.finish(|| Outcome::Failed);
            }
            answers.push(wanted.value.take());
            answers.last().is_some_and(Option::is_none)
        });
        answers
    }

    pub fn is_shed(&self) -> bool {
        matches!(self.ending, Outcome::Shed)
    }

    async fn prepare_to_load(&mut self) {
        // A load that holds a slot must not queue behind itself.
        let holds_a_slot =
            self.parent.as_ref().is_some_and(|parent| parent.is_within(&self.family));
        if let Some(limits) = self.family.limits.as_ref().filter(|_| !holds_a_slot) {
            match Box::pin(limits.admit()).await {
                Ok(slot) => self.slot = slot,
                Err(_) => return self.shed(),
            }
        }
        if self.wanted.iter().any(|w| w.may_fill() && w.declared.len() + w.likely.len() > 0) {
            Box::pin(self.mark_known_names()).await;
        }
        let now = self.wake();
        if self.purpose != Purpose::LimitOnly {
            self.leads().for_each(|flight| flight.set_deadline(now + self.rules.max_wait));
            self.frame = Some(Frame::new(self));
        }
        self.counters().loads.add(1);
        self.loading_since = Some(now);
    }

    fn shed(&mut self) {
        self.counters().shed.add(1);
        self.ending = Outcome::Shed;
        self.keep_outer_out();
    }

    /// For an answer that is not stored: what is built on it is not stored either.
    fn keep_outer_out(&self) {
        self.outer.iter().for_each(|outer| outer.end_by(self.woke));
    }

    fn keep_outer_private(&self) {
        self.outer.iter().for_each(|outer| outer.is_private.store(true, Ordering::Release));
    }

    /// Whether the loader could be inside a transaction that has written one of `names`.
    fn may_see_uncommitted<'a>(&self, names: impl IntoIterator<Item = &'a Name>) -> bool {
        self.site.takes_connection && self.core.invalidator.may_be_uncommitted(names)
    }

    /// Notes that the loader has returned an error.
    pub fn fail(&mut self) {
        if self.end_load().is_some() {
            self.counters().load_errors.add(1);
            self.ending = Outcome::Failed;
            self.keep_outer_out();
        }
    }

    /// Returns when the load began, if one was running.
    fn end_load(&mut self) -> Option<Instant> {
        self.slot = None;
        self.frame.iter().for_each(|frame| frame.has_ended.store(true, Ordering::Release));
        let since = self.loading_since.take()?;
        let took = self.wake() - since;
        self.counters().load_latency.record(took);
        Some(since)
    }

    fn wake(&mut self) -> Instant {
        self.woke = Instant::now();
        self.woke
    }

    /// The store's clock, when this call last woke.
    fn store_time(&self) -> Result<u64, Unavailable> {
        self.line.as_ref().map(|line| line.clock.at(self.woke)).ok_or(Unavailable)
    }

    fn counters(&self) -> &Counters {
        &self.family.counters
    }

    fn leads(&self) -> impl Iterator<Item = &Arc<Flight>> {
        self.wanted.iter().filter_map(|wanted| wanted.flight.as_ref())
    }

    async fn ask(&mut self, ops: Ops) -> Result<SmallVec<[Reply; 1]>, Unavailable> {
        if ops.is_empty() {
            return Ok(SmallVec::new());
        }
        let (line, started) = (self.line.as_ref().ok_or(Unavailable)?, Instant::now());
        let replies = line.run(ops, started).await;
        let took = self.wake() - started;
        self.line.iter().for_each(|line| line.note_latency(took));
        self.counters().l2_latency.record(took);
        let replies = replies.ok().filter(|all| !all.iter().any(|r| matches!(r, Reply::Failed(_))));
        if replies.is_none() {
            self.counters().l2_errors.add(1);
            self.line = None;
        }
        replies.ok_or(Unavailable)
    }

    /// Gives a key its value, and ends its flight.
    fn answer(&mut self, at: usize, answer: Answer, is_null: bool, bytes: usize) {
        self.outer.iter().for_each(|outer| outer.end_by(answer.fresh_until));
        if let Some(flight) = self.wanted[at].flight.take() {
            let keep = self.copy_for_l1(&answer.value, is_null, bytes, answer.fresh_until);
            self.core.local.lock().land(&flight, keep);
            flight.finish(|| Outcome::Answered(answer.clone()));
        }
        self.wanted[at].value = Some(answer.value);
    }

    fn copy_for_l1(
        &self,
        value: &Value,
        is_null: bool,
        bytes: usize,
        limit: Instant,
    ) -> Option<Keep> {
        let after = |ttl| Deadline::after(self.core.jittered(ttl), limit);
        let table =
            self.core.local.index.table(self.site).filter(|_| self.core.would_keep(bytes))?;
        let (deadline, hot_ttl) = (after(self.rules.l1_ttl)?, self.rules.hot_l1_ttl);
        let hot_deadline = if is_null || hot_ttl.is_zero() { None } else { after(hot_ttl) };
        Some(Keep { value: table.copy(value), is_null, bytes, deadline, hot_deadline })
    }

    /// Takes an answer that this call did not load. An enclosing load inherits its dependencies.
    fn inherit(&self, answer: &Answer) {
        self.parent.iter().for_each(|parent| parent.learn(&answer.dependencies));
        self.outer.iter().for_each(|outer| outer.end_by(answer.fresh_until));
    }
}

impl Drop for Read {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.fail();
        }
        self.frame.iter().for_each(|frame| frame.has_ended.store(true, Ordering::Release));
        self.release_leases();
        for flight in self.leads() {
            self.core.local.lock().land(flight, None);
            flight.finish(|| self.ending.clone());
        }
    }
}
