//! The typed front of a call: the L1 hit, and on a miss the future that runs the loader.

mod batch;
mod load;
mod shape;

use std::cell::Cell;
use std::sync::{Arc, Once};

pub use batch::Batch;
pub use load::{Load, Missing};
pub use shape::{Fallible, Outcome, Shape, Sheddable};

use crate::cache::{Cache, Deferred, with_ambient};
use crate::codec::{Cacheable, Nothing, ValueType, checksum_seed};
use crate::function::{Instantiation, Options, other_spellings};
use crate::key::{BySerde, Key, KeyBuilder, MissedKey, Name, Packed, Parts};
use crate::l1::SlowPathGuard;
use crate::miss::{LoadContext, Miss, PerKey, Purpose, Request};
use crate::stats::Share;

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
        |cache| cache.l1().hit(function, options, parts, nothing),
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
    cache: Option<Cache>,
    request: Request,
    function_hash: u64,
    keys: PerKey<Arc<MissedKey>>,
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
    ) -> Box<Self> {
        let options = options.map_or(function.definition.options, |computed| computed.bounded());
        let purpose = match caching {
            Caching::On => Purpose::Answer,
            Caching::Off => Purpose::Bypass,
            Caching::InTransaction => Purpose::InTransaction,
        };
        let request =
            Request { function, options, value_type, is_nullable: false, purpose, is_drawn: None };
        let function_hash = function.hash_with(generic_parts);
        Box::new(Self { cache: cache.cloned(), request, function_hash, keys: PerKey::new() })
    }

    pub fn with_key(mut self: Box<Self>, parts: &impl Parts, depends_on: &[Key]) -> Box<Self> {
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

    /// A call whose key cannot be made is not cached, but its function's load limits still hold.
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
        if self.request.purpose == Purpose::Answer {
            self.request.purpose = Purpose::LimitOnly;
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
        self.request.is_drawn =
            self.request.is_drawn.max(Share::take_last_draw(self.request.function.id));
        let seed = checksum_seed(self.function_hash, &name, kinds);
        self.keys.push(MissedKey { name, packed, seed, declared }.into());
    }

    /// With `None`, the loader just runs.
    fn begin<R, V: Cacheable>(self, shape: &Shape<R, V>, is_nullable: bool) -> Option<Box<Miss>> {
        let Self { cache, mut request, keys, .. } = self;
        if request.purpose == Purpose::Bypass || Deferred::enclosing().is_some() {
            request.purpose = LoadContext::current().map(|_| Purpose::Bypass)?;
        }
        request.is_nullable = is_nullable;
        shape.weight.inspect(|weight| request.value_type.set_weight(*weight));
        let instance = Cache::resolve(cache.as_ref(), |cache| cache.running_instance().clone())?;
        Some(Miss::new(instance, request, keys)).inspect(|miss| miss.ensure_table::<V>())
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
        LoadContext::current().inspect(|load| load.check_reload_context(|| here() == self));
    }
}
