//! What stands between callers and a session: batching, the deadline, the breaker and the
//! queue's limit.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::Either;
use futures_util::{FutureExt, TryFutureExt};
use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout_at};

use super::{Op, Reply, Session, StoreClock, StoreError};
use crate::stats::Throttle;

/// Batches that may be away at once, so that Redis works on one while we read another.
const BATCHES_AWAY: usize = 4;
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
type Replies = SmallVec<[Reply; 1]>;

/// L2 gave no answer in time.
#[derive(Debug)]
pub(crate) struct Unavailable;

/// Holds the current line, if there is one.
pub(crate) struct Link {
    pub timeout: Duration,
    current: RwLock<Option<Arc<Line>>>,
}

impl Link {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, current: RwLock::default() }
    }

    /// The line, unless its breaker is open. A call keeps to one line, and so to one history.
    pub fn line(&self) -> Option<Arc<Line>> {
        self.current.read().as_ref().filter(|line| line.is_usable()).cloned()
    }

    pub fn set(&self, line: Option<Arc<Line>>) {
        if let Some(old) = std::mem::replace(&mut *self.current.write(), line) {
            old.open_breaker();
        }
    }
}

struct Request {
    ops: Ops,
    bytes: usize,
    replies: Option<oneshot::Sender<Replies>>,
}

impl Request {
    /// Sending these would keep an overloaded store from ever catching up.
    fn is_abandoned_read(&self) -> bool {
        self.replies.as_ref().is_some_and(oneshot::Sender::is_closed)
            && self.ops.iter().all(|op| matches!(op, Op::Get(_) | Op::Peek(_)))
    }
}

#[derive(Default)]
struct Queue {
    requests: VecDeque<Request>,
    bytes: usize,
}

/// Counts one caller for as long as it waits.
struct Waiting<'a> {
    callers: &'a AtomicUsize,
    is_alone: bool,
}

impl<'a> Waiting<'a> {
    fn among(callers: &'a AtomicUsize) -> Self {
        Self { is_alone: callers.fetch_add(1, Ordering::Relaxed) == 0, callers }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.callers.fetch_sub(1, Ordering::Relaxed);
    }
}

pub(crate) struct Line {
    pub session: Box<dyn Session>,
    timeout: Duration,
    usable: AtomicBool,
    /// Tells the heartbeat that a caller has opened the breaker.
    pub tripped: Notify,
    callers: AtomicUsize,
    queue: Mutex<Queue>,
    work: Notify,
    batches_answered: AtomicU64,
    pub clock: StoreClock,
    slow_warning: Throttle,
    error_warning: Throttle,
}

impl Line {
    pub fn new(session: Box<dyn Session>, clock: StoreClock, timeout: Duration) -> Arc<Self> {
        Arc::new(Self {
            session,
            timeout,
            usable: AtomicBool::new(true),
            tripped: Notify::new(),
            callers: AtomicUsize::new(0),
            queue: Mutex::default(),
            work: Notify::new(),
            batches_answered: AtomicU64::new(0),
            clock,
            slow_warning: Throttle::default(),
            error_warning: Throttle::default(),
        })
    }

    pub fn is_usable(&self) -> bool {
        self.usable.load(Ordering::Acquire)
    }

    pub fn close_breaker(&self) {
        self.usable.store(true, Ordering::Release);
    }

    /// Also fails what is queued, so that those callers wait no longer.
    pub fn open_breaker(&self) {
        self.usable.store(false, Ordering::Release);
        drop(std::mem::take(&mut *self.queue.lock()));
    }

    /// Starts at once, with the deadline counted from `asked`. This path has no `async fn`,
    /// each of which would keep room for `ops` in the future of every miss.
    pub fn run(
        &self,
        mut ops: Ops,
        asked: Instant,
    ) -> impl Future<Output = Result<Replies, Unavailable>> {
        let piece = next_piece(&mut ops);
        if ops.is_empty() && !piece.is_empty() {
            Either::Left(self.run_piece(piece, asked))
        } else {
            Either::Right(Box::pin(self.run_pieces(piece, ops)))
        }
    }

    async fn run_pieces(&self, mut piece: Ops, mut rest: Ops) -> Result<Replies, Unavailable> {
        let mut replies = Replies::new();
        while !piece.is_empty() {
            replies.extend(self.run_piece(piece, Instant::now()).await?);
            piece = next_piece(&mut rest);
        }
        Ok(replies)
    }

    fn run_piece(
        &self,
        ops: Ops,
        asked: Instant,
    ) -> impl Future<Output = Result<Replies, Unavailable>> {
        let waiting = Waiting::among(&self.callers);
        // A lone caller has nothing to merge with, and saves two hops between tasks.
        let request = if waiting.is_alone && self.is_usable() {
            let replies = self.session.run(ops.into_vec());
            Either::Left(replies.map(|replies| Ok(self.noted(replies).into())))
        } else {
            let (sender, receiver) = oneshot::channel();
            // A refusal drops the sender.
            let _ = self.enqueue(ops, Some(sender));
            Either::Right(receiver)
        };
        self.in_time_from(asked, request).map(move |answer| {
            drop(waiting);
            answer?.map_err(|_| Unavailable)
        })
    }

    /// Runs `ops` if it can, and does not say how it went.
    pub fn send(&self, mut ops: Ops) {
        while !ops.is_empty() && self.enqueue(next_piece(&mut ops), None).is_ok() {}
    }

    /// Puts the deadline on `work`. A miss opens the breaker, unless the store is merely busy
    /// with others, or it was this process that stood still.
    pub async fn in_time<T>(&self, work: impl Future<Output = T>) -> Result<T, Unavailable> {
        self.in_time_from(Instant::now(), work).await
    }

    fn in_time_from<T>(
        &self,
        started: Instant,
        work: impl Future<Output = T>,
    ) -> impl Future<Output = Result<T, Unavailable>> {
        let answered = self.batches_answered.load(Ordering::Relaxed);
        timeout_at(started + self.timeout, work).map_err(move |_| {
            let we_stalled = started.elapsed() > self.timeout * 5 / 4;
            if !we_stalled && answered == self.batches_answered.load(Ordering::Relaxed) {
                self.open_breaker();
                self.tripped.notify_one();
            }
            Unavailable
        })
    }

    fn enqueue(
        &self,
        ops: Ops,
        replies: Option<oneshot::Sender<Replies>>,
    ) -> Result<(), Unavailable> {
        let bytes = ops.iter().map(|op| op.bytes() + OP_OVERHEAD).sum();
        let mut queue = self.queue.lock();
        if !self.is_usable() || queue.bytes > QUEUE_BYTES {
            return Err(Unavailable);
        }
        queue.bytes += bytes;
        queue.requests.push_back(Request { ops, bytes, replies });
        let is_first = queue.requests.len() == 1;
        drop(queue);
        if is_first {
            self.work.notify_one();
        }
        Ok(())
    }

    /// The tasks that carry the queue to the store. They run until they are aborted.
    pub fn carriers(self: &Arc<Self>) -> impl Iterator<Item = impl Future<Output = ()> + use<>> {
        (0..BATCHES_AWAY).map(|_| Arc::clone(self).carry())
    }

    async fn carry(self: Arc<Self>) {
        let mut callers = Vec::new();
        loop {
            let ops = self.take_batch(&mut callers);
            if ops.is_empty() {
                self.work.notified().await;
                continue;
            }
            let mut replies = self.noted(self.session.run(ops).await).into_iter();
            for (count, caller) in callers.drain(..) {
                let theirs = replies.by_ref().take(count).collect();
                let _ = caller.map(|caller| caller.send(theirs));
            }
        }
    }

    /// Takes whatever has queued up, with no timer to wait for more.
    fn take_batch(&self, callers: &mut Vec<(usize, Option<oneshot::Sender<Replies>>)>) -> Vec<Op> {
        let mut queue = self.queue.lock();
        let (mut ops, mut bytes) =
            (Vec::with_capacity(queue.requests.len().min(BATCH_BYTES / OP_OVERHEAD)), 0);
        while bytes < BATCH_BYTES || ops.is_empty() {
            let Some(request) = queue.requests.pop_front() else { break };
            bytes += request.bytes;
            if !request.is_abandoned_read() {
                callers.push((request.ops.len(), request.replies));
                ops.extend(request.ops);
            }
        }
        queue.bytes -= bytes;
        if !queue.requests.is_empty() {
            self.work.notify_one();
        }
        ops
    }

    fn noted(&self, replies: Vec<Reply>) -> Vec<Reply> {
        self.batches_answered.fetch_add(1, Ordering::Relaxed);
        if let Some(Reply::Failed(error)) = replies.iter().find(|r| matches!(r, Reply::Failed(_))) {
            self.warn_of(error);
        }
        replies
    }

    pub fn note_latency(&self, took: Duration) {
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

fn next_piece(ops: &mut Ops) -> Ops {
    let mut bytes = 0;
    let fits = |op: &&Op| {
        let had_room = bytes < REQUEST_BYTES;
        bytes += op.bytes();
        had_room
    };
    match ops.iter().take(REQUEST_OPS).take_while(fits).count() {
        all if all == ops.len() => std::mem::take(ops),
        some => ops.drain(..some).collect(),
    }
}
