//! The start of every call: the L1 lookup, and on a miss the description of what is wanted.

use std::cell::Cell;
use std::sync::Once;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::Shape;
use crate::cache::{Cache, Deferred, with_ambient};
use crate::entry::{Cacheable, Nothing, ValueType, seal_for};
use crate::family::{Rules, Site, other_spellings};
use crate::key::{BySerde, Key, KeyBuilder, Name, Packed, Parts};
use crate::local::Detour;
use crate::read::{Frame, Purpose, Read, Wanted};

/// The whole path of an L1 hit. `rules` is `Some` if a TTL is an expression. A debug build keeps it out of line, to compile faster.
#[cfg_attr(not(debug_assertions), inline(always))]
pub fn hit<R, V: Cacheable>(
    cache: Option<&Cache>,
    site: &Site,
    rules: Option<&Rules>,
    parts: &impl Parts,
    shape: Shape<R, V>,
) -> Option<R> {
    hit_or(cache, site, rules, parts, shape, || None)
}

/// `missing` makes the `not_found` error.
#[cfg_attr(not(debug_assertions), inline(always))]
pub fn hit_or<R, V: Cacheable>(
    cache: Option<&Cache>,
    site: &Site,
    rules: Option<&Rules>,
    parts: &impl Parts,
    shape: Shape<R, V>,
    missing: impl FnOnce() -> Option<R>,
) -> Option<R> {
    let nothing = Cell::new(None);
    match look_up(cache, site, rules, parts, &nothing) {
        Some(value) => Some((shape.wrap)(value)),
        None => shape.answer(Err(nothing.get()?), missing),
    }
}

/// Generic over types alone, so that functions with the same types share one copy.
#[inline]
fn look_up<V: Cacheable>(
    cache: Option<&Cache>,
    site: &Site,
    rules: Option<&Rules>,
    parts: &impl Parts,
    nothing: &Cell<Option<Nothing>>,
) -> Option<V> {
    if Detour::is_on() {
        return None;
    }
    with_ambient(
        cache,
        #[inline(always)]
        |cache| cache.index().hit(site, rules, parts, nothing),
    )
}

/// A call that has missed L1. It borrows nothing, and looks at no context until it begins.
pub struct Call {
    cache: Option<Cache>,
    site: &'static Site,
    rules: Rules,
    value_type: ValueType,
    when: bool,
    family_hash: u64,
    /// `None` if a part has failed to serialize.
    keys: Option<SmallVec<[Wanted; 1]>>,
}

impl Call {
    /// `generic_parts` names the types of the generic arguments that go into the key.
    pub fn new(
        cache: Option<&Cache>,
        site: &'static Site,
        rules: Option<&Rules>,
        value_type: ValueType,
        when: bool,
        generic_parts: &str,
    ) -> Box<Self> {
        Box::new(Self {
            cache: cache.cloned(),
            site,
            rules: *rules.unwrap_or(&site.family.rules),
            value_type,
            when,
            family_hash: site.hash_with(generic_parts),
            keys: Some(SmallVec::new()),
        })
    }

    pub fn with_key(mut self: Box<Self>, parts: &impl Parts, depends_on: &[Key]) -> Box<Self> {
        self.add_key(parts, depends_on);
        self
    }

    pub fn add_key<P: Parts>(&mut self, parts: &P, depends_on: &[Key]) {
        let key = self.site.pack(parts).zip(KeyBuilder::fill(&self.site.texts, parts));
        let Some((packed, (key, kinds))) = key else { return self.keys = None };
        let fingerprint = if P::ARE_TRANSPARENT { 0 } else { packed.fingerprint() };
        self.push(
            key,
            packed,
            kinds ^ fingerprint,
            depends_on.iter().map(|key| key.0.clone()).collect(),
        );
    }

    /// A writer may render the same key from a template, and so spell it otherwise.
    pub(super) fn add_rendered(&mut self, key: Key) {
        let Some(packed) = self.site.pack(&(BySerde(key.as_str()), ())) else { return };
        let spellings = if key.as_str().contains('%') {
            Vec::new()
        } else {
            other_spellings(key.as_str(), false)
        };
        self.push(key, packed, 0, spellings);
    }

    fn push(&mut self, Key(name): Key, packed: Packed, kinds: u64, declared: Vec<Name>) {
        let seal = seal_for(self.family_hash, &name, kinds);
        if let Some(keys) = &mut self.keys {
            keys.push(Wanted::new(name, packed, seal, declared));
        }
    }

    /// Without a `Read`, the loader just runs.
    pub(super) fn begin(self) -> Option<Box<Read>> {
        let Self { cache, site, rules, value_type, when, keys, .. } = self;
        let Some(keys) = keys else {
            static WARNING: Once = Once::new();
            let template = site.family.template;
            WARNING.call_once(|| {
                tracing::warn!(
                    template,
                    "a key part failed to serialize, so the call is not cached"
                )
            });
            Frame::current()?.end_by(Instant::now());
            return None;
        };
        let purpose =
            if when && Deferred::enclosing().is_none() { Purpose::Answer } else { Purpose::Bypass };
        if purpose == Purpose::Bypass {
            Frame::current()?;
        }
        let new =
            |cache: &Cache| Read::new(cache.running_core(), site, &rules, value_type, purpose);
        let mut read = Cache::resolve(cache.as_ref(), new)?;
        read.wanted = keys;
        Some(read)
    }
}

/// What `with` and `cache` gave in one task, to be compared with what they give in another.
#[derive(PartialEq)]
pub struct Context(Option<usize>, Option<Packed>);

impl Context {
    pub fn of(cache: Option<&Cache>, site: &Site, parts: &impl Parts) -> Self {
        Self(cache.map(Cache::address), site.pack(parts))
    }

    /// Called as the loader starts.
    pub fn check(self, here: impl FnOnce() -> Self) {
        Frame::current().inspect(|frame| frame.check_reload_context(|| here() == self));
    }
}
