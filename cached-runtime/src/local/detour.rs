//! One flag for all that keeps a call off the fast path, since each task-local costs a hit a
//! nanosecond: a nested call has dependencies to record, and a writer must see its own rows.

use std::cell::Cell;

thread_local! {
    static IS_ON: Cell<bool> = const { Cell::new(false) };
}

/// Holds the flag for one poll.
pub(crate) struct Detour {
    was_on: bool,
}

impl Detour {
    pub fn enter() -> Self {
        Self { was_on: IS_ON.replace(true) }
    }

    #[inline(always)]
    pub fn is_on() -> bool {
        IS_ON.get()
    }
}

impl Drop for Detour {
    fn drop(&mut self) {
        IS_ON.set(self.was_on);
    }
}
