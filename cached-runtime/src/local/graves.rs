//! Invalidated entries keep their places in the table for a moment, dead.
//!
//! papaya never reuses the place of a removed key. A busy key that was removed at each write
//! would use up its chain of places in some eighty writes, and have the whole table rebuilt.

use std::collections::VecDeque;

use super::Index;
use super::holders::Holder;

const MOST: usize = 128;

#[derive(Default)]
pub(super) struct Graves(VecDeque<Holder>);

impl Graves {
    pub fn add(&mut self, holder: Holder, index: &Index) {
        if holder.is_heavy() {
            return index.bury(holder);
        }
        index.table(holder.site).into_iter().for_each(|table| table.kill(&holder.key, holder.id));
        self.0.push_back(holder);
        let excess = self.0.len().saturating_sub(MOST);
        self.0.drain(..excess).for_each(|oldest| index.bury(oldest));
    }

    pub fn empty(&mut self, index: &Index) {
        self.0.drain(..).for_each(|holder| index.bury(holder));
    }
}
