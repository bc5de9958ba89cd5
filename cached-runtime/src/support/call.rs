//! The start of every call: the L1 lookup, and on a miss the description of what is wanted.

use super::Shape;
use crate::cache::{Cache, WriteScope, with_ambient};
use crate::entry::{Cacheable, ValueType, seal_for};
use crate::family::{Rules, Site};
use crate::key::{Key, KeyBuilder, Packer, Parts};
use crate::read::{Frame, Purpose, Read, Wanted};

/// The whole path of an L1 hit.
#[inline]
pub fn hit<R, V: Cacheable>(
    cache: Option<&Cache>,
    site: &Site,
    parts: &impl Parts,
    shape: Shape<R, V>,
) -> Option<R> {
    hit_or(cache, site, parts, shape, || None)
}

/// `missing` makes the `not_found` error.
#[inline(always)]
pub fn hit_or<R, V: Cacheable>(
    cache: Option<&Cache>,
    site: &Site,
    parts: &impl Parts,
    shape: Shape<R, V>,
    missing: impl Fn() -> Option<R>,
) -> Option<R> {
    // A nested call has dependencies to record, and a writer must see its own rows.
    if Frame::is_active() || WriteScope::is_active() {
        return None;
    }
    let mut key = Packer::new(site.id);
    parts.visit(&mut key).ok()?;
    with_ambient(cache, |cache| cache.index().hit(&key, |value| shape.answer(&**value, &missing)))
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
        rules: Rules,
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
        Self { read, site, family_hash: site.hash_with(generic_parts) }
    }

    pub fn want(&mut self, parts: &impl Parts, depends_on: Vec<Key>) {
        if self.read.is_some() {
            let mut packer = Packer::new(self.site.id);
            let key = parts
                .visit(&mut packer)
                .ok()
                .and_then(|()| KeyBuilder::fill(&self.site.texts, parts));
            self.push(&packer, key, depends_on);
        }
    }

    pub(super) fn want_rendered(&mut self, key: Key) {
        let mut packer = Packer::new(self.site.id);
        let packed = (key.as_str(), ()).visit(&mut packer);
        self.push(&packer, packed.ok().map(|()| (key, 0)), Vec::new());
    }

    fn push(&mut self, packer: &Packer, key: Option<(Key, u64)>, depends_on: Vec<Key>) {
        let Some(read) = &mut self.read else { return };
        let Some((Key(name), kinds)) = key else {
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
            packer.to_packed(),
            seal,
            depends_on.into_iter().map(|key| key.0).collect(),
        ));
    }
}
