//! The traffic to one primary: its queue, its watchdog and its circuit breaker.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::queue::{Batch, Ops, Queue, ReplyTo, answer};
use super::watchdog::{STEPS, Watchdog};
use super::{L2Client, Op, Process, Reply};
use crate::jobs::Jobs;

const MAX_BATCHES_IN_FLIGHT: usize = 1_024;

/// A batch that carries this much may be late only because of the link.
const LARGE_TRANSFER: usize = 256 << 10;
/// With no reply for this long, its connection is taken for dead, although others work.
const LONGEST_TRANSFER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Shard {
    /// What it was when the session began. `None` if that is unknown, or the shard was away.
    pub replication_id: Option<String>,
    pub process: Option<Process>,
    pub(super) watchdog: Watchdog,
    pub(super) batches_in_flight: AtomicUsize,
    is_usable: AtomicBool,
    queue: Mutex<Queue>,
    has_work: Notify,
}

impl Shard {
    pub(super) fn usable(replication_id: Option<String>, process: Option<Process>) -> Self {
        Self { replication_id, process, is_usable: true.into(), ..Self::default() }
    }

    pub fn is_usable(&self) -> bool {
        self.is_usable.load(Ordering::Acquire)
    }

    pub(super) fn close_breaker(&self) {
        self.is_usable.store(true, Ordering::Release);
    }

    /// Also fails what is queued, so that those callers wait no longer.
    pub(super) fn open_breaker(&self) {
        self.is_usable.store(false, Ordering::Release);
        let queued = self.queue.lock().take();
        // Not under the lock: a dropped fill queues the release of its lease.
        drop(queued);
    }

    pub(super) fn enqueue(&self, ops: Ops, reply_to: ReplyTo) {
        let mut queue = self.queue.lock();
        if self.is_usable() && !queue.is_full() {
            let was_empty = queue.is_empty();
            queue.push(ops, reply_to);
            drop(queue);
            if was_empty {
                self.has_work.notify_one();
            }
        }
    }

    /// Sends what queues up, and watches for silence. It runs until it is dropped.
    pub(super) async fn work(&self, client: &L2Client) {
        tokio::join!(self.send_batches(client), self.watch(client));
    }

    async fn send_batches(&self, client: &L2Client) {
        let mut in_flight = FuturesUnordered::new();
        loop {
            let count = in_flight.len();
            self.batches_in_flight.store(count, Ordering::Relaxed);
            let gathered = async {
                while self.queue.lock().is_empty() {
                    self.has_work.notified().await;
                }
                client.gather(count).await;
            };
            tokio::select! {
                biased;
                Some(()) = in_flight.next() => {}
                () = gathered, if count < MAX_BATCHES_IN_FLIGHT => {
                    let batches = self.queue.lock().take();
                    in_flight.extend(batches.into_iter().map(|batch| self.run_batch(client, batch)));
                }
            }
        }
    }

    async fn run_batch(&self, client: &L2Client, Batch { ops, mut requests, .. }: Batch) {
        let ops = Arc::new(ops);
        let Ok(replies) = self.watchdog.watch(Some(ops.clone()), client.session.run(&ops)).await
        else {
            return;
        };
        if let Some(Reply::Failed(error)) = replies.iter().find(|reply| reply.is_failure()) {
            client.note_error(error);
        }
        answer(&mut requests, replies);
        if let Some(mut ops) = Arc::into_inner(ops) {
            ops.clear();
            self.queue.lock().recycle(ops, requests);
        }
    }

    async fn watch(&self, client: &L2Client) {
        let step = client.timeout / STEPS;
        let mut jobs = Jobs::default();
        loop {
            self.watchdog.wait_for_requests().await;
            jobs.work_for(step).await;
            let silent_steps = self.watchdog.step();
            if silent_steps >= STEPS {
                self.open_breaker();
            } else if step * (silent_steps - 1) > client.clock.round_trip() {
                let following = timeout(LONGEST_TRANSFER, self.follow_transfer(client));
                jobs.start("transfer", Duration::ZERO, following);
            }
        }
    }

    /// Nothing shows that a reply is arriving until it is whole. So a second connection asks how
    /// large these values are. If they explain the silence, each answer there counts as progress.
    async fn follow_transfer(&self, client: &L2Client) {
        let Some((number, ops)) = self.watchdog.take_oldest() else { return };
        let keys = Vec::from_iter(ops.iter().map(|op| op.key().clone()));
        let sent: usize = ops.iter().map(Op::bytes).sum();
        let Ok(stored) = client.session.stored_bytes(&keys).await else { return };
        while sent + stored >= LARGE_TRANSFER && self.watchdog.is_waiting_for(number) {
            self.watchdog.note_answer(0);
            sleep(client.timeout / STEPS).await;
            if client.session.stored_bytes(&keys[..1]).await.is_err() {
                return;
            }
        }
    }
}
