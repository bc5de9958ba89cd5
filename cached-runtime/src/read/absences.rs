//! When a function keeps finding its keys absent from L2, it claims them without reading first.

use std::sync::atomic::{AtomicU8, Ordering};

/// How many of a function's latest reads in a row have found no key in L2.
#[derive(Default)]
pub(super) struct Absences(AtomicU8);

impl Absences {
    /// After this many, a wrong guess, which costs a round trip, is rare.
    const RULE: u8 = 8;

    pub fn note(&self, is_absent: bool) {
        let before = self.0.load(Ordering::Relaxed);
        let after = if is_absent { Self::RULE.min(before + 1) } else { 0 };
        if after != before {
            self.0.store(after, Ordering::Relaxed);
        }
    }

    pub fn are_the_rule(&self) -> bool {
        self.0.load(Ordering::Relaxed) == Self::RULE
    }
}
