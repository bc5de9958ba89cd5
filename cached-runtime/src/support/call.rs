//! The start of every call: the L1 lookup, and on a miss the description of what is wanted.

use std::cell::Cell;

use super::Shape;
use crate::cache::{Cache, WriteScope, with_ambient};
use crate::entry::{Cacheable, Nothing, ValueType, seal_for};
use crate::family::{Rules, Site};
use crate::key::{Key, KeyBuilder, Packed, Parts};
use crate::local::Detour;
use crate::read::{Frame, Purpose, Read, Wanted};

/// The whole path of an L1 hit. A debug build keeps it out of line, to compile faster.
#[cfg_attr(not(debug_assertions), inline(always))]
pub fn hit<R, V: Cacheable>(
    cache: Option<&Cache>,
    site: &Site,
    parts: &impl Parts,
    shape: Shape<R, V>,
) -> Option<R> {
    hit_or(cache, site, parts, shape, || None)
}

/// `missing` makes the `not_found` error.
#[cfg_attr(not(debug_assertions), inline(always))]
pub fn hit_or<R, V: Cacheable>(
    cache: Option<&Cache>,
    site: &Site,
    parts: &impl Parts,
    shape: Shape<R, V>,
    missing: impl FnOnce() -> Option<R>,
) -> Option<R> {
    let nothing = Cell::new(None);
    match look_up(cache, site, parts, &nothing) {
        Some(value) => Some((shape.wrap)(value)),
        None => shape.answer(Err(nothing.get()?), missing),
    }
}

/// Generic over types alone, so that functions with the same types share one copy.
#[inline]
fn look_up<V: Cacheable>(
    cache: Option<&Cache>,
    site: &Site,
    parts: &impl Parts,
    nothing: &Cell<Option<Nothing>>,
) -> Option<V> {
    if Detour::is_on() {
        return None;
    }
    with_ambient(
        cache,
        #[inline(always)]
        |cache| cache.index().hit(site, parts, nothing),
    )
}

/// A call that has missed L1. Without a `Read`, the loader just runs.
pub struct Call {
    pub(super) read: Option<Box<Read>>,
    site: &'static Site,
    family_hash: u64,
}

impl Call {
    /// `generic_parts` names the types of the generic arguments that go into the key.
    pub fn new(
        cache: Option<&Cache>,
        site: &'static Site,
        rules: &Rules,
        value_type: ValueType,
        when: bool,
        generic_parts: &str,
    ) -> Self {
        let purpose =
            if when && !WriteScope::is_active() { Purpose::Answer } else { Purpose::Bypass };
        let is_needed = purpose == Purpose::Answer || Frame::is_active();
        let begin =
            |cache: &Cache| Read::new(cache.running_core(), site, rules, value_type, purpose);
        let read = is_needed.then(|| Cache::resolve(cache, begin)).flatten();
        Self {
            read,
            site,
            family_hash: if generic_parts.is_empty() {
                site.hash
            } else {
                site.hash_with(generic_parts)
            },
        }
    }

    pub fn wanting(mut self, parts: &impl Parts, depends_on: &[Key]) -> Self {
        self.want(parts, depends_on);
        self
    }

    pub fn want(&mut self, parts: &impl Parts, depends_on: &[Key]) {
        if self.read.is_some() {
            let packed = self.site.key(parts).and_then(|key| key.pack());
            self.push(packed.zip(KeyBuilder::fill(&self.site.texts, parts)), depends_on);
        }
    }

    pub(super) fn want_rendered(&mut self, key: Key) {
        let packed = self.site.key(&(key.as_str(), ())).and_then(|key| key.pack());
        self.push(packed.map(|packed| (packed, (key, 0))), &[]);
    }

    fn push(&mut self, key: Option<(Packed, (Key, u64))>, depends_on: &[Key]) {
        let Some(read) = &mut self.read else { return };
        let Some((packed, (Key(name), kinds))) = key else {
            static WARNING: std::sync::Once = std::sync::Once::new();
            let template = self.site.family.template;
            WARNING.call_once(|| {
                tracing::warn!(
                    template,
                    "a key part failed to serialize, so the call is not cached"
                )
            });
            return self.read = None;
        };
        let seal = seal_for(self.family_hash, &name, kinds);
        read.wanted.push(Wanted::new(
            name,
            packed,
            seal,
            depends_on.iter().map(|key| key.0.clone()).collect(),
        ));
    }
}
