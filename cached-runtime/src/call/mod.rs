//! The typed front of a call: the L1 hit, and on a miss the future that runs the loader.

mod batch;
mod load;
mod shape;
#[cfg(feature = "verify")]
mod verified;

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Once};

use tokio::time::Instant;

pub use batch::Batch;
pub use load::{Load, Missing};
pub use shape::{Fallible, Outcome, Shape, Sheddable};

use crate::cache::{Cache, Deferred, with_ambient};
use crate::codec::{Cacheable, Nothing, ValueType, checksum_seed};
use crate::function::{Instantiation, Options, other_spellings};
use crate::instance::{FunctionState, Mode};
use crate::key::{BySerde, Key, KeyBuilder, MissedKey, Name, Packed, Parts, PerKey};
use crate::l1::SlowPathGuard;
use crate::miss::{LoadContext, Miss, Request, Step};

/// The whole path of an L1 hit. `options` is `Some` if a time or a limit is an expression.
/// A debug build does not inline it, to compile faster.
#[cfg_attr(not(debug_assertions), inline(always))]
pub fn hit<R, V: Cacheable>(
    cache: Option<&Cache>,
    function: &Instantiation,
    options: Option<&Options>,
    parts: &impl Parts,
    shape: Shape<R, V>,
) -> Option<R> {
    hit_or(cache, function, options, parts, shape, || None)
}

/// `missing` makes the `not_found` error.
#[cfg_attr(not(debug_assertions), inline(always))]
pub fn hit_or<R, V: Cacheable>(
    cache: Option<&Cache>,
    function: &Instantiation,
    options: Option<&Options>,
    parts: &impl Parts,
    shape: Shape<R, V>,
    missing: impl FnOnce() -> Option<R>,
) -> Option<R> {
    let nothing = Cell::new(None);
    match look_up(cache, function, options, parts, &nothing) {
        Some(value) => Some((shape.wrap)(value)),
        None => shape.answer(Err(nothing.get()?), missing),
    }
}

/// Generic over types alone, so that functions with the same types share one copy.
#[inline]
fn look_up<V: Cacheable>(
    cache: Option<&Cache>,
    function: &Instantiation,
    options: Option<&Options>,
    parts: &impl Parts,
    nothing: &Cell<Option<Nothing>>,
) -> Option<V> {
    if SlowPathGuard::is_held() {
        return None;
    }
    with_ambient(
        cache,
        #[inline(always)]
        |cache| {
            #[cfg(feature = "verify")]
            if cache.instance().verifier.is_sampling() && verified::draws(cache, function) {
                return None;
            }
            cache.l1().hit(function, options, parts, nothing)
        },
    )
}

/// Whether a call may use the cache.
#[derive(Clone, Copy, PartialEq)]
pub enum Caching {
    On,
    /// Its `when` option is false.
    Off,
    /// It may see rows that are uncommitted, or those of an old snapshot.
    InTransaction,
    /// One of its keys cannot be made, or would never be invalidated.
    NoKey,
}

impl Caching {
    #[inline(always)]
    pub fn new(when: bool, is_in_transaction: bool) -> Self {
        match (when, is_in_transaction) {
            (false, _) => Self::Off,
            (true, true) => Self::InTransaction,
            (true, false) => Self::On,
        }
    }

    #[inline(always)]
    pub fn is_on(self) -> bool {
        self == Self::On
    }
}

/// A call that has missed L1. It borrows nothing, and looks at no context until it begins.
pub struct Call {
    /// Its state in the cache that the `cache` option names.
    named: Option<Arc<FunctionState>>,
    request: Request,
    caching: Caching,
    function_hash: u64,
    keys: PerKey<MissedKey>,
    #[cfg(feature = "verify")]
    draw: verified::Draw,
}

impl Call {
    /// `generic_parts` names the types of the generic arguments that go into the key.
    pub fn new(
        cache: Option<&Cache>,
        function: &'static Instantiation,
        options: Option<&Options>,
        value_type: ValueType,
        caching: Caching,
        generic_parts: &str,
    ) -> Self {
        let options = options.map_or(function.definition.options, |computed| computed.bounded());
        Self {
            named: cache.map(|cache| cache.state_of(function).clone()),
            request: Request {
                function,
                options,
                options_version: 0,
                mode: Mode::Both,
                value_type,
                is_nullable: false,
            },
            caching,
            function_hash: function.hash_with(generic_parts),
            keys: PerKey::new(),
            #[cfg(feature = "verify")]
            draw: verified::Draw::NotMade,
        }
    }

    pub fn with_key(mut self, parts: &impl Parts, depends_on: &[Key]) -> Self {
        self.add_key(parts, depends_on);
        self
    }

    pub fn add_key<P: Parts>(&mut self, parts: &P, depends_on: &[Key]) {
        let function = self.request.function;
        let key = function.pack(parts).zip(KeyBuilder::fill(&function.texts, parts));
        let Some((packed, (key, kinds))) = key else { return self.add_unusable_key() };
        let fingerprint = if P::ARE_TRANSPARENT { 0 } else { packed.fingerprint() };
        self.push(
            key,
            packed,
            kinds ^ fingerprint,
            depends_on.iter().map(|key| key.0.clone()).collect(),
        );
    }

    #[cold]
    fn add_unusable_key(&mut self) {
        static WARNING: Once = Once::new();
        let template = self.request.function.definition.template;
        WARNING.call_once(|| {
            tracing::warn!(
                template,
                "a key part failed to serialize, or has a masked `Debug` and no `Hash`, so the call is not cached"
            )
        });
        if self.caching.is_on() {
            self.caching = Caching::NoKey;
        }
        self.push(template.into(), Packed::default(), 0, Vec::new());
    }

    /// A writer may render the same key from a template, and so spell it otherwise.
    pub(crate) fn add_rendered(&mut self, key: Key) {
        let Some(packed) = self.request.function.pack(&(BySerde(key.as_str()), ())) else { return };
        let spellings =
            if key.0.contains('%') { Vec::new() } else { other_spellings(&key.0, false) };
        self.push(key, packed, 0, spellings);
    }

    fn push(&mut self, Key(name): Key, packed: Packed, kinds: u64, declared: Vec<Name>) {
        #[cfg(feature = "verify")]
        self.draw.add_last(self.request.function);
        let seed = checksum_seed(self.function_hash, &name, kinds);
        self.keys.push(MissedKey { name, packed, seed, declared });
    }

    /// Decides how the call is answered. With `None`, the loader just runs.
    fn begin<R, V: Cacheable>(mut self, shape: &Shape<R, V>, is_nullable: bool) -> Option<Step> {
        self.request.is_nullable = is_nullable;
        if let Some(weight) = shape.weight {
            self.request.value_type.set_weight(weight);
        }
        let function = self.request.function;
        let state = self
            .named
            .take()
            .or_else(|| Cache::resolve(None, |cache| cache.state_of(function).clone()))?;
        state.instance.l1.ensure_table::<V>(function, &state.counters);
        self.choose_path(state)
    }

    fn choose_path(self, state: Arc<FunctionState>) -> Option<Step> {
        let Self { mut request, mut keys, mut caching, .. } = self;
        for key in &mut keys {
            match state.instance.invalidator.feeds.aliases(key.names()) {
                Ok(aliases) => key.declared.extend(aliases),
                Err(_) if caching.is_on() => caching = Caching::NoKey,
                Err(_) => {}
            }
        }
        let is_nested = SlowPathGuard::is_held();
        let outer = if is_nested { LoadContext::current() } else { None };
        let is_bypassed = caching == Caching::Off || (is_nested && Deferred::enclosing().is_some());
        if is_bypassed && outer.is_none() {
            return None;
        }
        request.options_version = state.options_version.load(SeqCst);
        request.mode = state.instance.mode();
        #[cfg(feature = "admin")]
        if let Some(switches) = state.switches() {
            switches.apply(&mut request.options, &mut request.mode);
        }
        if caching == Caching::InTransaction && !is_bypassed {
            note_call_in_transaction(&state, outer.as_ref());
        }
        let miss = Miss::new(state, request, keys, outer.clone());
        if miss.is_recursive() {
            return None;
        }
        if is_bypassed {
            outer?.end_by(Instant::now());
            return None;
        }
        if !caching.is_on() || miss.request.mode == Mode::Off {
            return Some(miss.acquire_uncached());
        }
        #[cfg(feature = "verify")]
        if miss.instance().verifier.is_active() {
            return Some(verified::acquire(miss, self.draw));
        }
        Some(miss.acquire())
    }
}

fn note_call_in_transaction(function: &FunctionState, outer: Option<&Arc<LoadContext>>) {
    function.counters.in_transaction.add(1);
    function.transaction_warning.call_once(|| {
        tracing::warn!(
            template = function.template(),
            "a reader is not cached, because its connection may be in a transaction; give it a \
             pool, or add `outside_transaction` to its attribute if none is ever open"
        );
    });
    // The transaction may be older than the enclosing load.
    if let Some(outer) = outer {
        outer.make_private();
    }
}

/// What `with` and `cache` gave in one task, to be compared with what they give in another.
#[derive(PartialEq)]
pub struct Context(Option<usize>, Option<Packed>);

impl Context {
    pub fn of(cache: Option<&Cache>, function: &Instantiation, parts: &impl Parts) -> Self {
        Self(cache.map(Cache::address), function.pack(parts))
    }

    /// Called as the loader starts.
    pub fn check(self, here: impl FnOnce() -> Self) {
        if let Some(load) = LoadContext::current() {
            load.check_reload_context(|| here() == self);
        }
    }
}
