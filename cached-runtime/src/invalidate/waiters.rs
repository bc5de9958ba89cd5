//! The callers who wait for one lane of the journal to be confirmed.

use std::collections::VecDeque;

use tokio::sync::oneshot;
use tokio::time::Instant;

/// Dropping one wakes its caller, who then looks at the journal again.
pub(super) type Waker = oneshot::Sender<()>;

#[derive(Default)]
pub(super) struct Waiters {
    /// With the number that each waits for, roughly in order.
    queue: VecDeque<(u64, Waker)>,
    /// When delivery last got on.
    pub progressed: Option<Instant>,
}

impl Waiters {
    pub fn add(&mut self, number: u64) -> oneshot::Receiver<()> {
        drop(self.up_to(0));
        let (waker, woken) = oneshot::channel();
        self.queue.push_back((number, waker));
        woken
    }

    /// Takes those whose turn has come, and those before them who have given up.
    pub fn up_to(&mut self, confirmed: u64) -> Vec<Waker> {
        let is_over = |(number, waker): &&(u64, Waker)| *number <= confirmed || waker.is_closed();
        let count = self.queue.iter().take_while(is_over).count();
        self.queue.drain(..count).map(|(_, waker)| waker).collect()
    }
}
