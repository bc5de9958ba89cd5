//! The miss path: all that happens to a call that did not find its value in L1.
//!
//! ```text
//! acquire  1. follow_or_lead  follow a flight, or lead one ─────── another caller's value
//!          2. read            read L2, and claim what is absent ── a stored value
//!          3. read_or_claim   wait for a lease, or claim it
//!          4. admit           wait for the load limits ─────────── `Overloaded`
//!          The caller gets a `Permit`, runs its loader, and hands the value back.
//!          5. keep            keep it in L1, answer the followers, and return
//! store    6. prove           check the dependencies that the loader has revealed
//!          7. Fill            write it to L2, if the key still has its token
//! ```
//!
//! An invalidation of the key can overtake the load. It deletes the key in L2, and the token with
//! it, so step 7 is refused. On each instance that hears of it, it also detaches the flight: later
//! callers do not follow that flight in step 1, and step 5 keeps nothing. If the notice is late, the
//! refusal in step 7 drops what step 5 kept. The loader's own caller, and those who already follow
//! it, still get the value: their calls began before the instance knew of the invalidation.
//!
//! An invalidation of a dependency deletes that name's marker, and leaves the key's token. Step 5
//! keeps nothing once the notice has come. Step 7 writes either no value, or the old marker's token
//! with it, and every reader then rejects the entry in step 2.
//!
//! A single call is a batch of one key. Nothing here is generic, or sees the loader. Each feature
//! is one call into a file of its own. `docs/internals.md` defines the words.

mod context;
mod dependencies;
mod entries;
mod fill;
mod loaded;
mod loader;
mod nesting;
mod queueing;
mod remote;
mod stale;
mod waits;

use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use tokio::time::{Instant, timeout};
use tracing::Span;

pub(crate) use context::LoadContext;
pub use context::depends_on;
pub(crate) use loaded::Loaded;
pub(crate) use loader::{Acquired, Permit, Step};
pub(crate) use stale::Reload;

use crate::codec::ValueType;
use crate::function::{Instantiation, Options};
use crate::instance::{FunctionState, Instance, Mode};
use crate::invalidation::Receipt;
use crate::key::{MissedKey, PerKey};
use crate::l1::{Answer, Flights, Follower, Keep, Outcome};
use crate::l2::{L2Client, Ops, Replies, Reply, Unavailable};
use crate::limits::Overloaded;
use context::Observed;
use dependencies::Markers;
use fill::Fill;
use loader::Run;
use nesting::Nesting;
use remote::{Led, Read, Remote};
use waits::{FlightWaits, LeaseWaits};

/// What a call asks for, besides its keys.
#[derive(Clone)]
pub(crate) struct Request {
    pub function: &'static Instantiation,
    pub options: Options,
    pub options_version: u64,
    pub mode: Mode,
    pub value_type: ValueType,
    /// Whether the function has a way to return "nothing".
    pub is_nullable: bool,
}

/// One call that has missed L1. Dropping it gives up its flights and leases.
pub(crate) struct Miss {
    pub function: Arc<FunctionState>,
    pub request: Request,
    pub flights: Arc<Flights>,
    /// One for each key, until they are handed to the caller.
    pub answers: PerKey<Option<Answer>>,
    /// The unanswered keys whose flights this call leads, in order.
    led: PerKey<Led>,
    /// Gone after the first failure, so that L2 costs a call one timeout at most.
    l2: Option<Arc<L2Client>>,
    /// The time when this call last stopped waiting.
    now: Instant,
    /// What the followers are told if this call ends with no value.
    outcome: Outcome,
    markers: Markers,
    nesting: Nesting,
    /// `Some` while the loader runs.
    run: Option<Run>,
    /// Whether this is a background reload, which waits for nobody.
    is_reload: bool,
    /// The reload that a stale answer calls for.
    reload: Option<Box<Reload>>,
    span: Span,
}

impl Miss {
    pub fn new(
        function: Arc<FunctionState>,
        request: Request,
        keys: PerKey<MissedKey>,
        outer: Option<Arc<LoadContext>>,
    ) -> Box<Self> {
        let now = Instant::now();

        Box::new(Self {
            answers: keys.iter().map(|_| None).collect(),
            led: PerKey::new(),
            l2: if request.mode == Mode::L1Only { None } else { function.instance.l2.client() },
            now,
            outcome: Outcome::Retry,
            markers: Markers::default(),
            nesting: Nesting::new(outer, &function, &keys),
            flights: Flights::new(keys, now),
            run: None,
            is_reload: false,
            reload: None,
            span: tracing::info_span!("cache_miss", template = function.template()),
            function,
            request,
        })
    }

    /// Answers the keys that it can, and gets permission to load the rest.
    pub fn acquire(self: Box<Self>) -> Step {
        Step::new(self, async |mut miss| {
            if miss.find().await.is_err() || miss.admit().await.is_err() {
                return Acquired::Refused;
            }
            miss.into_acquired()
        })
    }

    /// Steps 1 to 3. Leaves each key answered, or led by this call.
    pub async fn find(&mut self) -> Result<(), Overloaded> {
        let mut waits = FlightWaits::new(self);
        while let Some(followed) = self.follow_or_lead(&mut waits) {
            Box::pin(self.wait_for_flights(followed, &mut waits)).await?;
        }
        if self.nesting.may_fill_l2() && !self.led.is_empty() {
            Box::pin(self.mark_for_outer()).await;
        }
        self.use_l2().await;
        Ok(())
    }

    // Step 1: one load for each key on this instance.

    /// Gives the flights to follow, or else leads one for each unanswered key. A call leads nothing
    /// while it follows, so two batches cannot wait for each other.
    fn follow_or_lead(&mut self, waits: &mut FlightWaits) -> Option<Vec<(usize, Follower)>> {
        for at in 0..self.answers.len() {
            if self.answers[at].is_none() {
                self.answers[at] = self.in_memory(at);
            }
        }
        if self.is_answered() {
            return None;
        }
        let mut l1 = self.function.instance.l1.lock();
        let followed = waits.follow(self, &l1);
        if !followed.is_empty() {
            return Some(followed);
        }
        // The flight exists before L2 is read, so no invalidation can slip between the two.
        *self.flights.deadline.lock() = self.deadline_to_start_loading();
        let mut has_entries = false;
        for at in (0..self.answers.len()).filter(|at| self.answers[*at].is_none()) {
            let former_dependencies = l1.lead(&self.flights, at, waits.retry_slot(at));
            has_entries |= former_dependencies.is_some();
            self.led.push(Led::new(at, waits.failures(at), former_dependencies));
        }
        drop(l1);
        // An earlier flight may have ended between the look into L1 and the start of ours.
        if has_entries {
            self.look_in_memory_again();
        }
        None
    }

    fn in_memory(&self, at: usize) -> Option<Answer> {
        if !self.trusts_memory() {
            return None;
        }
        let key = self.flights.key(at);
        let found = self.instance().l1.get(&key.packed, &self.request.options);
        let answer = found.or_else(|| self.known_to_be_missing(key))?;
        self.nesting.note_local_answer(key, &answer);
        Some(answer)
    }

    fn look_in_memory_again(&mut self) {
        for led in take(&mut self.led) {
            match self.in_memory(led.at) {
                Some(answer) => self.complete(led, answer, None),
                None => self.led.push(led),
            }
        }
    }

    // Steps 2 and 3: one load for each key across instances.

    /// Leaves each led key answered or leased, as far as it can. Without L2, the load goes ahead.
    async fn use_l2(&mut self) {
        let has_work = !self.led.is_empty() && !self.request.options.l2_ttl.is_zero();
        if has_work && self.read_or_claim().await.is_err() {
            self.l2 = None;
            self.give_up_leases();
        }
    }

    async fn read_or_claim(&mut self) -> Result<(), Unavailable> {
        self.wait_for_own_invalidations().await?;
        let mut waits = LeaseWaits::new(self);
        self.read(self.first_read(), self.grace()).await?;
        while self.led.iter().any(Led::needs_a_lease) {
            if self.is_leased_elsewhere() && waits.allows_another(self) {
                Box::pin(self.poll_leases(&mut waits)).await?;
            } else if Box::pin(self.claim()).await? || !waits.allows_another_claim() {
                break;
            } else {
                // Waiting with some leases in hand could deadlock two batches.
                self.give_up_leases();
                if self.led.len() > 1 || !self.is_leased_elsewhere() {
                    Box::pin(self.read(Read::Plain, self.grace())).await?;
                }
            }
        }
        Ok(())
    }

    /// L2 may still hold what this instance has invalidated. If the delete is under way, this waits
    /// for it. A key under an unconfirmed prefix, or on a shard that is down, is loaded without L2.
    async fn wait_for_own_invalidations(&mut self) -> Result<(), Unavailable> {
        let Instance { invalidator, l2, .. } = &*self.function.instance;
        let client = self.l2.as_ref().ok_or(Unavailable)?;
        let mut awaited = Receipt::default();
        for led in &mut self.led {
            let name = &self.flights.key(led.at).name;
            if !client.serves(name) || !invalidator.is_readable_after(name, &mut awaited) {
                led.remote = Remote::Unusable;
            }
        }
        if awaited.is_empty() {
            return Ok(());
        }
        let is_confirmed = Box::pin(timeout(l2.timeout, invalidator.confirmed(awaited))).await;
        self.now = Instant::now();
        if is_confirmed == Ok(true) { Ok(()) } else { Err(Unavailable) }
    }

    /// Answers the keys whose entries are fresh, or stale for less than `grace`.
    async fn read(&mut self, read: Read, grace: Duration) -> Result<(), Unavailable> {
        let (asked, mut ops) = self.requests_for(read)?;
        let markers = self.add_markers(read, &asked, &mut ops);
        let mut replies = self.send(ops).await?;
        self.markers.note(&markers, &replies[asked.len()..]);
        replies.truncate(asked.len());
        let mut entries = self.entries_in(&asked, replies, grace)?;
        if entries.iter().flatten().any(|entry| !entry.body.dependencies.is_empty()) {
            Box::pin(self.drop_outdated(&mut entries, &markers)).await?;
        }
        for (led, entry) in take(&mut self.led).into_iter().zip(entries) {
            match entry.and_then(|entry| self.decode(&led, entry)) {
                Some((answer, bytes)) => self.complete(led, answer, Some(bytes)),
                None => self.led.push(led),
            }
        }
        Ok(())
    }

    /// Claims the keys that nobody holds. False if someone else was faster on any of them.
    async fn claim(&mut self) -> Result<bool, Unavailable> {
        let (asked, mut ops) = self.requests_for(Read::Claim)?;
        let markers = self.add_markers(Read::Claim, &asked, &mut ops);
        let replies = self.send(ops).await?;
        self.markers.note(&markers, &replies[asked.len()..]);
        for (place, reply) in asked.iter().zip(&replies) {
            self.led[*place].remote.update(reply);
        }
        Ok(!asked.iter().any(|place| self.led[*place].needs_a_lease()))
    }

    /// One round trip.
    async fn send(&mut self, ops: Ops) -> Result<Replies, Unavailable> {
        if ops.is_empty() {
            return Ok(Replies::new());
        }
        let client = self.l2.as_ref().ok_or(Unavailable)?;
        let replies = client.run(ops).await;
        let sent = std::mem::replace(&mut self.now, Instant::now());
        client.warn_if_slow(self.now - sent);
        self.function.counters.l2_latency.record(self.now - sent);
        if replies.iter().any(Reply::is_failure) {
            self.function.counters.l2_errors.add(1);
            self.l2 = None;
            return Err(Unavailable);
        }
        Ok(replies)
    }

    // Step 4: permission to load.

    /// Afterwards the loader may run, unless every key has been answered. A call that has to queue
    /// releases its leases meanwhile, and then reads L2 again.
    pub async fn admit(&mut self) -> Result<(), Overloaded> {
        let mut slot = None;
        if !self.is_answered() && self.has_limits() {
            slot = Box::pin(self.wait_for_turn()).await?;
        }
        if self.is_answered() {
            return Ok(());
        }
        if let Some(names) = self.unmarked_dependencies() {
            Box::pin(self.mark_before_load(names)).await;
        }
        self.start_loader(slot);
        Ok(())
    }

    // Step 5: the value goes to L1, and to the followers.

    /// Takes a value for each unanswered key, in order.
    async fn keep_and_store(mut self: Box<Self>, loaded: PerKey<Loaded>) -> Acquired {
        let observed = self.end_loader();
        if self.may_replace_error(&loaded) && Box::pin(self.read_stale()).await {
            return self.into_acquired();
        }
        let mut led = take(&mut self.led).into_iter().peekable();
        let mut fills = PerKey::new();
        for (at, loaded) in self.unanswered().into_iter().zip(loaded) {
            match led.next_if(|led| led.at == at) {
                Some(led) => fills.extend(self.keep(led, loaded, &observed)),
                None => self.answers[at] = Some(Answer::bare(loaded.value, self.now)),
            }
        }
        let values = self.take_values();
        if let Some(storing) = self.store(fills, observed) {
            storing.await;
        }
        Acquired::Values(values, None)
    }

    /// Answers one key with its loaded value. Gives its write to L2, if the key has a token.
    fn keep(&mut self, mut led: Led, loaded: Loaded, observed: &Observed) -> Option<Fill> {
        let at = led.at;
        let Some(summary) = self.examine(&loaded.value, observed) else {
            // An error, or a value that is not safe to share. The followers load for themselves.
            drop(led);
            self.nesting.limit(self.now);
            self.instance().l1.abandon(&self.flights, at, &Outcome::Failed);
            self.answers[at] = Some(Answer::bare(loaded.value, self.now));
            return None;
        };
        let remote = take(&mut led.remote);
        let (answer, ends) = self.describe(at, loaded, summary, observed, remote.token());
        self.complete(led, answer, Some(summary.bytes));
        Fill::new(self, at, remote, summary, ends)
    }

    /// Answers a led key, and ends its flight. `bytes` is `None` for a value that is in L1 already.
    /// L1 keeps nothing if the key or a dependency has been invalidated since the flight began.
    fn complete(&mut self, led: Led, answer: Answer, bytes: Option<usize>) {
        let at = led.at;
        // First, so that a follower who has to try again finds the lease released.
        drop(led);
        let keep = bytes.and_then(|bytes| self.terms_in_l1(at, &answer, bytes));
        self.instance().l1.complete(&self.flights, at, &answer, keep);
        self.answers[at] = Some(answer);
    }

    fn terms_in_l1(&self, at: usize, answer: &Answer, bytes: usize) -> Option<Keep> {
        let Request { options, options_version, .. } = &self.request;
        let is_current = *options_version == self.function.options_version.load(SeqCst);
        if options.l1_ttl.is_zero() || answer.fresh_until <= self.now || !is_current {
            return None;
        }
        let mut names = answer.names().chain([&self.flights.key(at).name]);
        if names.any(|name| self.instance().invalidator.feeds.is_suspended(name)) {
            return None;
        }
        let ttl = self.instance().jittered(options.l1_ttl);
        let may_be_hot = !answer.is_null && !options.hot_l1_ttl.is_zero();
        let ttl_if_hot =
            if may_be_hot { self.instance().jittered(options.hot_l1_ttl) } else { ttl };
        Some(Keep { bytes, ttl, ttl_if_hot })
    }

    // Steps 6 and 7: the value goes to L2, usually after its caller has returned.

    /// Gives a future only if the caller has to wait: when too many fills are on their way, or the
    /// store is in this process. [`Fill::finish`] acts on a refusal.
    fn store(
        mut self: Box<Self>,
        fills: PerKey<Fill>,
        observed: Observed,
    ) -> Option<impl Future<Output = ()>> {
        if fills.is_empty() {
            return None;
        }
        let client = self.l2.as_ref()?;
        let is_background = !client.session.is_in_process() && fills.iter().all(Fill::has_room);
        if is_background && self.is_proven(&observed) {
            for mut fill in fills {
                let op = fill.compare_and_set(&self, client);
                client.send_then(op, |reply| fill.finish(&reply));
            }
            return None;
        }
        let client = client.clone();
        let runtime = client.runtime.clone();
        let storing = Box::pin(async move {
            let mut fills = fills;
            if fills.iter().any(Fill::has_value) && !self.prove(&observed).await {
                // The fills then only end their leases.
                fills.iter_mut().for_each(Fill::discard_value);
            }
            let ops = fills.iter_mut().map(|fill| fill.compare_and_set(&self, &client)).collect();
            // After a failure of L2, dropping the fills releases their leases.
            if self.l2.is_some() {
                for (fill, reply) in fills.into_iter().zip(client.run(ops).await) {
                    fill.finish(&reply);
                }
            }
        });
        if is_background {
            runtime.spawn(storing);
            return None;
        }
        Some(storing)
    }

    pub fn instance(&self) -> &Arc<Instance> {
        &self.function.instance
    }

    pub fn is_answered(&self) -> bool {
        self.answers.iter().all(Option::is_some)
    }

    /// The places of the keys whose values the loader must give.
    pub fn unanswered(&self) -> PerKey<usize> {
        (0..self.answers.len()).filter(|at| self.answers[*at].is_none()).collect()
    }

    /// Moves the values out, so that the caller's copy needs no clone.
    fn take_values(&mut self) -> PerKey<crate::codec::Value> {
        self.answers.drain(..).flatten().map(|answer| answer.value).collect()
    }

    /// A read that can also claim is a script, which costs Redis more than a plain `MGET`. So a
    /// function whose keys are mostly found reads without claiming, unless Redis is far away.
    fn first_read(&self) -> Read {
        let is_mostly_found = self.function.found_in_a_row.load(Relaxed) >= entries::MOSTLY_FOUND;
        let is_worth_it =
            !is_mostly_found || self.l2.as_ref().is_some_and(|client| client.is_distant_and_idle());
        if is_worth_it && self.answers.len() == 1 && !self.is_reload {
            Read::OrClaim
        } else {
            Read::Plain
        }
    }
}

impl Drop for Miss {
    fn drop(&mut self) {
        if self.run.is_some() {
            self.drop_loader();
        }
        self.led.clear();
        for at in 0..self.answers.len() {
            self.instance().l1.abandon(&self.flights, at, &self.outcome);
        }
    }
}
