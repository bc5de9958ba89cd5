//! Packs a call's key parts into machine words, one-to-one and without allocating.

use std::hash::{Hash, Hasher};

use serde::Serialize;
use smallvec::SmallVec;

use super::PartVisitor;
use crate::walk::{Atom, Group, Sink, Walked, name_hash, walk};

/// Longer text is packed as its cryptographic hash, so that a key's size has a bound.
const LONGEST_TEXT: usize = 256;

/// The head word has room for this many 4-bit tags. Later ones take a word each.
const TAGS_IN_HEAD: u32 = 8;

/// A key being packed, on the stack.
pub(crate) struct Packer {
    /// The site's id in the high half, and the first atoms' tags in the low half.
    head: u64,
    tags: u32,
    words: SmallVec<[u64; 48]>,
}

/// A packed key at rest. Two integers, a UUID or a string of 24 bytes fit inline.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Packed {
    head: u64,
    words: SmallVec<[u64; 4]>,
}

impl Packer {
    #[inline(always)]
    pub fn new(site: u32) -> Self {
        Self { head: u64::from(site) << 32, tags: 0, words: SmallVec::new() }
    }

    pub fn to_packed(&self) -> Packed {
        Packed { head: self.head, words: SmallVec::from_slice(&self.words) }
    }

    #[inline(always)]
    fn put<const N: usize>(&mut self, tag: u64, words: [u64; N]) {
        if self.tags < TAGS_IN_HEAD {
            self.head |= tag << (4 * self.tags);
            self.tags += 1;
        } else {
            self.words.push(tag);
        }
        for word in words {
            self.words.push(word);
        }
    }

    #[inline]
    fn put_bytes(&mut self, tag: u64, bytes: &[u8]) {
        self.put(tag, [bytes.len() as u64]);
        let hash;
        let bytes = if bytes.len() > LONGEST_TEXT {
            hash = blake3::hash(bytes);
            hash.as_bytes()
        } else {
            bytes
        };
        let (whole, rest) = bytes.as_chunks::<8>();
        for chunk in whole {
            self.words.push(u64::from_le_bytes(*chunk));
        }
        if !rest.is_empty() {
            // One overlapping load is faster than copying the odd bytes.
            self.words.push(match bytes.last_chunk::<8>() {
                Some(last) => u64::from_le_bytes(*last),
                None => rest.iter().fold(0, |word, byte| word << 8 | u64::from(*byte)),
            });
        }
    }
}

impl PartVisitor for Packer {
    #[inline(always)]
    fn part<T: Serialize + ?Sized>(&mut self, part: &T) -> Walked {
        walk(part, self)
    }
}

impl Sink for Packer {
    type Frame = ();

    #[inline(always)]
    fn atom(&mut self, atom: Atom<'_>) {
        match atom {
            Atom::Natural(value, _) => self.put(1, [value]),
            Atom::Wide(negative, value, _) => {
                self.put(2, [negative.into(), value as u64, (value >> 64) as u64]);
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

    #[inline(always)]
    fn open(&mut self, group: Group) {
        self.put(if group == Group::Map { 13 } else { 14 }, []);
    }

    #[inline(always)]
    fn end_item(&mut self, (): &mut ()) {}

    #[inline(always)]
    fn close(&mut self, (): ()) {
        self.put(15, []);
    }
}

impl Packed {
    pub fn heap_bytes(&self) -> usize {
        if self.words.spilled() { size_of_val(&self.words[..]) } else { 0 }
    }
}

#[inline(always)]
fn hash_words(head: u64, words: &[u64], state: &mut impl Hasher) {
    state.write_u64(head);
    words.iter().for_each(|word| state.write_u64(*word));
}

impl Hash for Packed {
    fn hash<H: Hasher>(&self, state: &mut H) {
        hash_words(self.head, &self.words, state);
    }
}

impl Hash for Packer {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        hash_words(self.head, &self.words, state);
    }
}

impl papaya::Equivalent<Packed> for Packer {
    #[inline(always)]
    fn equivalent(&self, other: &Packed) -> bool {
        // For so few words a loop beats the call to `memcmp`.
        self.head == other.head
            && self.words.len() == other.words.len()
            && self.words.iter().zip(&other.words).all(|(ours, theirs)| ours == theirs)
    }
}
