//! One pass over a value gives a digest of all that it serializes to, and its size in memory.
//!
//! A reader whose decoded value has another digest than the writer's has misread it. The
//! digest is part of the entry format: changing it turns every stored entry into a miss.

use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use crate::walk::{Atom, Group, Sink, name_hash, walk};

/// A `String` or `Vec` itself, and what the allocator adds to its buffer.
const BUFFER_OVERHEAD: usize = 40;

#[derive(Clone, Copy, Default)]
pub(crate) struct Summary {
    pub digest: u64,
    /// An estimate, since serde shows neither padding nor spare capacity.
    pub bytes: usize,
}

pub(crate) fn summarize<T: Serialize + ?Sized>(value: &T) -> Option<Summary> {
    let mut summary = Summary::default();
    walk(value, &mut summary).ok().map(|()| summary)
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn mix(state: u64, word: u64) -> u64 {
    let mixed = (state.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ (mixed >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9).rotate_left(31)
}

impl Summary {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn absorb(&mut self, tag: u64, word: u64, bytes: usize) {
        self.digest = mix(self.digest.wrapping_add(tag), word);
        self.bytes += bytes;
    }
}

pub(crate) struct OpenGroup {
    group: Group,
    before: Summary,
    /// Items are summed, since a hash set or map lists them in any order.
    sum: u64,
}

impl Sink for Summary {
    type Frame = OpenGroup;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn atom(&mut self, atom: Atom<'_>) {
        match atom {
            Atom::Natural(value, size) => self.absorb(1, value, size),
            Atom::Wide(negative, value, size) => {
                self.absorb(2 + u64::from(negative), mix((value >> 64) as u64, value as u64), size);
            }
            Atom::Bool(value) => self.absorb(4, value.into(), 1),
            // JSON aside, formats keep a NaN, but not always its bits.
            Atom::Float(value) if value.is_nan() => self.absorb(5, u64::MAX, 8),
            Atom::Float(value) => self.absorb(5, value.to_bits(), 8),
            Atom::Text(text) => {
                self.absorb(6, xxh3_64(text.as_bytes()), BUFFER_OVERHEAD + text.len())
            }
            Atom::Bytes(bytes) => self.absorb(7, xxh3_64(bytes), BUFFER_OVERHEAD + bytes.len()),
            Atom::Unit => self.absorb(8, 0, 0),
            // An absent value takes the room of a present one: a `String`, as a guess.
            Atom::None => self.absorb(9, 0, 24),
            Atom::Skipped => self.absorb(10, 0, 24),
            Atom::Some => self.absorb(11, 0, 4),
            Atom::Type(name) => self.absorb(12, name_hash(name), 0),
            Atom::Variant(name) => self.absorb(13, name_hash(name), 8),
            Atom::Field(name) => self.absorb(14, name_hash(name), 0),
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn open(&mut self, group: Group) -> OpenGroup {
        OpenGroup { group, before: std::mem::take(self), sum: 0 }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn end_item(&mut self, open: &mut OpenGroup) {
        if open.group != Group::Tuple {
            open.sum = open.sum.wrapping_add(std::mem::take(&mut self.digest));
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn close(&mut self, open: OpenGroup) {
        let inside = std::mem::replace(self, open.before);
        match open.group {
            Group::Tuple => self.absorb(15, inside.digest, inside.bytes),
            Group::List | Group::Set => self.absorb(16, open.sum, BUFFER_OVERHEAD + inside.bytes),
            // Tables and tree nodes are about two-thirds full.
            Group::Map => self.absorb(17, open.sum, BUFFER_OVERHEAD + inside.bytes * 3 / 2),
        }
    }
}
