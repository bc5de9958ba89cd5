//! The L2 client: batching, the deadline, the circuit breaker and the
//! limit on the queue.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Op, Reply, Session, StoreClock, StoreError};
use crate::stats::Throttle;

/// This many batches leave at once, so that Redis works on one while we read another. With
/// more away, requests first gather for `GATHER`, which keeps batches large.
pub(super) const BATCH_WORKERS: usize = 4;
const GATHER: Duration = Duration::from_millis(1);
const MAX_BATCHES: usize = 1_024;
/// A batch is closed at this weight, about 180 reads or 35 fills of 1 KB. With heavier ones,
/// Redis and this process take turns to wait.
const BATCH_BYTES: usize = 48 << 10;

/// A larger request goes in pieces, each with its own deadline.
const REQUEST_OPS: usize = 1_000;
const REQUEST_BYTES: usize = 1 << 20;

/// Past this, callers go to their loaders and do not queue.
const QUEUE_BYTES: usize = 64 << 20;
const OP_OVERHEAD: usize = 256;

/// A deadline is counted in this many steps, so that a stall of this process uses up only one.
const DEADLINE_STEPS: u32 = 4;

const DISTANT: Duration = Duration::from_micros(500);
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
    /// How many requests have been queued so far, which numbers them.
    count: u64,
}

/// Requests that go to L2 together.
#[derive(Default)]
struct Batch {
    ops: Vec<Op>,
    /// For each request, how many operations it has and who waits for them.
    callers: Vec<(usize, ReplyTo)>,
    first_number: u64,
}

pub(crate) struct L2Client {
    pub session: Box<dyn Session>,
    pub clock: StoreClock,
    /// The runtime of its workers.
    pub runtime: Handle,
    timeout: Duration,
    is_usable: AtomicBool,
    /// Tells the heartbeat that a caller has opened the breaker.
    pub(super) tripped: Notify,
    queue: Mutex<Queue>,
    has_work: Notify,
    has_backlog: Notify,
    batches_away: AtomicUsize,
    batches_answered: AtomicU64,
    /// The number of the first request in the latest batch that L2 has answered.
    last_answered: AtomicU64,
    slow_warning: Throttle,
    error_warning: Throttle,
}

impl L2Client {
    pub(super) fn new(
        session: Box<dyn Session>,
        clock: StoreClock,
        timeout: Duration,
    ) -> Arc<Self> {
        let (tripped, queue, has_work, has_backlog, slow_warning, error_warning) =
            Default::default();
        let (batches_away, batches_answered, last_answered) = Default::default();
        let is_usable = true.into();
        Arc::new(Self {
            session,
            clock,
            runtime: Handle::current(),
            timeout,
            is_usable,
            tripped,
            queue,
            has_work,
            has_backlog,
            batches_away,
            batches_answered,
            last_answered,
            slow_warning,
            error_warning,
        })
    }

    pub fn is_usable(&self) -> bool {
        self.is_usable.load(Ordering::Acquire)
    }

    /// Whether a round trip costs much more than some extra work for Redis would.
    pub fn is_distant_and_idle(&self) -> bool {
        self.clock.round_trip() >= DISTANT
            && self.batches_away.load(Ordering::Relaxed) < BATCH_WORKERS
    }

    pub(super) fn close_breaker(&self) {
        self.is_usable.store(true, Ordering::Release);
    }

    /// Also fails what is queued, so that those callers wait no longer.
    fn open_breaker(&self) {
        self.is_usable.store(false, Ordering::Release);
        let mut queue = self.queue.lock();
        (queue.requests, queue.bytes) = Default::default();
    }

    pub async fn run(&self, mut ops: Ops) -> Result<Replies, Unavailable> {
        let mut replies = Replies::new();
        while !ops.is_empty() {
            let (sender, receiver) = oneshot::channel();
            let number = self.enqueue(next_piece(&mut ops), Some(sender));
            replies.extend(self.wait_in_turn(number, receiver).await?.map_err(|_| Unavailable)?);
        }
        Ok(replies)
    }

    /// Runs `ops` if it can, and does not say how it went.
    pub fn send(&self, mut ops: Ops) {
        while !ops.is_empty() {
            self.enqueue(next_piece(&mut ops), None);
        }
    }

    /// For a request that does not go through the queue.
    pub async fn with_deadline<T>(&self, work: impl Future<Output = T>) -> Result<T, Unavailable> {
        self.wait_in_turn(0, work).await
    }

    /// The timeout starts anew whenever L2 answers a request from before `number`: it is then
    /// busy, not away. If it has answered nothing at all, the breaker opens.
    async fn wait_in_turn<T>(
        &self,
        number: u64,
        work: impl Future<Output = T>,
    ) -> Result<T, Unavailable> {
        let (mut work, mut steps) = (pin!(work), 0);
        let mut answered = self.batches_answered.load(Ordering::Relaxed);
        while steps < DEADLINE_STEPS {
            if let Ok(answer) = timeout(self.timeout / DEADLINE_STEPS, &mut work).await {
                return Ok(answer);
            }
            let answered_now = self.batches_answered.load(Ordering::Relaxed);
            if answered_now != answered && self.last_answered.load(Ordering::Relaxed) < number {
                (answered, steps) = (answered_now, 0);
            }
            steps += 1;
        }
        if answered == self.batches_answered.load(Ordering::Relaxed) {
            self.open_breaker();
            self.tripped.notify_one();
        }
        Err(Unavailable)
    }

    /// Gives the request's number. One that cannot be queued is dropped, which its caller sees
    /// as a failure.
    fn enqueue(&self, ops: Ops, reply_to: ReplyTo) -> u64 {
        let mut queue = self.queue.lock();
        if self.is_usable() && queue.bytes <= QUEUE_BYTES {
            queue.bytes += weight(&ops);
            queue.requests.push_back((ops, reply_to));
            queue.count += 1;
            if queue.requests.len() == 1 {
                self.wake_a_worker();
            }
        }
        queue.count
    }

    fn wake_a_worker(&self) {
        self.has_work.notify_one();
        if self.batches_away.load(Ordering::Relaxed) >= BATCH_WORKERS {
            self.has_backlog.notify_one();
        }
    }

    /// Sends whatever has queued up, with no timer to wait for more. It runs until it is aborted.
    pub(super) async fn batch_worker(self: Arc<Self>) {
        loop {
            match self.take_batch() {
                Some(batch) => self.run_batch(batch).await,
                None => self.has_work.notified().await,
            }
        }
    }

    /// Sends what has queued up behind the batch workers, so that no request waits for another's
    /// round trip. It runs until it is aborted.
    pub(super) async fn backlog_worker(self: Arc<Self>) {
        let mut away = JoinSet::new();
        loop {
            self.has_backlog.notified().await;
            sleep(GATHER).await;
            while let Some(batch) = self.take_batch() {
                while away.try_join_next().is_some() {}
                if away.len() >= MAX_BATCHES {
                    away.join_next().await;
                }
                let client = self.clone();
                away.spawn(async move { client.run_batch(batch).await });
            }
        }
    }

    fn take_batch(&self) -> Option<Batch> {
        let (mut queue, mut bytes) = (self.queue.lock(), 0);
        let first_number = queue.count + 1 - queue.requests.len() as u64;
        let mut batch = Batch { first_number, ..Batch::default() };
        while (bytes < BATCH_BYTES || batch.ops.is_empty())
            && let Some((ops, reply_to)) = queue.requests.pop_front()
        {
            bytes += weight(&ops);
            // Sending reads that nobody waits for would keep an overloaded L2 from catching up.
            let is_abandoned = reply_to.as_ref().is_some_and(oneshot::Sender::is_closed);
            if !is_abandoned || !ops.iter().all(|op| matches!(op, Op::Get(_) | Op::Peek(_))) {
                batch.callers.push((ops.len(), reply_to));
                batch.ops.extend(ops);
            }
        }
        queue.bytes -= bytes;
        self.batches_away.fetch_add((!batch.ops.is_empty()).into(), Ordering::Relaxed);
        if !queue.requests.is_empty() {
            self.wake_a_worker();
        }
        Some(batch).filter(|batch| !batch.ops.is_empty())
    }

    async fn run_batch(&self, Batch { ops, callers, first_number }: Batch) {
        let replies = self.session.run(ops).await;
        self.last_answered.store(first_number, Ordering::Relaxed);
        self.batches_answered.fetch_add(1, Ordering::Relaxed);
        self.batches_away.fetch_sub(1, Ordering::Relaxed);
        if let Some(Reply::Failed(error)) = replies.iter().find(|r| matches!(r, Reply::Failed(_))) {
            self.warn_of(error);
        }
        let mut replies = replies.into_iter();
        for (count, reply_to) in callers {
            let theirs = replies.by_ref().take(count).collect();
            let _ = reply_to.map(|caller| caller.send(theirs));
        }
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
