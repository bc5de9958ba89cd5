//! The L2 client: batching, the deadline, the circuit breaker and the
//! limit on the queue.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout};

use super::{Op, Reply, Session, StoreClock, StoreError};
use crate::stats::Throttle;

/// Batches that may be in flight at once, so that Redis works on one while we read another.
pub(super) const BATCH_WORKERS: usize = 4;
/// A batch is closed at this weight, about 180 reads or 35 fills of 1 KB. With heavier ones,
/// Redis and this process take turns to wait.
const BATCH_BYTES: usize = 48 << 10;

/// A larger request goes in pieces, each with its own deadline.
const REQUEST_OPS: usize = 1_000;
const REQUEST_BYTES: usize = 1 << 20;

/// Past this, callers go to their loaders and do not queue.
const QUEUE_BYTES: usize = 64 << 20;
const OP_OVERHEAD: usize = 256;

const SLOW: Duration = Duration::from_millis(50);

pub(crate) type Ops = SmallVec<[Op; 1]>;
pub(crate) type Replies = SmallVec<[Reply; 1]>;

/// L2 gave no answer in time.
#[derive(Debug)]
pub(crate) struct Unavailable;

/// Holds the client of the current session, if there is one.
pub(crate) struct ClientSlot {
    pub timeout: Duration,
    current: RwLock<Option<Arc<L2Client>>>,
}

impl ClientSlot {
    pub fn new(timeout: Duration) -> Arc<Self> {
        Arc::new(Self { timeout, current: RwLock::default() })
    }

    /// `None` while the breaker is open. A call keeps one client, so it cannot span a failover.
    pub fn client(&self) -> Option<Arc<L2Client>> {
        self.current.read().as_ref().filter(|client| client.is_usable()).cloned()
    }

    /// Whether notices are arriving.
    pub fn is_subscribed(&self) -> bool {
        self.current.read().is_some()
    }

    pub(super) fn set(&self, client: Option<Arc<L2Client>>) {
        std::mem::replace(&mut *self.current.write(), client).inspect(|old| old.open_breaker());
    }
}

type ReplyTo = Option<oneshot::Sender<Replies>>;

#[derive(Default)]
struct Queue {
    requests: VecDeque<(Ops, ReplyTo)>,
    bytes: usize,
}

pub(crate) struct L2Client {
    pub session: Box<dyn Session>,
    pub clock: StoreClock,
    timeout: Duration,
    is_usable: AtomicBool,
    /// Tells the heartbeat that a caller has opened the breaker.
    pub(super) tripped: Notify,
    queue: Mutex<Queue>,
    has_work: Notify,
    batches_answered: AtomicU64,
    slow_warning: Throttle,
    error_warning: Throttle,
}

impl L2Client {
    pub(super) fn new(
        session: Box<dyn Session>,
        clock: StoreClock,
        timeout: Duration,
    ) -> Arc<Self> {
        let (tripped, queue, has_work, batches_answered, slow_warning, error_warning) =
            Default::default();
        let is_usable = true.into();
        Arc::new(Self {
            session,
            clock,
            timeout,
            is_usable,
            tripped,
            queue,
            has_work,
            batches_answered,
            slow_warning,
            error_warning,
        })
    }

    pub fn is_usable(&self) -> bool {
        self.is_usable.load(Ordering::Acquire)
    }

    pub(super) fn close_breaker(&self) {
        self.is_usable.store(true, Ordering::Release);
    }

    /// Also fails what is queued, so that those callers wait no longer.
    fn open_breaker(&self) {
        self.is_usable.store(false, Ordering::Release);
        drop(std::mem::take(&mut *self.queue.lock()));
    }

    pub async fn run(&self, mut ops: Ops) -> Result<Replies, Unavailable> {
        let mut replies = Replies::new();
        while !ops.is_empty() {
            let (sender, receiver) = oneshot::channel();
            self.enqueue(next_piece(&mut ops), Some(sender));
            replies.extend(self.with_deadline(receiver).await?.map_err(|_| Unavailable)?);
        }
        Ok(replies)
    }

    /// Runs `ops` if it can, and does not say how it went.
    pub fn send(&self, mut ops: Ops) {
        while !ops.is_empty() {
            self.enqueue(next_piece(&mut ops), None);
        }
    }

    /// Missing the deadline opens the breaker, unless L2 is merely busy with other requests, or
    /// it was this process that stood still.
    pub async fn with_deadline<T>(&self, work: impl Future<Output = T>) -> Result<T, Unavailable> {
        let (started, answered) = (Instant::now(), self.batches_answered.load(Ordering::Relaxed));
        timeout(self.timeout, work).await.map_err(|_| {
            let we_stalled = started.elapsed() > self.timeout * 5 / 4;
            if !we_stalled && answered == self.batches_answered.load(Ordering::Relaxed) {
                self.open_breaker();
                self.tripped.notify_one();
            }
            Unavailable
        })
    }

    /// A request that cannot be queued is dropped, which its caller sees as a failure.
    fn enqueue(&self, ops: Ops, reply_to: ReplyTo) {
        let mut queue = self.queue.lock();
        if self.is_usable() && queue.bytes <= QUEUE_BYTES {
            queue.bytes += weight(&ops);
            queue.requests.push_back((ops, reply_to));
            if queue.requests.len() == 1 {
                self.has_work.notify_one();
            }
        }
    }

    /// Sends whatever has queued up, with no timer to wait for more. It runs until it is aborted.
    pub(super) async fn batch_worker(self: Arc<Self>) {
        let mut callers = Vec::new();
        loop {
            let ops = self.take_batch(&mut callers);
            if ops.is_empty() {
                self.has_work.notified().await;
                continue;
            }
            let mut replies = self.run_now(ops).await.into_iter();
            for (count, reply_to) in callers.drain(..) {
                let theirs = replies.by_ref().take(count).collect();
                let _ = reply_to.map(|caller| caller.send(theirs));
            }
        }
    }

    fn take_batch(&self, callers: &mut Vec<(usize, ReplyTo)>) -> Vec<Op> {
        let (mut queue, mut batch, mut bytes) = (self.queue.lock(), Vec::new(), 0);
        while (bytes < BATCH_BYTES || batch.is_empty())
            && let Some((ops, reply_to)) = queue.requests.pop_front()
        {
            bytes += weight(&ops);
            // Sending reads that nobody waits for would keep an overloaded L2 from catching up.
            let is_abandoned = reply_to.as_ref().is_some_and(oneshot::Sender::is_closed);
            if !is_abandoned || !ops.iter().all(|op| matches!(op, Op::Get(_) | Op::Peek(_))) {
                callers.push((ops.len(), reply_to));
                batch.extend(ops);
            }
        }
        queue.bytes -= bytes;
        if !queue.requests.is_empty() {
            self.has_work.notify_one();
        }
        batch
    }

    async fn run_now(&self, ops: Vec<Op>) -> Vec<Reply> {
        let replies = self.session.run(ops).await;
        self.batches_answered.fetch_add(1, Ordering::Relaxed);
        if let Some(Reply::Failed(error)) = replies.iter().find(|r| matches!(r, Reply::Failed(_))) {
            self.warn_of(error);
        }
        replies
    }

    pub fn warn_if_slow(&self, took: Duration) {
        if took > SLOW && self.slow_warning.allows() {
            tracing::warn!(?took, "a Redis request was slow");
        }
    }

    pub fn warn_of(&self, error: &StoreError) {
        if self.error_warning.allows() {
            tracing::warn!(cause = error.summary, "a Redis command failed");
        }
    }
}

fn weight(ops: &Ops) -> usize {
    ops.iter().map(|op| op.bytes() + OP_OVERHEAD).sum()
}

fn next_piece(ops: &mut Ops) -> Ops {
    let mut bytes = 0;
    let fits = |op: &&Op| {
        let had_room = bytes < REQUEST_BYTES;
        bytes += op.bytes();
        had_room
    };
    let count = ops.iter().take(REQUEST_OPS).take_while(fits).count();
    ops.drain(..count).collect()
}
