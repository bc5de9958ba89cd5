//! Keys in their two forms: packed for an L1 hit, and text for everything else.

mod masks;
mod pack;
mod part;
mod prefixes;
mod render;
mod spelling;

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

pub use pack::Packed;
pub(crate) use pack::{Bytes as PackedBytes, EntryId, entry_id, packs_to, table_of};
pub use part::{ByDebug, ByHash, BySerde, KeyPart, Part, PartVisitor, Parts, Transparent};
pub(crate) use prefixes::{Prefixes, group_by_prefix};
pub use render::KeyBuilder;
pub(crate) use render::parts_of;

pub(crate) use spelling::other_spellings;

/// A key's text, without the namespace. Dependencies and prefixes are names too.
pub(crate) type Name = Arc<str>;

/// One item for each key of a call.
pub(crate) type PerKey<T> = smallvec::SmallVec<T, 1>;

/// A key that has missed L1, in every form that the miss path needs.
#[derive(Clone)]
pub(crate) struct MissedKey {
    pub name: Name,
    pub packed: Packed,
    /// The seed of its L2 entry's checksum.
    pub seed: u64,
    /// The names in the `depends_on` option.
    pub declared: Vec<Name>,
}

impl MissedKey {
    /// The names whose invalidation is known beforehand to drop its entry.
    pub fn names(&self) -> impl Iterator<Item = &Name> + Clone {
        self.declared.iter().chain([&self.name])
    }
}

/// A rendered key, as made by [`key!`](crate::key!) or from text that is already rendered.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key(pub(crate) Name);

impl Key {
    /// The key as Redis shows it, without the cache's namespace.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl<T: AsRef<str> + ?Sized> From<&T> for Key {
    fn from(text: &T) -> Self {
        Self(text.as_ref().into())
    }
}

impl From<String> for Key {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl AsRef<str> for Key {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A key part that stands for `secret` without showing it: its BLAKE3 hash, in hexadecimal.
///
/// Use it as `with(token = hashed(token))`. The hash has no salt, so it hides only what
/// cannot be guessed: a session token, not a short password.
pub fn hashed(secret: impl AsRef<[u8]>) -> Hashed {
    Hashed(blake3::hash(secret.as_ref()))
}

/// What [`hashed`] returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Hashed(blake3::Hash);

impl Serialize for Hashed {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0.as_bytes())
    }
}

/// What `<Self>` and `<T>` put into a key: the type's name without module paths.
#[derive(Clone, Copy)]
pub struct TypeName(pub &'static str);

impl Serialize for TypeName {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !serializer.is_human_readable() {
            // Each instantiation has an L1 table of its own.
            return serializer.serialize_unit();
        }
        let paths = self.0.split_inclusive(|c: char| !c.is_alphanumeric() && !"_:".contains(c));
        let short: String = paths.filter_map(|path| path.rsplit("::").next()).collect();
        // The full name keeps `a::Row` from reading the entries of `b::Row`.
        serializer.serialize_newtype_struct(self.0, &short)
    }
}
