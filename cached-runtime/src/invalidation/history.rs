//! The latest confirmed invalidations, kept because a failover can bring deleted keys back.

use std::collections::VecDeque;
use std::mem::take;

use super::{MAX_BYTES, MAX_NAMES, Target, Targets};

#[derive(Default)]
pub(super) struct History {
    /// Each with its number.
    targets: VecDeque<(u64, Target)>,
    bytes: usize,
    /// The number of the last one.
    pub confirmed: u64,
}

impl History {
    pub fn add(&mut self, target: Target) {
        self.confirmed += 1;
        self.bytes += target.name().len();
        self.targets.push_back((self.confirmed, target));
        while (self.targets.len() > MAX_NAMES || self.bytes > MAX_BYTES)
            && let Some((_, oldest)) = self.targets.pop_front()
        {
            self.bytes -= oldest.name().len();
        }
    }

    pub fn take(&mut self, is_lost: impl Fn(u64, &Target) -> bool) -> Targets {
        let mut lost = Targets::default();
        for (number, target) in take(&mut self.targets) {
            if is_lost(number, &target) {
                self.bytes -= target.name().len();
                lost.push(target);
            } else {
                self.targets.push_back((number, target));
            }
        }
        lost
    }
}
