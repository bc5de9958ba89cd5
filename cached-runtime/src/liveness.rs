//! Finds a future that nobody polls, as happens to one in the buffer of a `buffered` stream.
//! Such a load would hold up all who wait for it, perhaps including its own task.

use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

pub(crate) const CHECK_EVERY: Duration = Duration::from_millis(100);

/// Checks are counted, not time, so that a stall of the whole process counts only once.
const UNANSWERED_CHECKS: u8 = 3;

#[derive(Default)]
enum State {
    /// It is being polled, or has ended.
    #[default]
    Running,
    Pending(Waker),
    /// When it was last checked, and how often since it was woken.
    Woken(Instant, u8),
}

#[derive(Default)]
pub(crate) struct Liveness(Mutex<State>);

impl Liveness {
    /// Every poll of the future goes through this.
    pub fn poll<T>(
        &self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        *self.0.lock() = State::Running;
        let result = poll(cx);
        if result.is_pending() {
            *self.0.lock() = State::Pending(cx.waker().clone());
        }
        result
    }

    /// Wakes the future. True once it has gone unpolled for several checks after that.
    pub fn is_parked(&self) -> bool {
        let now = Instant::now();
        let mut state = self.0.lock();
        match std::mem::take(&mut *state) {
            State::Running => {}
            State::Pending(waker) => {
                *state = State::Woken(now, 0);
                drop(state);
                waker.wake();
                return false;
            }
            State::Woken(at, checks) if now - at < CHECK_EVERY * 9 / 10 => {
                *state = State::Woken(at, checks)
            }
            State::Woken(_, checks) => *state = State::Woken(now, checks.saturating_add(1)),
        }
        matches!(*state, State::Woken(_, UNANSWERED_CHECKS..))
    }
}
