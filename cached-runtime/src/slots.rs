//! A lock-free list of values by number, each set once.

use std::sync::OnceLock;

const SEGMENT_LEN: usize = 256;

/// A higher number gets further segments, so that no value moves.
pub(crate) struct Slots<T> {
    slots: [OnceLock<T>; SEGMENT_LEN],
    next: OnceLock<Box<Self>>,
}

impl<T> Slots<T> {
    pub fn new() -> Self {
        Self { slots: [const { OnceLock::new() }; SEGMENT_LEN], next: OnceLock::new() }
    }

    #[inline(always)]
    pub fn slot(&self, number: usize) -> &OnceLock<T> {
        self.slots.get(number).unwrap_or_else(|| self.later_slot(number))
    }

    #[cold]
    fn later_slot(&self, number: usize) -> &OnceLock<T> {
        self.next.get_or_init(|| Box::new(Self::new())).slot(number - SEGMENT_LEN)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        let segments = std::iter::successors(Some(self), |segment| Some(segment.next.get()?));
        segments.flat_map(|segment| &segment.slots).filter_map(OnceLock::get)
    }
}
