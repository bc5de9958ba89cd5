//! The callers who wait for one lane of the journal to be confirmed.

use std::collections::VecDeque;

use tokio::sync::oneshot;

/// Dropping one wakes its caller, who then looks at the journal again.
pub(super) type Waker = oneshot::Sender<()>;

/// In the order of the numbers that they wait for.
#[derive(Default)]
pub(super) struct Waiters(VecDeque<(u64, Waker)>);

impl Waiters {
    pub fn add(&mut self, number: u64) -> oneshot::Receiver<()> {
        // While delivery is stuck, nothing else removes those who have given up.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|(_, waker)| !waker.is_closed());
            self.0.reserve(self.0.len());
        }
        let (waker, woken) = oneshot::channel();
        self.0.insert(self.count_up_to(number), (number, waker));
        woken
    }

    pub fn take_up_to(&mut self, number: u64) -> Vec<Waker> {
        self.0.drain(..self.count_up_to(number)).map(|(_, waker)| waker).collect()
    }

    fn count_up_to(&self, number: u64) -> usize {
        self.0.partition_point(|(awaited, _)| *awaited <= number)
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError::{Closed, Empty};

    use super::*;

    #[test]
    fn nobody_waits_behind_a_later_number_and_leavers_are_forgotten() {
        let mut waiters = Waiters::default();
        let (mut late, mut early) = (waiters.add(9), waiters.add(1));
        (10..1_000).for_each(|number| drop(waiters.add(number)));
        drop(waiters.take_up_to(1));
        assert_eq!((early.try_recv(), late.try_recv()), (Err(Closed), Err(Empty)));
        assert!(waiters.0.len() < 10);
    }
}
