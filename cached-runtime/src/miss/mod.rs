//! The miss path: all that happens to a call that did not find its value in L1.
//!
//! ```text
//! acquire ─ 1. join a flight, or lead one ───── another caller's value
//!           2. read L2, and claim what is absent ─ a stored value
//!           3. wait for a lease, or claim it
//!           4. wait for the load limits ─────── a refusal
//!           a `Permit`, under which the caller runs its loader
//! fill ──── 5. keep in L1, if the flight is still attached, and return
//! then ──── 6. check the dependencies that the loader revealed
//!           7. store in L2, if the key still has its token
//! ```
//!
//! If an invalidation overtakes the load, it deletes the key in L2, and the token with it, so
//! step 7 is refused. On each instance that hears of it, it also detaches the flight, so later
//! callers do not join it in step 1, and step 5 keeps nothing. If the notice is late, the refusal
//! drops what step 5 kept. The loader's own caller still gets the value: its call began before
//! the invalidation.
//!
//! A single call is a batch of one key. Nothing here is generic, or sees the loader.
//! `docs/internals.md` defines the words, and lists what goes wrong without each rule.

mod access;
mod context;
mod instance;
mod lease;
mod switches;
mod verified;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use smallvec::SmallVec;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep, timeout};
use tracing::Span;

pub(crate) use context::LoadContext;
pub use context::depends_on;
pub use instance::Mode;
pub(crate) use instance::{Instance, Settings};
pub use switches::{SwitchError, Switches};

use crate::clock::millis;
use crate::codec::{Body, Cacheable, Header, MAX_DEPENDENCIES, Nothing, Summary, Uncacheable};
use crate::codec::{Payload, Stamp, Token, Unstorable, Value, ValueType, marker_of};
use crate::function::{Expiry, FOREVER, Instantiation, Options};
use crate::invalidation::Receipt;
use crate::key::{MissedKey, Name};
use crate::l1::{ANY_NAME, Answer, Leader, Level, Lifetime, Outcome};
use crate::l2::{Op, Ops, Reply, Unavailable};
use crate::limits::{HeldSlot, Limits, Overloaded, unless_shed};
use crate::liveness::Liveness;
use access::L2Access;
use context::{LocalAnswer, Observed};
use instance::FunctionState;
use lease::{Remote, TOKEN_LIFE};

/// How many loads of one key may run after each failure. After the last, all of them.
const WAVES: [usize; 4] = [1, 1, 2, 16];
/// The retry slot of background reloads, which no caller joins.
const RELOAD_SLOT: usize = usize::MAX;
/// For each of its keys, a call waits for this many holders, and loses this many claims, before
/// it loads anyway.
const HOLDERS: usize = 2;
const LOST_CLAIMS: usize = 4;
/// How long a call waits for a load that may be waiting for it in turn.
const CIRCULAR_WAIT: Duration = Duration::from_millis(500);
/// A read that can also claim is a script, not a plain `MGET`. After this many reads in a row have
/// found their key, a function reads without claiming, unless Redis is far away.
const MOSTLY_FOUND: u8 = 8;
const LARGE_VALUE: usize = 512 << 10;

/// One item for each key of a call.
pub(crate) type PerKey<T> = SmallVec<[T; 1]>;

/// What a call asks for, besides its keys.
pub(crate) struct Request {
    pub function: &'static Instantiation,
    pub options: Options,
    pub value_type: ValueType,
    /// Whether the function has a way to return "nothing".
    pub is_nullable: bool,
    pub purpose: Purpose,
    /// Whether its look into L1 has chosen it to be verified, if that has drawn.
    pub is_drawn: Option<bool>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Answer,
    /// A background reload: it waits for nobody, and nobody waits for it.
    Reload,
    /// The cache is not used, but the load limits still hold.
    LimitOnly,
    /// The same for a loader that may be inside a transaction.
    InTransaction,
    /// Straight to the loader. An enclosing load still comes to depend on the keys.
    Bypass,
    /// The same for a loader that asks for its own key, whose value may still be stored.
    Recursion,
}

#[derive(Clone, Copy, PartialEq)]
enum Read {
    /// The markers of the expected dependencies come in the same round trip.
    Plain,
    /// The same for a call of one key, which also claims it if it is absent.
    OrClaim,
    /// A waiter's poll, which brings an entry only once its header has changed.
    IfChanged,
}

/// The tokens that markers have had since a call's flights began.
type SeenTokens = BTreeSet<(Name, Token)>;

/// How far one key has got.
enum KeyState {
    /// It has no flight. `failures` counts the flights that have failed this call.
    Unanswered {
        failures: usize,
        retry_slot: usize,
    },
    Leading(Leading),
    /// It has a hit, which is to be compared with the loader's value.
    Verifying(Box<Answer>),
    Answered(Value),
}

/// The lease is dropped before the flight, so that a follower who takes over finds it released.
struct Leading {
    remote: Remote,
    leader: Leader,
    /// False after repeated failures, when the lease's holder is likely meant to run beside us.
    waits_for_lease: bool,
    /// The dependencies of an earlier entry, in either level. The next will likely have them too.
    likely: Vec<Name>,
}

impl KeyState {
    fn is_answered(&self) -> bool {
        matches!(self, Self::Answered(_))
    }

    fn holder(&self, now: u64) -> Option<u32> {
        let Self::Leading(key) = self else { return None };
        key.remote.holder(now)
    }

    fn leading(leader: Leader, waits_for_lease: bool, likely: Vec<Name>) -> Self {
        Self::Leading(Leading { remote: Remote::Absent, leader, waits_for_lease, likely })
    }
}

pub(crate) enum Acquired {
    /// A value for each key. If it was stale, the reload that should follow.
    Values(PerKey<Value>, Option<Box<Reload>>),
    Permit(Box<Permit>),
    /// The call has queued for `shed_after`.
    Refused,
}

/// One call that has missed L1. Dropping it gives up its flights and leases.
pub(crate) struct Miss {
    instance: Arc<Instance>,
    state: Arc<FunctionState>,
    request: Request,
    keys: PerKey<(Arc<MissedKey>, KeyState)>,
    /// The load whose loader made this call.
    outer: Option<Arc<LoadContext>>,
    l2: L2Access,
    /// The tokens of the markers that existed before the data behind them was read.
    markers: BTreeMap<Name, Token>,
    /// As they were when the call began.
    switches: Switches,
    /// If its hits are verified: how many invalidations this instance had seen before them.
    verifies: Option<u64>,
    /// False if it only gives a suspect its second load. Such a batch must not raise further ones.
    is_sample: bool,
    liveness: Arc<Liveness>,
    pub span: Span,
}

impl Miss {
    pub fn new(
        instance: Arc<Instance>,
        mut request: Request,
        keys: PerKey<Arc<MissedKey>>,
    ) -> Box<Self> {
        let state = instance.state_of(request.function.definition);
        if request.options.max_loads > 0 || !request.options.load_interval.is_zero() {
            state.limits.get_or_init(|| Limits::new().into());
        }
        let switches = state.switches();
        switches.apply(&mut request.options);
        let uses_l2 = instance.uses_l2.load(Relaxed)
            && !matches!(switches.mode, Some(Mode::L1Only | Mode::Off));
        let client = instance.l2.client().filter(|_| uses_l2);
        let unanswered = |key| (key, KeyState::Unanswered { failures: 0, retry_slot: 0 });
        Box::new(Self {
            instance,
            request,
            keys: keys.into_iter().map(unanswered).collect(),
            outer: LoadContext::current(),
            l2: L2Access { client, counters: state.counters.clone() },
            markers: BTreeMap::new(),
            switches,
            verifies: None,
            is_sample: false,
            liveness: Arc::default(),
            span: tracing::info_span!("cache_miss", template = state.template),
            state,
        })
    }

    pub fn ensure_table<V: Cacheable>(&self) {
        self.instance.l1.ensure_table::<V>(self.request.function, &self.state.counters);
    }

    /// Answers the keys that it can, and gets permission to load the rest.
    pub async fn acquire(self: Box<Self>) -> Acquired {
        self.liveness.clone().watch(self.answer_or_admit()).await
    }

    async fn answer_or_admit(mut self: Box<Self>) -> Acquired {
        self.choose_purpose();
        self.choose_whether_to_verify();
        if let Some(load) = self.enclosing().next() {
            load.note(self.keys.iter().flat_map(|(key, _)| key.names()), None);
        }
        self.enclosing().for_each(|load| self.state.note_caller(&load.function));
        let is_cached = self.request.purpose == Purpose::Answer;
        if !is_cached {
            self.limit_outer(Instant::now());
        } else if self.join_or_lead().await.is_err() {
            return self.refuse();
        }
        if self.outer_may_fill_l2() && !self.is_answered() {
            Box::pin(self.mark_for_outer()).await;
        }
        // Without L2, the load simply goes ahead.
        let wants_reload = is_cached && self.read_or_claim().await.unwrap_or(false);
        if !self.is_answered() {
            return self.admit().await;
        }
        let values = self.take_values();
        Acquired::Values(values, wants_reload.then(|| Reload::new(self)).flatten())
    }

    fn choose_purpose(&mut self) {
        if self.request.purpose == Purpose::InTransaction {
            self.state.note_call_in_transaction();
            // The transaction may be older than the enclosing load.
            if let Some(outer) = &self.outer {
                outer.make_private();
            }
            self.request.purpose = Purpose::LimitOnly;
        }
        if self.enclosing().any(|load| self.keys.iter().any(|(key, _)| load.is_loading(&key.name)))
        {
            // A loader that asks for its own key would wait for itself.
            self.request.purpose = Purpose::Recursion;
        } else if self.request.purpose == Purpose::Answer
            && (self.instance.mode() == Mode::Off || self.switches.mode == Some(Mode::Off))
        {
            self.request.purpose = Purpose::LimitOnly;
        }
    }

    /// Makes the markers of the unanswered keys before their data is read, so that an
    /// invalidation from now on outdates the enclosing loads' entries.
    async fn mark_for_outer(&mut self) {
        let open = self.keys.iter().filter(|(_, state)| !state.is_answered());
        let known = |name: &Name| self.enclosing().next()?.markers.get(name).copied();
        let mut names = Vec::from_iter(
            open.flat_map(|(key, _)| key.names()).map(|name| (name.clone(), known(name))),
        );
        let unknown =
            names.iter().filter(|(_, token)| token.is_none() && names.len() <= MAX_DEPENDENCIES);
        let markers =
            self.l2.mark(unknown.map(|(name, _)| name.clone()).collect(), self.marker_life()).await;
        for (name, token) in &mut names {
            *token = token.or(markers.get(name).map(|marker| marker.0));
        }
        self.enclosing().next().inspect(|load| load.depend_on(&names));
    }

    // Step 1: one load for each key on this instance.

    /// Leaves each key answered or led. A call leads nothing while it waits, so two batches
    /// cannot wait for each other.
    async fn join_or_lead(&mut self) -> Result<(), Overloaded> {
        let trusts_memory = self.trusts_memory();
        let (mut called, holds_a_slot) = (None, self.slot_holder().is_some());
        let give_up = Instant::now() + self.request.options.max_wait;
        loop {
            if trusts_memory {
                self.answer_from_memory();
            }
            let (now, mut followed) = (Instant::now(), PerKey::new());
            {
                let mut l1 = self.instance.l1.lock();
                called.get_or_insert(l1.invalidations());
                for (at, (key, state)) in self.keys.iter().enumerate().filter(|_| trusts_memory) {
                    if let KeyState::Unanswered { failures, retry_slot } = *state
                        && failures < WAVES.len()
                        && (self.keys.len() == 1 || now < give_up || failures > 0)
                    {
                        followed.extend(
                            l1.follow(key, retry_slot, now, holds_a_slot)
                                .map(|joined| (at, failures, joined)),
                        );
                    }
                }
                // The flight exists before L2 is read, so no invalidation can slip between the two.
                let deadline = self.deadline_to_start_loading(now);
                for (key, state) in self.keys.iter_mut().filter(|_| followed.is_empty()) {
                    if let KeyState::Unanswered { failures, retry_slot } = *state {
                        *state = KeyState::leading(
                            l1.lead(&self.instance.l1, key, retry_slot, deadline, &self.liveness),
                            failures < 2,
                            l1.former_dependencies(key.packed.id),
                        );
                    }
                }
            }
            if followed.is_empty() {
                break;
            }
            self.state.counters.waits.add(followed.len() as u64);
            for (at, failures, (flight, number)) in followed {
                let gives_up = || self.may_be_in_a_circle(now);
                match Box::pin(flight.wait(called.unwrap_or_default(), holds_a_slot, gives_up))
                    .await
                {
                    Outcome::Answered(answer, _) => {
                        self.take_answer(at, answer, None);
                    }
                    Outcome::Failed => {
                        // Out of a circle, it must meet neither that flight nor its lease again.
                        let failures = if gives_up() { WAVES.len() } else { failures + 1 };
                        let retry_slot = WAVES.get(failures).map_or(0, |width| number % width);
                        self.keys[at].1 = KeyState::Unanswered { failures, retry_slot };
                    }
                    Outcome::Shed => return Err(Overloaded),
                    Outcome::Retry => {}
                }
            }
        }
        // An earlier flight may have ended between the last look and the start of ours.
        if trusts_memory {
            self.answer_from_memory();
        }
        Ok(())
    }

    /// An enclosing batch holds unrelated keys, and a limited load a slot. If this function's loads
    /// call that one's, a load that this call has awaited `since` then may be waiting for those.
    fn may_be_in_a_circle(&self, since: Instant) -> bool {
        let holds_more = |load: &LoadContext| {
            load.keys.len() > 1
                || load.function.limits.get().is_some() && !Arc::ptr_eq(&load.function, &self.state)
        };
        self.enclosing().any(|load| holds_more(load) && load.function.is_called_by(&self.state))
            && since.elapsed() >= CIRCULAR_WAIT
    }

    /// An enclosing load that may fill L2 compares our answers from memory with L2. A function
    /// with no L2 has nothing to compare with, so it must load afresh.
    fn trusts_memory(&self) -> bool {
        !self.request.options.l2_ttl.is_zero() || !self.outer_may_fill_l2()
    }

    /// From L1, or from the filter of known keys.
    fn answer_from_memory(&mut self) {
        for at in 0..self.keys.len() {
            let (key, KeyState::Unanswered { .. } | KeyState::Leading(_)) = &self.keys[at] else {
                continue;
            };
            let found = self.instance.l1.get(&key.packed, &self.request.options);

            if let Some(answer) = found.or_else(|| self.known_to_be_missing(key)) {
                self.take_answer(at, answer, None);
            }
        }
    }

    fn known_to_be_missing(&self, key: &MissedKey) -> Option<Answer> {
        let Request { function, options, is_nullable, .. } = &self.request;
        // Without notices, a row that another instance inserts would stay unknown.
        let is_missing = *is_nullable
            && self.instance.invalidator.filters.rule_out(function.definition.pattern, &key.name)
            && self.instance.l2.is_subscribed()
            && !self.outer_may_fill_l2();
        is_missing.then(|| {
            self.state.counters.null_hits.add(1);
            let (value, fresh_until) =
                (Arc::new(Nothing::None), Instant::now() + options.max_age(true));
            Answer {
                value,
                is_null: true,
                dependencies: Vec::new(),
                stamp: Stamp::unproven(),
                fresh_until,
                fresh_in_l2_until: fresh_until,
                max_age: options.max_age(true),
                origin: Some((Level::L1, None)),
            }
        })
    }

    /// Leaves a leader the time to give up on another instance and start its own load.
    fn deadline_to_start_loading(&self, now: Instant) -> Instant {
        now + self.request.options.max_wait + 2 * self.instance.l2.timeout
    }

    // Steps 2 and 3: one load for each key across instances.

    /// Leaves each key answered or leased, as far as it can. True if an answer was stale, and
    /// nobody is reloading it.
    async fn read_or_claim(&mut self) -> Result<bool, Unavailable> {
        if self.request.options.l2_ttl.is_zero() || self.open_keys(|_| true).is_empty() {
            return Ok(false);
        }
        self.l2.now()?;
        self.wait_for_own_invalidations().await?;
        let is_reload = self.request.purpose == Purpose::Reload;
        let serves_stale = !is_reload && !self.state.reloads_in_caller.load(Relaxed);
        let grace =
            if serves_stale { self.request.options.stale_while_revalidate } else { Duration::ZERO };
        let since = Instant::now();
        let is_worth_claiming = self.state.found_in_a_row.load(Relaxed) < MOSTLY_FOUND
            || self.l2.client.as_ref().is_some_and(|client| client.is_distant_and_idle());
        let is_single = self.keys.len() == 1 && self.open_keys(|_| true).len() == 1;
        let mut next = Some(if !is_reload && is_single && is_worth_claiming {
            Read::OrClaim
        } else {
            Read::Plain
        });
        let (mut holders, mut lost_claims, mut wants_reload) = (0, 0, false);
        let mut seen = SeenTokens::new();
        loop {
            if let Some(read) = next.replace(Read::Plain) {
                wants_reload =
                    self.read_l2(self.open_keys(|_| true), read, grace, &mut seen).await?;
            }
            if self.open_keys(|key| !matches!(key.remote, Remote::Leased(_))).is_empty() {
                return Ok(wants_reload);
            }
            let now = self.l2.now()?;
            let held =
                self.open_keys(|key| key.waits_for_lease && key.remote.holder(now).is_some());
            let is_patient = !is_reload
                && holders < HOLDERS * self.keys.len()
                && lost_claims < LOST_CLAIMS * self.keys.len();
            if is_patient && !held.is_empty() && self.may_wait_for_leases(since) {
                self.state.counters.waits.add(held.len() as u64);
                wants_reload = Box::pin(self.poll_leases(held, since, grace, &mut seen)).await?;
                holders += 1;
                // The last poll was a read, but a batch's other keys may have been filled meanwhile.
                if is_single {
                    next = None;
                }
            } else if Box::pin(self.claim()).await? || !is_patient {
                return Ok(false);
            } else {
                // Waiting with some leases in hand could deadlock two batches.
                let leased =
                    leading(&mut self.keys).filter(|key| matches!(key.remote, Remote::Leased(_)));
                leased.for_each(|key| key.remote = Remote::Absent);
                lost_claims += 1;
                seen.extend(self.markers.clone());
                // If the refusal has shown the winner's lease, there is nothing to read yet.
                let now = self.l2.now()?;
                if is_single && !self.open_keys(|key| key.remote.holder(now).is_some()).is_empty() {
                    next = None;
                }
            }
        }
    }

    fn may_wait_for_leases(&self, since: Instant) -> bool {
        since.elapsed() < self.request.options.max_wait && !self.may_be_in_a_circle(since)
    }

    /// L2 may still hold what this instance has invalidated. A key is confirmed within a round
    /// trip, which is worth waiting for. Other keys, and those whose shard is away, are loaded
    /// without L2.
    async fn wait_for_own_invalidations(&mut self) -> Result<(), Unavailable> {
        let (invalidator, mut awaited) = (&self.instance.invalidator, Receipt::default());
        for (missed, state) in &mut self.keys {
            if let KeyState::Leading(key) = state
                && !(self.l2.serves(&missed.name)
                    && invalidator.is_readable_after(&missed.name, &mut awaited))
            {
                key.remote = Remote::Unusable;
            }
        }
        if !awaited.is_empty()
            && Box::pin(timeout(self.instance.l2.timeout, invalidator.confirmed(awaited))).await
                != Ok(true)
        {
            self.l2.client = None;
        }
        self.l2.now().map(drop)
    }

    /// Answers those of the keys at `open` whose entries are fresh, or stale for less than `grace`.
    /// True if one was stale, and nobody is reloading it.
    async fn read_l2(
        &mut self,
        open: PerKey<usize>,
        read: Read,
        grace: Duration,
        seen: &mut SeenTokens,
    ) -> Result<bool, Unavailable> {
        let (now, claims) = (self.l2.now()?, read == Read::OrClaim);
        let with_markers = if read == Read::IfChanged { &[] } else { &open[..] };
        let names = self.readable_markers(self.expected_dependencies(with_markers));
        let (mut lease, mut ops) = (None, Ops::new());
        for at in &open {
            let (missed, KeyState::Leading(key)) = &self.keys[*at] else { continue };
            ops.push(match (read, &key.remote) {
                (Read::OrClaim, _) => {
                    let (guard, op) = Remote::read_or_claim(
                        &missed.name,
                        now,
                        &self.instance.leases,
                        &self.liveness,
                    );
                    lease = Some(guard);
                    op
                }
                (Read::IfChanged, Remote::Present(head)) => {
                    Op::GetIfChanged { key: missed.name.clone(), expect: head.clone() }
                }
                _ => Op::Get(missed.name.clone()),
            });
        }
        let is_marked = |name: &Name| claims && self.keys[0].0.declared.contains(name);
        ops.extend(names.iter().map(|name| match is_marked(name) {
            true => Op::mark(marker_of(name), self.marker_life()),
            false => Op::Get(marker_of(name)),
        }));
        let mut replies = self.l2.run(ops).await?;
        let tokens = names.into_iter().zip(replies.drain(open.len()..).map(|reply| reply.token()));
        let tokens = BTreeMap::from_iter(tokens);
        let (now, read_at, mut entries) = (self.l2.now()?, Instant::now(), PerKey::new());
        for (at, reply) in open.into_iter().zip(replies) {
            if read == Read::IfChanged && reply == Reply::Done {
                continue;
            }
            let before = self.state.found_in_a_row.load(Relaxed);
            let found =
                if matches!(reply, Reply::Found(_)) { MOSTLY_FOUND.min(before + 1) } else { 0 };
            if found != before {
                self.state.found_in_a_row.store(found, Relaxed);
            }
            match (lease.take(), &mut self.keys[at].1) {
                (Some(lease), KeyState::Leading(key)) if reply == Reply::Done => {
                    key.remote = Remote::Leased(lease);
                    let marked = self.keys[0].0.declared.iter();
                    self.markers = marked
                        .filter_map(|name| Some((name.clone(), (*tokens.get(name)?)?)))
                        .collect();
                    return Ok(false);
                }
                (Some(mut lease), _) => lease.forget(),
                (None, _) => {}
            }
            let Some(body) = self.note_entry(at, &reply) else { continue };
            let fresh_for = body.time_left(now, self.request.options.max_age(body.is_null), grace);
            entries.extend(fresh_for.map(|fresh_for| (at, body, fresh_for)));
        }
        if !tokens.is_empty() || entries.iter().any(|(_, body, _)| !body.dependencies.is_empty()) {
            Box::pin(self.drop_outdated(&mut entries, tokens, seen)).await?;
        }
        let mut wants_reload = false;
        for (at, body, fresh_for) in entries {
            let origin = (!fresh_for.is_zero()).then(|| (Level::L2, body.age(now)));
            let Body { is_null, dependencies, payload, .. } = body;
            let (counters, decoded) =
                (&self.state.counters, self.request.value_type.decode(&payload));
            let is_returnable =
                |(value, _): &(Value, usize)| self.request.is_nullable || !value.is::<Nothing>();
            let Some((value, bytes)) = decoded.filter(is_returnable) else {
                counters.mismatches.add(1);
                continue;
            };
            if fresh_for.is_zero() {
                counters.stale_answers.add(1);
                wants_reload = self.open_keys(|key| key.remote.holder(now).is_none()).contains(&at);
            } else if self.request.purpose == Purpose::Answer {
                counters.l2_hits.add(1);
                counters.null_hits.add(is_null.into());
            }
            let KeyState::Leading(key) = &self.keys[at].1 else { continue };
            let Some(token) = key.remote.token() else { continue };
            let answer = Answer {
                value,
                is_null,
                stamp: Stamp::of(token, dependencies.iter().map(|(_, token)| *token)),
                dependencies: dependencies
                    .into_iter()
                    .map(|(name, token)| (name, Some(token)))
                    .collect(),
                fresh_until: read_at + fresh_for,
                fresh_in_l2_until: read_at + fresh_for,
                max_age: self.request.options.max_age(is_null),
                origin,
            };
            self.take_answer(at, answer, Some(bytes));
        }
        Ok(wants_reload)
    }

    /// Records what a read has shown under a key. Gives its entry, if this function wrote one.
    fn note_entry(&mut self, at: usize, reply: &Reply) -> Option<Body> {
        let (missed, KeyState::Leading(key)) = &mut self.keys[at] else { return None };
        key.remote = Remote::from_reply(reply);
        let (Remote::Present(_), Reply::Found(entry)) = (&key.remote, reply) else { return None };
        let body = Body::read(entry, Some(missed.seed));
        self.state.counters.mismatches.add((body.is_none() && Body::is_in(entry)).into());
        if let Some(body) = &body {
            key.likely = body.dependencies.iter().map(|(name, _)| name.clone()).collect();
        }
        body
    }

    /// An entry records the token of each dependency's marker, and invalidating a name deletes its
    /// marker. So an entry is outdated unless each of its tokens was still there at some time during
    /// this flight. `tokens` are the markers that were read along with the entries.
    async fn drop_outdated(
        &mut self,
        entries: &mut PerKey<(usize, Body, Duration)>,
        mut tokens: BTreeMap<Name, Option<Token>>,
        seen: &mut SeenTokens,
    ) -> Result<(), Unavailable> {
        let recorded = entries.iter().flat_map(|(_, body, _)| &body.dependencies);
        let unknown =
            recorded.filter(|pair| !tokens.contains_key(&pair.0) && !seen.contains(*pair));
        let names = self.readable_markers(unknown.map(|(name, _)| name));
        let markers =
            self.l2.run(names.iter().map(|name| Op::Get(marker_of(name))).collect()).await?;
        tokens.extend(names.into_iter().zip(markers.iter().map(Reply::token)));
        seen.extend(tokens.into_iter().filter_map(|(name, token)| Some((name, token?))));
        entries.retain(|(_, body, _)| body.dependencies.iter().all(|pair| seen.contains(pair)));
        Ok(())
    }

    fn expected_dependencies(&self, places: &[usize]) -> impl Iterator<Item = &Name> {
        places.iter().flat_map(|at| match &self.keys[*at] {
            (missed, KeyState::Leading(key)) => missed.declared.iter().chain(&key.likely),
            (missed, _) => missed.declared.iter().chain(&[]),
        })
    }

    /// Leaves out the names that this instance has invalidated, whose markers L2 may still have.
    fn readable_markers<'a>(&self, names: impl Iterator<Item = &'a Name>) -> BTreeSet<Name> {
        names
            .filter(|name| {
                !self.instance.invalidator.is_pending(name) && self.l2.serves_marker(name)
            })
            .cloned()
            .collect()
    }

    /// Reads `held` again and again, until each has lost the holder that it has now. It answers
    /// and returns as [`read_l2`](Self::read_l2) does.
    async fn poll_leases(
        &mut self,
        mut held: PerKey<usize>,
        since: Instant,
        grace: Duration,
        seen: &mut SeenTokens,
    ) -> Result<bool, Unavailable> {
        let (started, mut wants_reload) = (Instant::now(), false);
        while !held.is_empty() && self.may_wait_for_leases(since) {
            // A sixteenth of the time so far adds little to the wait, and little to Redis's work.
            let pause = (started.elapsed() / 16)
                .clamp(Duration::from_micros(500), Duration::from_millis(100));
            let before = self.l2.now()?;
            // A longer round trip is pause enough.
            if self.l2.client.as_ref().is_none_or(|client| client.clock.round_trip() < pause) {
                sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            }
            let holders = PerKey::from_iter(held.iter().map(|at| self.keys[*at].1.holder(before)));
            wants_reload = self.read_l2(held.clone(), Read::IfChanged, grace, seen).await?;
            let (mut holders, now) = (holders.into_iter(), self.l2.now()?);
            held.retain(|at| {
                holders
                    .next()
                    .flatten()
                    .is_some_and(|was| self.keys[*at].1.holder(now) == Some(was))
            });
        }
        Ok(wants_reload)
    }

    /// Claims the keys that nobody holds, and marks their expected dependencies. False if someone
    /// else was faster on any of them.
    async fn claim(&mut self) -> Result<bool, Unavailable> {
        let (now, mut claimed, mut ops) = (self.l2.now()?, PerKey::new(), Ops::new());
        for at in self.open_keys(|key| key.remote.holder(now).is_none()) {
            let (missed, KeyState::Leading(key)) = &self.keys[at] else { continue };
            let (lease, op) =
                key.remote.claim(&missed.name, now, &self.instance.leases, &self.liveness);
            claimed.push((at, lease));
            ops.push(op);
        }
        let places = PerKey::from_iter(claimed.iter().map(|(at, _)| *at));
        let names = self.readable_markers(self.expected_dependencies(&places));
        ops.extend(names.iter().map(|name| Op::mark(marker_of(name), self.marker_life())));
        let (mut replies, mut has_won_all) = (self.l2.run(ops).await?, true);
        let marked = names.into_iter().zip(replies.drain(claimed.len()..));
        self.markers = marked.filter_map(|(name, reply)| Some((name, reply.token()?))).collect();
        for (reply, (at, mut lease)) in replies.into_iter().zip(claimed) {
            let KeyState::Leading(key) = &mut self.keys[at].1 else { continue };
            if reply == Reply::Done {
                key.remote = Remote::Leased(lease);
            } else {
                lease.forget();
                key.remote = Remote::from_reply(&reply);
                has_won_all &= matches!(key.remote, Remote::Unusable);
            }
        }
        Ok(has_won_all)
    }

    // Step 4: permission to load.

    async fn admit(mut self: Box<Self>) -> Acquired {
        let purpose = self.request.purpose;
        let is_counted = !matches!(purpose, Purpose::Bypass | Purpose::Recursion);
        let slot = match self.state.limits.get().cloned().filter(|_| is_counted) {
            Some(limits) => Box::pin(self.wait_for_turn(&limits)).await,
            None => Ok(None),
        };
        let Ok(slot) = slot else { return self.refuse() };
        if self.is_answered() {
            return Acquired::Values(self.take_values(), None);
        }
        // Another instance has begun the reload while this one queued.
        if purpose == Purpose::Reload && !self.has_a_lease() {
            return Acquired::Refused;
        }
        // A marker that is made before the load needs no proof of its age afterwards.
        let fillable = self.open_keys(|key| key.remote.token().is_some());
        let unmarked =
            self.expected_dependencies(&fillable).filter(|name| !self.markers.contains_key(*name));
        let names = Vec::from_iter(unmarked.cloned());
        if !names.is_empty() {
            let markers = Box::pin(self.l2.mark(names, self.marker_life())).await;
            self.markers.extend(markers.into_iter().map(|(name, (token, _))| (name, token)));
        }
        let (started, max_wait) = (Instant::now(), self.request.options.max_wait);
        leading(&mut self.keys)
            .for_each(|key| *key.leader.flight.deadline.lock() = started + max_wait);
        self.state.counters.loads.add(is_counted.into());
        let context = (matches!(purpose, Purpose::Answer | Purpose::Reload) || slot.is_some())
            .then(|| self.load_context());
        Acquired::Permit(Box::new(Permit {
            miss: self,
            context,
            started: is_counted.then_some(started),
            slot,
        }))
    }

    /// A load that has a slot may need this call's keys, so this call keeps nobody with a slot
    /// waiting while it queues: it gives up its leases, and looks at L2 again afterwards.
    async fn wait_for_turn(
        &mut self,
        limits: &Arc<Limits>,
    ) -> Result<Option<HeldSlot>, Overloaded> {
        let (holder, since) = (self.slot_holder().cloned(), Instant::now());
        if holder.as_ref().is_some_and(|holder| Arc::ptr_eq(holder, limits)) {
            return Ok(None);
        }
        let is_single = self.keys.len() == 1 && self.request.purpose == Purpose::Answer;
        let mut slot = limits.slot_for(
            is_single.then(|| self.keys[0].0.name.clone()),
            self.request.options.max_loads,
        );
        if self.is_only_verifying() {
            let is_free = slot.try_take() && limits.try_pace(self.request.options.load_interval);
            if !is_free {
                self.keep_hits();
            }
            return Ok(is_free.then(|| slot.hold(false, self.liveness.clone())));
        }
        let must_queue =
            !holder.is_some_and(|holder| holder.must_not_wait_for(limits)) && !slot.try_take();
        let slot = slot.hold(must_queue, self.liveness.clone());
        // Followers who gave up on a queued leader would only join the same queue.
        leading(&mut self.keys)
            .for_each(|key| *key.leader.flight.deadline.lock() = since + FOREVER);
        if must_queue {
            for key in leading(&mut self.keys).filter(|key| key.remote.token().is_some()) {
                key.remote = Remote::Absent;
            }
            let set_queued = |miss: &mut Self, is_queued| {
                leading(&mut miss.keys)
                    .for_each(|key| key.leader.flight.is_queued.store(is_queued, Relaxed));
            };
            self.markers.clear();
            set_queued(self, true);
            unless_shed(&self.request.options, since, slot.taken()).await?;
            set_queued(self, false);
            if matches!(self.request.purpose, Purpose::Answer | Purpose::Reload) {
                if self.request.purpose == Purpose::Answer && self.trusts_memory() {
                    self.answer_from_memory();
                }
                let _ = self.read_or_claim().await;
                if self.is_only_verifying() {
                    self.keep_hits();
                }
            }
        }
        if !self.is_answered() {
            unless_shed(
                &self.request.options,
                since,
                limits.pace(self.request.options.load_interval),
            )
            .await?;
        }
        Ok(Some(slot))
    }

    fn refuse(mut self: Box<Self>) -> Acquired {
        self.state.counters.shed.add(1);
        self.abandon(&Outcome::Shed);
        Acquired::Refused
    }

    fn load_context(&self) -> Arc<LoadContext> {
        let loading = self.keys.iter().filter(|(_, state)| !state.is_answered());
        Arc::new(LoadContext {
            instance: self.instance.clone(),
            function: self.state.clone(),
            keys: loading.map(|(key, _)| key.clone()).collect(),
            key_names: Default::default(),
            outer: self.outer.clone(),
            is_reload: self.request.purpose == Purpose::Reload,
            verifies: self.verifies.is_some(),
            may_fill_l2: self.has_a_token() || self.outer_may_fill_l2(),
            marker_life: self.marker_life(),
            markers: self.markers.clone(),
            observed: Some(Observed::default()).into(),
        })
    }
}

/// Permission to run the loader. It ends with [`fill`](Self::fill) or [`fail`](Self::fail). If it
/// is dropped instead, another caller takes over.
pub(crate) struct Permit {
    miss: Box<Miss>,
    /// `None` if the value will not be cached, and the load has no limits.
    context: Option<Arc<LoadContext>>,
    /// `None` once the load has been counted in the figures, or if it is not to be.
    started: Option<Instant>,
    slot: Option<HeldSlot>,
}

/// What the loader returned for one key.
pub(crate) struct Loaded {
    pub value: Value,
    pub expiry: Expiry,
}

/// A loaded value on its way to L2.
struct Fill {
    key: Arc<MissedKey>,
    /// It holds the token, and the lease if this call has it.
    remote: Remote,
    /// `None` if it is not to be stored.
    payload: Option<Payload>,
    dependencies: Vec<Name>,
    is_null: bool,
    fresh_until: Instant,
    /// After this it may not even be served stale, whatever the reader's options.
    ends: Option<Instant>,
    /// The stamp of its copy in L1, if there is one.
    in_l1: Option<Stamp>,
}

impl Permit {
    /// Each key's name, and whether the loader must give its value.
    pub fn keys(&self) -> impl Iterator<Item = (&Name, bool)> + Clone {
        self.miss.keys.iter().map(|(key, state)| (&key.name, !state.is_answered()))
    }

    pub fn span(&self) -> Span {
        self.miss.span.clone()
    }

    /// Polls the loader inside its load's context and span.
    pub fn poll(&self, cx: &mut Context<'_>, poll: &mut dyn FnMut(&mut Context<'_>) -> Poll<()>) {
        let _ = self.miss.liveness.poll(cx, |cx| match &self.context {
            Some(context) => self.miss.span.in_scope(|| context.enter(|| poll(cx))),
            None => poll(cx),
        });
    }

    /// Takes a value for each key that has none yet, in order, and returns those of all keys.
    pub async fn fill(self: Box<Self>, loaded: PerKey<Loaded>) -> PerKey<Value> {
        self.miss.liveness.clone().watch(self.check_and_store(loaded)).await
    }

    async fn check_and_store(mut self: Box<Self>, loaded: PerKey<Loaded>) -> PerKey<Value> {
        let started = self.started;
        let missing =
            PerKey::from_iter(self.keys().enumerate().filter(|(_, key)| key.1).map(|(at, _)| at));
        let loaded = missing.into_iter().zip(loaded);
        let (Some(started), Some(observed)) = (started, self.end_load()) else {
            loaded.for_each(|(at, loaded)| self.miss.keys[at].1 = KeyState::Answered(loaded.value));
            return self.miss.take_values();
        };
        let loaded_at = Instant::now();
        let mut fills = PerKey::new();
        for (at, loaded) in loaded {
            let examined = self.examine(&loaded.value, &observed);
            if self.miss.verifies.is_some()
                && !matches!(examined, Err(true))
                && self.miss.verify(at, &loaded.value, examined.is_ok(), &observed)
            {
                continue;
            }
            match examined {
                Ok(summary) => fills.extend(self.keep(at, loaded, summary, &observed, loaded_at)),
                Err(is_error) => {
                    Box::pin(self.miss.keep_to_caller(at, loaded.value, is_error)).await
                }
            }
        }
        let values = self.miss.take_values();
        if let Some(client) = self.miss.l2.client.clone().filter(|_| !fills.is_empty()) {
            let bytes = fills
                .iter()
                .map(|fill| 256 + fill.payload.as_ref().map_or(0, |payload| payload.bytes.len()));
            let room = self.miss.instance.room_for_fill(bytes.sum());
            let storing =
                Box::pin(async move { self.miss.store(fills, observed, started, loaded_at).await });
            match room.filter(|_| !client.session.is_in_process()) {
                Some(room) => _ = client.runtime.spawn(storing.map(|()| drop(room))),
                None => storing.await,
            }
        }
        values
    }

    /// For a loader that has returned an error.
    pub fn fail(mut self: Box<Self>) -> Failure {
        self.miss.state.counters.load_errors.add(self.started.is_some().into());
        if let Some(observed) = self.end_load() {
            self.miss.verify_failure(&observed);
        }
        Failure(self)
    }

    fn end_load(&mut self) -> Option<Observed> {
        self.slot = None;
        self.started
            .take()
            .inspect(|at| self.miss.state.counters.load_latency.record(at.elapsed()));
        let observed = self.context.take()?.observed.lock().take();
        observed.filter(|_| self.miss.request.purpose != Purpose::LimitOnly)
    }

    // Step 5: the value goes to L1, and to those who wait.

    /// Fails for a value that only this call's own caller may get, saying whether it is an error.
    fn examine(&self, value: &Value, observed: &Observed) -> Result<Summary, bool> {
        let Miss { instance, state, request, outer, .. } = &*self.miss;
        if observed.is_private {
            outer.iter().for_each(|outer| outer.make_private());
            return Err(false);
        }
        request.value_type.examine(&**value, instance.l1.max_entry).or_else(|why| {
            if why == Uncacheable::HoldsError {
                state.counters.load_errors.add(1);
                return Err(true);
            }
            state.counters.unstorable.add(1);
            if state.size_warning.allows() {
                tracing::warn!(
                    template = state.template,
                    "a `{}` is not cached: {why}",
                    request.value_type.name
                );
            }
            why.is_safe_to_clone()
                .then_some(Summary { bytes: usize::MAX, ..Summary::default() })
                .ok_or(false)
        })
    }

    /// Answers a key with its loaded value, and gives what is left to do in L2.
    fn keep(
        &mut self,
        at: usize,
        loaded: Loaded,
        summary: Summary,
        observed: &Observed,
        now: Instant,
    ) -> Option<Fill> {
        let miss = &mut *self.miss;
        let (key, KeyState::Leading(leading)) = &mut miss.keys[at] else { return None };
        let (key, remote) = (key.clone(), std::mem::replace(&mut leading.remote, Remote::Absent));
        let declared =
            key.declared.iter().filter(|name| !observed.dependencies.contains_key(*name));
        let dependencies = Vec::from_iter(declared.chain(observed.dependencies.keys()).cloned());
        let has_too_many = observed.is_incomplete || dependencies.len() > MAX_DEPENDENCIES;
        miss.state.counters.unstorable.add(has_too_many.into());
        let ends = [
            if let Expiry::After(life) = loaded.expiry { now.checked_add(life) } else { None },
            observed.ends,
            observed.local_answers.values().map(|answer| answer.fresh_in_l2_until).min(),
            (has_too_many || summary.bytes == usize::MAX).then_some(now),
        ];
        let ends = ends.into_iter().flatten().min().map(|end| end.max(now));
        let fresh_until =
            now + miss.instance.jittered(miss.request.options.lifetime(loaded.expiry));
        let fresh_until = ends.map_or(fresh_until, |end| end.min(fresh_until));
        let has_token = remote.token().is_some();
        let payload =
            (has_token && fresh_until > now).then(|| miss.encode(&loaded.value, summary)).flatten();

        let is_checked = observed.local_answers.is_empty() && !has_too_many;
        let stamp = remote.token().and_then(|token| miss.stamp_of(token, &dependencies));
        let stamp = stamp.filter(|_| is_checked).unwrap_or_else(Stamp::unproven);
        // A nested answer's time in L1 limits only this value's time in L1. Enclosing loads on this
        // cache have recorded that answer too, so they need no such limit.
        let local_ends = observed.local_answers.values().map(|answer| answer.fresh_until);
        let (is_null, unproven) =
            (loaded.expiry == Expiry::Null, dependencies.iter().map(|name| (name.clone(), None)));
        let answer = Answer {
            value: loaded.value,
            is_null,
            dependencies: unproven.chain(has_too_many.then(|| (ANY_NAME.into(), None))).collect(),
            stamp,
            fresh_until: local_ends.fold(fresh_until, Instant::min),
            fresh_in_l2_until: fresh_until,
            max_age: miss.request.options.max_age(is_null),
            origin: None,
        };
        miss.limit_outer(if miss.is_outer_on_this_cache() {
            fresh_until
        } else {
            answer.fresh_until
        });
        let is_in_l1 = miss.complete(at, answer, Some(summary.bytes));
        has_token.then_some(Fill {
            key,
            remote,
            payload,
            dependencies,
            is_null,
            fresh_until,
            ends,
            in_l1: is_in_l1.then_some(stamp),
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.miss.state.counters.load_errors.add(self.started.is_some().into());
            self.miss.abandon(&Outcome::Failed);
        }
        self.started = None;
        self.end_load();
    }
}

/// A load that has failed. Dropping it lets the next wave of callers try.
pub(crate) struct Failure(Box<Permit>);

impl Failure {
    /// The value that `stale_if_error` allows, if there is one.
    pub async fn stale_value(mut self) -> Option<Value> {
        self.0.miss.read_stale(0).await.then(|| self.0.miss.take_values().pop())?
    }
}

impl Drop for Failure {
    fn drop(&mut self) {
        self.0.miss.abandon(&Outcome::Failed);
    }
}

// Steps 6 and 7: the value goes to L2, usually after its caller has returned.
impl Miss {
    async fn store(
        &mut self,
        mut fills: PerKey<Fill>,
        observed: Observed,
        started: Instant,
        loaded_at: Instant,
    ) {
        if !observed.dependencies.is_empty() && fills.iter().any(|fill| fill.payload.is_some()) {
            Box::pin(self.prove_markers(&observed, started)).await;
            if !Box::pin(self.are_current(&observed)).await {
                fills.iter_mut().for_each(|fill| fill.payload = None);
            }
        }
        let is_stored = PerKey::from_iter(fills.iter().map(|fill| fill.payload.is_some()));
        let ops: Option<Ops> =
            fills.iter_mut().map(|fill| self.compare_and_set(fill, loaded_at)).collect();
        let replies = self.l2.run(ops.unwrap_or_default()).await.unwrap_or_default();
        for ((mut fill, reply), is_stored) in fills.into_iter().zip(replies).zip(is_stored) {
            if let Remote::Leased(lease) = &mut fill.remote {
                lease.forget();
            }
            self.state.counters.refused_fills.add((reply != Reply::Done).into());
            let Some(old) = fill.in_l1 else { continue };
            let new =
                fill.remote.token().and_then(|token| self.stamp_of(token, &fill.dependencies));
            if reply != Reply::Done {
                // The token is gone, so the value may be older than some delete.
                self.instance.l1.lock().invalidate(&fill.key.name);
            } else if let Some(new) = new.filter(|new| is_stored && *new != old) {
                self.instance.l1.lock().restamp(fill.key.packed.id, old, new);
            }
        }
    }

    /// Adds to `markers` each one that is shown to be older than the data behind its name. A
    /// younger one may have been made after an invalidation that the data does not show.
    async fn prove_markers(&mut self, observed: &Observed, started: Instant) {
        let unproven =
            observed.dependencies.keys().filter(|name| !self.markers.contains_key(*name));
        let life = self.marker_life();
        let markers = self.l2.mark(unproven.cloned().collect(), life).await;
        // This compares an age on L2's clock with a duration on ours, so clock skew cannot matter.
        let load_took = started.elapsed();
        let proven = markers.into_iter().filter(|(name, (token, age))| {
            let read = &observed.dependencies[name];
            read.read_under.iter().all(|earlier| earlier == token)
                && (!read.read_unguarded || *age > load_took)
        });
        self.markers.extend(proven.map(|(name, (token, _))| (name, token)));
    }

    /// Whether each local answer's key and dependencies still have the tokens that it was loaded
    /// under. The markers exist by now, and an invalidation deletes an entry before its marker. So
    /// any later invalidation has yet to delete a marker, and will outdate our entry when it does.
    async fn are_current(&mut self, observed: &Observed) -> bool {
        let answers = observed.local_answers.values();
        let reads = answers.clone().map(|answer| Op::Get(answer.name.clone()));
        let Ok(replies) = self.l2.run(reads.collect()).await else { return false };
        answers.zip(replies).all(|(answer, reply)| {
            let stamp = reply.token().and_then(|token| self.stamp_of(token, &answer.dependencies));
            stamp == Some(answer.stamp)
        })
    }

    /// `None` if one of `dependencies` has no proven marker.
    fn stamp_of(&self, token: Token, dependencies: &[Name]) -> Option<Stamp> {
        let has_all = dependencies.iter().all(|name| self.markers.contains_key(name));
        has_all.then(|| Stamp::of(token, dependencies.iter().map(|name| self.markers[name])))
    }

    /// Writes the entry if the key still has the token from before the load. With nothing to
    /// store it writes a bare header, which ends the lease, drops a stale value, and still shows
    /// whether the load was overtaken.
    fn compare_and_set(&self, fill: &mut Fill, loaded_at: Instant) -> Option<Op> {
        let (token, now, ttl) =
            (fill.remote.token()?, self.l2.now().ok()?, fill.fresh_until - Instant::now());
        // One dependency with no proven marker keeps the value out of L2.
        let proven =
            fill.dependencies.iter().map(|name| Some((name.clone(), *self.markers.get(name)?)));
        let parts = proven.collect::<Option<Vec<_>>>().zip(fill.payload.take());
        let entry =
            parts.filter(|_| fill.fresh_until > loaded_at).map(|(dependencies, payload)| {
                let (is_null, stale_limit) =
                    (fill.is_null, fill.ends.map(|end| end - fill.fresh_until));
                let (fresh_until, lifetime) =
                    (now + millis(ttl), millis(fill.fresh_until - loaded_at).try_into().ok());
                let window =
                    if is_null { Duration::ZERO } else { self.request.options.stale_window() };
                let life = ttl + window.min(stale_limit.unwrap_or(window));
                let body = Body {
                    fresh_until,
                    lifetime,
                    stale_limit: stale_limit.map(millis),
                    is_null,
                    dependencies,
                    payload,
                };
                (body.write(token, fill.key.seed), life)
            });
        let bare = || (Bytes::copy_from_slice(&Header::released(token).to_bytes()), TOKEN_LIFE);
        let (value, ttl) = entry.unwrap_or_else(bare);
        Some(Op::Replace {
            key: fill.key.name.clone(),
            expect: value.slice(..token.prefix().len()),
            value,
            ttl,
        })
    }

    fn encode(&self, value: &Value, summary: Summary) -> Option<Payload> {
        let (state, value_type) = (&self.state, &self.request.value_type);
        let (template, name) = (state.template, value_type.name);
        let payload = value_type.encode(&**value, summary);
        state.counters.unstorable.add(payload.is_err().into());
        match &payload {
            Ok(Payload { bytes, .. })
                if bytes.len() > LARGE_VALUE && state.size_warning.allows() =>
            {
                tracing::warn!(template, bytes = bytes.len(), "a cached value is large");
            }
            Err(why @ Unstorable::Lossy) => {
                state.lossy_error.call_once(|| {
                    tracing::error!(template, "a `{name}` is kept out of Redis: {why}")
                });
            }
            Err(why) if state.size_warning.allows() => {
                tracing::warn!(template, "a `{name}` is kept out of Redis: {why}")
            }
            _ => {}
        }
        payload.ok()
    }

    /// Like [`complete`](Self::complete), for a value that this call did not load. One from L2
    /// comes with its size.
    fn take_answer(&mut self, at: usize, answer: Answer, bytes: Option<usize>) {
        let is_local = bytes.is_none() && self.outer_may_fill_l2();
        match self.enclosing().next() {
            Some(load) if is_local => {
                let local = LocalAnswer {
                    name: self.keys[at].0.name.clone(),
                    stamp: answer.stamp,
                    dependencies: answer.names().cloned().collect(),
                    fresh_until: answer.fresh_until,
                    fresh_in_l2_until: answer.fresh_in_l2_until,
                };
                load.note(answer.names(), Some(local));
            }
            Some(load) => load.depend_on(&answer.dependencies),
            None => {}
        }
        if !(is_local && self.is_outer_on_this_cache()) {
            self.limit_outer(answer.fresh_until);
        }
        self.complete(at, answer, bytes);
    }

    /// Gives a key its value, and ends its flight. With the value's size, L1 may keep it. Returns
    /// whether it did.
    fn complete(&mut self, at: usize, answer: Answer, bytes: Option<usize>) -> bool {
        let after = match self.verifies.and(answer.origin) {
            Some(_) => KeyState::Verifying(answer.clone().into()),
            None => KeyState::Answered(answer.value.clone()),
        };
        let before = std::mem::replace(&mut self.keys[at].1, after);
        let KeyState::Leading(Leading { remote, leader, .. }) = before else { return false };
        drop(remote);
        let Options { l1_ttl, hot_l1_ttl, .. } = self.request.options;
        let normal = self.instance.jittered(l1_ttl);
        let if_hot = if answer.is_null || hot_l1_ttl.is_zero() {
            normal
        } else {
            self.instance.jittered(hot_l1_ttl)
        };
        let is_kept = !normal.is_zero()
            && answer.fresh_until > Instant::now()
            && self.switches == self.state.switches();
        leader.complete(
            &answer,
            bytes.filter(|_| is_kept).map(|bytes| (bytes, Lifetime { normal, if_hot })),
        )
    }

    /// Answers a key with a value that is neither stored nor shared. Those who wait for it load
    /// for themselves, as after a failure.
    async fn keep_to_caller(&mut self, at: usize, value: Value, is_error: bool) {
        if !(is_error && self.read_stale(at).await) {
            self.limit_outer(Instant::now());
            if let KeyState::Leading(key) = &mut self.keys[at].1 {
                key.remote = Remote::Absent;
                key.leader.abandon(Outcome::Failed);
            }
            self.keys[at].1 = KeyState::Answered(value);
        }
    }

    /// After a failed load, answers with a stale value if it can. What an earlier read showed may
    /// have been invalidated since, so it reads again.
    async fn read_stale(&mut self, at: usize) -> bool {
        let grace = self.request.options.stale_if_error;
        let is_invalidated = self.instance.invalidator.is_pending(&self.keys[at].0.name);
        if !grace.is_zero() && self.has_a_token() && !is_invalidated {
            let open = self.open_keys(|_| true);
            let _ = self.read_l2(open, Read::Plain, grace, &mut SeenTokens::new()).await;
        }
        if !grace.is_zero() {
            self.keep_hits();
        }
        self.keys[at].1.is_answered()
    }

    /// Ends the flights with no value.
    fn abandon(&mut self, outcome: &Outcome) {
        let is_reload = self.request.purpose == Purpose::Reload;
        if !self.is_answered() {
            self.limit_outer(Instant::now());
        }
        for key in leading(&mut self.keys) {
            // A failed reload lets its lease run out, which makes every instance back off.
            if let Remote::Leased(mut lease) = std::mem::replace(&mut key.remote, Remote::Absent)
                && is_reload
            {
                lease.forget();
            }
            key.leader.abandon(outcome.clone());
        }
    }

    /// Moves the values out, so that the caller's copy needs no clone.
    fn take_values(&mut self) -> PerKey<Value> {
        let mut values = PerKey::new();
        for (_, state) in &mut self.keys {
            if let KeyState::Answered(value) = state {
                values.push(std::mem::replace(value, Nothing::None.into_value()));
            }
        }
        values
    }

    /// The places of the keys that this call leads, may take to L2, and that `matches`.
    fn open_keys(&self, matches: impl Fn(&Leading) -> bool) -> PerKey<usize> {
        let is_open = |at: &usize| match &self.keys[*at].1 {
            KeyState::Leading(key) => !matches!(key.remote, Remote::Unusable) && matches(key),
            _ => false,
        };
        (0..self.keys.len()).filter(is_open).collect()
    }

    fn is_answered(&self) -> bool {
        self.keys.iter().all(|(_, state)| state.is_answered())
    }

    /// The limits of the innermost enclosing load that has any.
    fn slot_holder(&self) -> Option<&Arc<Limits>> {
        self.enclosing().find_map(|load| load.function.limits.get())
    }

    fn has_a_lease(&self) -> bool {
        !self.open_keys(|key| matches!(key.remote, Remote::Leased(_))).is_empty()
    }

    fn has_a_token(&self) -> bool {
        !self.open_keys(|key| key.remote.token().is_some()).is_empty()
    }

    /// The running loads on this cache that this call is inside, innermost first.
    fn enclosing(&self) -> impl Iterator<Item = &LoadContext> {
        self.outer.iter().flat_map(|outer| outer.on(&self.instance))
    }

    fn is_outer_on_this_cache(&self) -> bool {
        self.outer.as_ref().is_some_and(|outer| Arc::ptr_eq(&outer.instance, &self.instance))
    }

    fn outer_may_fill_l2(&self) -> bool {
        self.enclosing().next().is_some_and(|load| load.may_fill_l2)
    }

    /// What is built on this call's answer may be kept only until `end`.
    fn limit_outer(&self, end: Instant) {
        self.outer
            .iter()
            .filter(|_| self.request.purpose != Purpose::Recursion)
            .for_each(|outer| outer.end_by(end));
    }

    fn marker_life(&self) -> Duration {
        let own = self.request.options.l2_ttl + self.request.options.stale_window() + TOKEN_LIFE;
        self.enclosing().next().map_or(own, |load| own.max(load.marker_life))
    }
}

fn leading(keys: &mut [(Arc<MissedKey>, KeyState)]) -> impl Iterator<Item = &mut Leading> {
    keys.iter_mut()
        .filter_map(|(_, state)| if let KeyState::Leading(key) = state { Some(key) } else { None })
}

/// After a stale answer: the same miss, to be run again in the background.
pub(crate) struct Reload {
    miss: Box<Miss>,
    turn: OwnedSemaphorePermit,
}

impl Reload {
    /// `None` if too many reloads are running, or one of this key is.
    fn new(mut miss: Box<Miss>) -> Option<Box<Self>> {
        let (turn, now) = (miss.instance.reloads.clone().try_acquire_owned().ok()?, Instant::now());
        let (l1, key) = (&miss.instance.l1, &miss.keys[0].0);
        let leader = {
            let mut locked = l1.lock();
            locked.follow(key, RELOAD_SLOT, now, false).is_none().then(|| {
                locked.lead(
                    l1,
                    key,
                    RELOAD_SLOT,
                    miss.deadline_to_start_loading(now),
                    &miss.liveness,
                )
            })?
        };
        (miss.keys[0].1, miss.request.purpose, miss.outer) =
            (KeyState::leading(leader, true, Vec::new()), Purpose::Reload, None);
        miss.verifies = None;
        Some(Box::new(Self { miss, turn }))
    }

    /// Has `load` run the loader, unless someone else holds the lease.
    pub async fn run<F: Future>(mut self, load: impl FnOnce(Box<Permit>) -> F) {
        // No caller can cancel a reload, so one that hangs has to end by itself.
        let patience = self
            .miss
            .request
            .options
            .max_wait
            .max(self.miss.request.options.stale_while_revalidate);
        let _ = self.miss.read_or_claim().await;
        if self.miss.has_a_lease()
            && let Acquired::Permit(permit) = self.miss.admit().await
        {
            let _ = timeout(patience, load(permit)).await;
        }
        drop(self.turn);
    }
}
