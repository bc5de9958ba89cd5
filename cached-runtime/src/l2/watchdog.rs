//! One timer for all the requests to a shard.
//!
//! The timeout measures silence. It starts anew for a request whenever L2 answers an earlier one,
//! since L2 is then busy and not away.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::{Op, Unavailable};

/// A timeout is counted in this many steps, so that a stall of this process uses up only one.
pub(super) const STEPS: u32 = 8;

#[derive(Default)]
pub(super) struct Watchdog {
    state: Mutex<State>,
    has_requests: Notify,
}

#[derive(Default)]
struct State {
    /// The unanswered requests, numbered in the order in which they were sent.
    requests: BTreeMap<u64, Request>,
    last_number: u64,
    /// The lowest number that has been answered since the last step.
    answered: Option<u64>,
    silent_steps: u32,
}

struct Request {
    steps: u32,
    ops: Option<Arc<Vec<Op>>>,
    /// Dropping it fails the request.
    waiter: oneshot::Sender<()>,
}

impl Watchdog {
    /// Gives `work` a deadline. `ops` are what it sends, if they could be large.
    pub async fn watch<T>(
        &self,
        ops: Option<Arc<Vec<Op>>>,
        work: impl Future<Output = T>,
    ) -> Result<T, Unavailable> {
        let (waiter, given_up) = oneshot::channel();
        let number = {
            let mut state = self.state.lock();
            state.last_number += 1;
            let number = state.last_number;
            state.requests.insert(number, Request { steps: 0, ops, waiter });
            number
        };
        self.has_requests.notify_one();
        tokio::select! {
            biased;
            answer = work => {
                self.note_answer(number);
                Ok(answer)
            }
            _ = given_up => Err(Unavailable),
        }
    }

    /// With a `number` of zero, it restarts the timeout of every request.
    pub fn note_answer(&self, number: u64) {
        let mut state = self.state.lock();
        state.requests.remove(&number);
        state.answered = Some(state.answered.map_or(number, |other| other.min(number)));
    }

    pub async fn wait_for_requests(&self) {
        while self.state.lock().requests.is_empty() {
            self.state.lock().silent_steps = 0;
            self.has_requests.notified().await;
        }
    }

    /// Fails the requests that have waited for too long. Gives for how many steps nothing at all
    /// has been answered. At [`STEPS`], every request has failed.
    pub fn step(&self) -> u32 {
        let state = &mut *self.state.lock();
        let answered = state.answered.take();
        if answered.is_some() {
            state.silent_steps = 0;
        }
        state.silent_steps += 1;
        state.requests.retain(|number, request| {
            if answered.is_some_and(|answered| answered < *number) {
                request.steps = 0;
            }
            request.steps += 1;
            request.steps < STEPS && state.silent_steps < STEPS && !request.waiter.is_closed()
        });
        state.silent_steps
    }

    /// The number and the operations of the oldest request, but only once.
    pub fn take_oldest(&self) -> Option<(u64, Arc<Vec<Op>>)> {
        let mut state = self.state.lock();
        let mut oldest = state.requests.first_entry()?;
        Some((*oldest.key(), oldest.get_mut().ops.take()?))
    }

    pub fn is_waiting_for(&self, number: u64) -> bool {
        self.state.lock().requests.contains_key(&number)
    }
}
