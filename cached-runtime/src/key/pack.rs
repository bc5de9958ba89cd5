//! The packed form of a key: its parts as tagged bytes, one-to-one.
//!
//! A hit never builds it. It walks the parts once to hash them, and once more to compare them
//! with a packed key in the table.

use std::hash::{BuildHasher, Hasher};

use foldhash::quality::{FoldHasher, RandomState};
use serde::Serialize;
use smallvec::SmallVec;

use super::{BySerde, Part, PartVisitor, Parts};
use crate::walk::{Atom, Group, Sink, Unwalkable, Walked, name_hash, walk};

/// Longer text is packed as its cryptographic hash, so that a key's size has a bound.
const LONGEST_TEXT: usize = 4_096;

/// Four integers, two UUIDs or a string of 36 bytes fit inline.
pub(crate) type Bytes = SmallVec<u8, 40>;

/// Finds an entry of L1. It is the key's hash, with the number of its function's table in bits
/// 32 to 55, which hash tables do not use. If two keys collide, one replaces the other.
pub(crate) type EntryId = u64;

const TABLE_BITS: u64 = 0xff_ffff << 32;

pub(crate) fn table_of(id: EntryId) -> usize {
    ((id & TABLE_BITS) >> 32) as usize
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Packed {
    pub(crate) id: EntryId,
    pub(crate) bytes: Bytes,
}

impl Packed {
    /// `None` if a part fails to serialize, here and in [`entry_id`].
    pub(crate) fn new(id: EntryId, parts: &impl Parts) -> Option<Self> {
        Some(Self { id, bytes: pack(parts, Bytes::new())? })
    }

    /// The same in every process, unlike the id.
    pub(crate) fn fingerprint(&self) -> u64 {
        let mut first = [0; 8];
        blake3::Hasher::new().update(&self.bytes).finalize_xof().fill(&mut first);
        u64::from_le_bytes(first)
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn entry_id(seed: &RandomState, table: u32, parts: &impl Parts) -> Option<EntryId> {
    Some(pack(parts, seed.build_hasher())?.finish() & !TABLE_BITS | u64::from(table) << 32)
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn packs_to(parts: &impl Parts, bytes: &[u8]) -> bool {
    pack(parts, Rest(Some(bytes))).is_some_and(|rest| rest.0.is_some_and(<[u8]>::is_empty))
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn pack<O: Out>(parts: &impl Parts, out: O) -> Option<O> {
    let mut packer = Packer(out);
    parts.visit(&mut packer).ok().map(|()| packer.0)
}

/// Where packed bytes go.
trait Out {
    fn bytes(&mut self, bytes: &[u8]);

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn word(&mut self, word: u64) {
        self.bytes(&word.to_le_bytes());
    }

    /// Says what follows, and how long it is. Without every tag, keys could be made to collide.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn tag(&mut self, tag: &[u8]) {
        self.bytes(tag);
    }
}

impl Out for Bytes {
    fn bytes(&mut self, bytes: &[u8]) {
        self.extend(bytes);
    }
}

/// It must be the `quality` hasher. Under about one seed in 2,000 the fast one clusters
/// consecutive ids, and papaya then reallocates a table of the same size without end.
impl Out for FoldHasher<'static> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn bytes(&mut self, bytes: &[u8]) {
        // The hasher's own loop is made for long input, and is not inlined.
        let (whole, rest) = bytes.as_chunks::<16>();
        whole.iter().for_each(|chunk| self.write_u128(u128::from_le_bytes(*chunk)));
        match bytes.last_chunk::<16>() {
            Some(_) if rest.is_empty() => {}
            Some(last) => self.write_u128(u128::from_le_bytes(*last)),
            None => self.write(bytes),
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn word(&mut self, word: u64) {
        self.write_u64(word);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn tag(&mut self, tag: &[u8]) {
        self.write_u32(tag.iter().rfold(0, |all, byte| all << 8 | u32::from(*byte)));
    }
}

/// What is left of a packed key that has matched so far.
struct Rest<'a>(Option<&'a [u8]>);

impl Out for Rest<'_> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn bytes(&mut self, bytes: &[u8]) {
        self.0 = self.0.and_then(|rest| rest.strip_prefix(bytes));
    }
}

/// It has no state of its own, so that a hit keeps it in registers.
struct Packer<O>(O);

impl<O: Out> Packer<O> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn put<const N: usize>(&mut self, tag: u8, words: [u64; N]) {
        self.0.tag(&[tag]);
        for word in words {
            self.0.word(word);
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn put_bytes(&mut self, tag: u8, bytes: &[u8]) {
        // One word, which a hit compares in a register.
        let len = bytes.len().min(LONGEST_TEXT + 1) as u32;
        self.0.tag(&(len << 8 | u32::from(tag)).to_le_bytes());
        if bytes.len() > LONGEST_TEXT {
            self.0.bytes(blake3::hash(bytes).as_bytes());
        } else {
            self.0.bytes(bytes);
        }
    }
}

impl<O: Out> PartVisitor for Packer<O> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn part(&mut self, part: &impl Part) -> Walked {
        walk(part.value(), self)?;
        part.identify(self)
    }
}

macro_rules! write_words {
    ($($method:ident $type:ty),*) => {$(
        #[cfg_attr(not(debug_assertions), inline(always))]
        fn $method(&mut self, value: $type) {
            self.put(18, [value as u64]);
        }
    )*};
}

/// Keeps all that a part's `Hash` writes, so that keys are compared by it and not by a hash.
impl<O: Out> Hasher for Packer<O> {
    write_words!(write_u8 u8, write_u16 u16, write_u32 u32, write_u64 u64, write_usize usize);

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn write(&mut self, bytes: &[u8]) {
        self.put_bytes(17, bytes);
    }

    fn finish(&self) -> u64 {
        0
    }
}

impl<O: Out> Sink for Packer<O> {
    const SORTS: bool = true;
    type Frame = ();

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn atom(&mut self, atom: Atom<'_>) {
        match atom {
            Atom::Natural(value, _) => self.put(1, [value]),
            Atom::Wide(negative, value, _) => {
                self.put(if negative { 0 } else { 2 }, [value as u64, (value >> 64) as u64]);
            }
            Atom::Bool(value) => self.put(3, [value.into()]),
            Atom::Float(value) => self.put(4, [value.to_bits()]),
            Atom::Text(text) => self.put_bytes(5, text.as_bytes()),
            Atom::Bytes(bytes) => self.put_bytes(6, bytes),
            Atom::Unit => self.put(7, []),
            Atom::None => self.put(8, []),
            Atom::Some => self.put(9, []),
            Atom::Skipped => self.put(10, []),
            Atom::Variant(name) => self.put(11, [name_hash(name)]),
            Atom::Type(name) | Atom::Field(name) => self.put(12, [name_hash(name)]),
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn open(&mut self, group: Group) {
        self.put(if group == Group::Map { 13 } else { 14 }, []);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn end_item(&mut self, (): &mut ()) {}

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn close(&mut self, (): ()) {
        self.put(15, []);
    }

    fn unordered(&mut self, group: Group, items: impl Iterator<Item: Serialize>) -> Walked {
        let items: Option<Vec<Bytes>> =
            items.map(|item| pack(&(BySerde(&item), ()), Bytes::new())).collect();
        let mut items = items.ok_or(Unwalkable::Refused)?;
        items.sort_unstable();
        self.open(group);
        items.iter().for_each(|item| self.put_bytes(16, item));
        self.close(());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_that_differ_only_in_structure_get_different_hashes() {
        let seed = RandomState::default();
        let words = [0, 5, -5, 0xe_0000_000f_i64];
        let list =
            |code: usize, len| Vec::from_iter((0..len).map(|at| words[code >> (2 * at) & 3]));
        let lists = (0..=6).flat_map(|len| (0..1 << (2 * len)).map(move |code| list(code, len)));
        let mut hashes = std::collections::HashSet::new();
        for list in lists {
            for (first, second) in (0..=list.len()).map(|at| list.split_at(at)) {
                let hash = pack(&(BySerde(first), (BySerde(second), ())), seed.build_hasher())
                    .unwrap()
                    .finish();
                assert!(hashes.insert(hash), "{first:?}, {second:?}");
            }
        }
    }

    #[test]
    fn neighbouring_ids_get_unrelated_places() {
        let seed = RandomState::default();
        let hash = |id: u64| entry_id(&seed, 0, &(BySerde(&id), ())).unwrap();
        for (from, to) in (0..16).flat_map(|from| (0..16).map(move |to| (from, to))) {
            let flips =
                (0..2_000).filter(|id| (hash(*id) ^ hash(id ^ 1 << from)) >> to & 1 == 1).count();
            assert!(
                (700..1_300).contains(&flips),
                "bit {from} flips bit {to} {flips} times in 2,000"
            );
        }
    }
}
