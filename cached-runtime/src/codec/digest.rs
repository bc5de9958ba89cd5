//! One pass over a value gives a digest of all that it serializes to, and its size in memory.
//!
//! A reader whose decoded value has another digest than the writer's has misread it. The
//! digest is part of the entry format: changing it turns every stored entry into a miss.

use std::any::type_name;
use std::mem::{needs_drop, take};

use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use super::layout::size_of_type;
use super::outline::Outline;
use crate::walk::{Atom, Group, Sink, Unwalkable, Walked, name_hash, walk};

/// A `String` or `Vec` itself, and what the allocator adds to its buffer.
const BUFFER_OVERHEAD: usize = 40;

/// Where a walk gives up.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// Each field, element, `Some` and newtype is a level.
    pub depth: usize,
    /// Values and bytes of text together. What is shared counts each time that it is reached.
    pub work: usize,
}

impl Limits {
    pub const NONE: Self = Self { depth: usize::MAX, work: usize::MAX };
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Summary {
    pub digest: u64,
    /// An estimate, since serde shows neither padding nor spare capacity.
    pub bytes: usize,
    /// As [`Limits`] counts it.
    pub work: usize,
    pub has_nan: bool,
    /// Whether it holds the `Err` of a type called `Result`.
    pub has_error: bool,
    /// A type of item whose size is not known yet.
    pub unmeasured: Option<&'static str>,
}

struct Summarizer<'a> {
    outline: Option<&'a mut Outline>,
    summary: Summary,
    limits: Limits,
    depth: usize,
    last_type: &'static str,
    /// The types with a lock that the walk is inside, each with its depth.
    locks: Vec<(&'static str, usize)>,
}

pub(crate) fn summarize<T: Serialize + ?Sized>(
    value: &T,
    limits: Limits,
    outline: Option<&mut Outline>,
) -> Result<Summary, Unwalkable> {
    let mut sink = Summarizer {
        outline,
        summary: Summary::default(),
        limits,
        depth: 0,
        last_type: "",
        locks: Vec::new(),
    };
    walk(value, &mut sink)?;
    sink.check_work().map(|()| sink.summary)
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn mix(state: u64, word: u64) -> u64 {
    let mixed = (state.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ (mixed >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9).rotate_left(31)
}

impl Summarizer<'_> {
    /// Serializing takes each lock, so a cycle through one would wait for itself.
    fn enter_lock(&mut self, name: &'static str) -> Walked {
        if name.contains("Mutex<") {
            if self.locks.iter().any(|(outer, _)| *outer == name) {
                return Err(Unwalkable::TooDeep);
            }
            self.locks.push((name, self.depth));
        }
        Ok(())
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn absorb(&mut self, tag: u64, word: u64, bytes: usize) {
        self.summary.digest = mix(self.summary.digest.wrapping_add(tag), word);
        self.summary.bytes += bytes;
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn check_work(&self) -> Walked {
        if self.summary.work > self.limits.work { Err(Unwalkable::TooLarge) } else { Ok(()) }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn absorb_bytes(&mut self, tag: u64, bytes: &[u8]) {
        self.summary.work += bytes.len();
        if self.summary.work <= self.limits.work {
            self.absorb(tag, xxh3_64(bytes), BUFFER_OVERHEAD + bytes.len());
        }
    }
}

struct OpenGroup {
    group: Group,
    digest_before: u64,
    bytes_before: usize,
    /// Items are summed, since a hash set or map lists them in any order.
    sum: u64,
    /// The bytes of the items so far, their number, and the least that each takes.
    bytes: usize,
    count: usize,
    item_size: usize,
}

impl Sink for Summarizer<'_> {
    type Frame = OpenGroup;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn enter<T: ?Sized>(&mut self, _: &T) -> Result<usize, Unwalkable> {
        self.depth += 1;
        self.summary.work += 1;
        if self.depth > self.limits.depth {
            return Err(Unwalkable::TooDeep);
        }
        if needs_drop::<T>() && self.limits.depth != usize::MAX {
            self.enter_lock(type_name::<T>())?;
        }
        self.check_work().map(|()| self.summary.bytes)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn leave(&mut self, bytes_before: usize, size: usize) {
        self.locks.pop_if(|(_, depth)| *depth == self.depth);
        self.depth -= 1;
        self.summary.bytes = self.summary.bytes.max(bytes_before + size);
    }

    fn item_type(&mut self, open: &mut OpenGroup, name: &'static str) {
        match size_of_type(name) {
            Some(size) => open.item_size = size,
            None => self.summary.unmeasured = Some(name),
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn atom(&mut self, atom: Atom<'_>) {
        match atom {
            Atom::Natural(value, size) => self.absorb(1, value, size),
            Atom::Wide(negative, value, size) => {
                self.absorb(2 + u64::from(negative), mix((value >> 64) as u64, value as u64), size);
            }
            Atom::Bool(value) => self.absorb(4, value.into(), 1),
            // JSON aside, formats keep a NaN, but not always its bits.
            Atom::Float(value) if value.is_nan() => {
                self.summary.has_nan = true;
                self.absorb(5, u64::MAX, 8);
            }
            Atom::Float(value) => self.absorb(5, value.to_bits(), 8),
            Atom::Text(text) => self.absorb_bytes(6, text.as_bytes()),
            Atom::Bytes(bytes) => self.absorb_bytes(7, bytes),
            Atom::Unit => self.absorb(8, 0, 0),
            Atom::None => self.absorb(9, 0, 0),
            // It takes the room of a present value: a `String`, as a guess.
            Atom::Skipped => self.absorb(10, 0, 24),
            Atom::Some => self.absorb(11, 0, 4),
            Atom::Type(name) => {
                self.last_type = name;
                self.absorb(12, name_hash(name), 0);
            }
            Atom::Variant(name) => {
                self.summary.has_error |= name == "Err" && self.last_type == "Result";
                self.absorb(13, name_hash(name), 8);
            }
            Atom::Field(name) => {
                if let Some(outline) = &mut self.outline {
                    outline.field(name);
                }
                self.absorb(14, name_hash(name), 0);
            }
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn open(&mut self, group: Group) -> OpenGroup {
        if let Some(outline) = &mut self.outline {
            outline.open(group);
        }
        let digest_before = take(&mut self.summary.digest);
        let bytes_before = take(&mut self.summary.bytes);
        OpenGroup { group, digest_before, bytes_before, sum: 0, bytes: 0, count: 0, item_size: 0 }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn end_item(&mut self, open: &mut OpenGroup) {
        if let Some(outline) = &mut self.outline {
            outline.end_item(self.summary.digest);
        }
        if open.group != Group::Tuple {
            open.sum = open.sum.wrapping_add(take(&mut self.summary.digest));
            open.bytes += open.item_size.max(take(&mut self.summary.bytes));
            open.count += 1;
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn close(&mut self, open: OpenGroup) {
        if let Some(outline) = &mut self.outline {
            outline.close();
        }
        let inside = self.summary;
        self.summary.digest = open.digest_before;
        self.summary.bytes = open.bytes_before;
        match open.group {
            Group::Tuple => self.absorb(15, inside.digest, inside.bytes),
            Group::List | Group::Set => self.absorb(16, open.sum, BUFFER_OVERHEAD + open.bytes),
            Group::Map => {
                // Maps are about two-thirds full, and a `BTreeMap`'s smallest node has 11 places.
                let spare = (open.count / 2).max(11_usize.saturating_sub(open.count));
                let place =
                    open.bytes.checked_div(open.count).unwrap_or(0).min(open.item_size + 64);
                self.absorb(17, open.sum, BUFFER_OVERHEAD + open.bytes + spare * place);
            }
        }
    }
}
