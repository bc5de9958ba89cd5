//! The L2 client: sending batches, the deadline and the circuit breaker.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use parking_lot::{Mutex, RwLock};
use tokio::runtime::Handle;
use tokio::sync::{Notify, SetOnce, oneshot};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep, timeout};

use super::queue::{Batch, Ops, Queue, Replies, ReplyTo, next_piece};
use super::{Activity, Op, Process, Reply, Session, StoreClock, StoreError};
use crate::stats::Throttle;

/// This many batches leave at once for a near shard, and for a distant one. With more away,
/// requests first gather for `GATHER`, which keeps batches large.
const AT_ONCE: [usize; 2] = [4, 16];
const GATHER: Duration = Duration::from_millis(1);
const MAX_BATCHES: usize = 1_024;

/// A batch that carries this much may be late only because of the link.
const LARGE_TRANSFER: usize = 256 << 10;
/// With no reply for this long, its connection is taken for dead, although others work.
const LONGEST_TRANSFER: Duration = Duration::from_secs(5);

/// A deadline is counted in this many steps, so that a stall of this process uses up only one.
const DEADLINE_STEPS: u32 = 4;

const DISTANT: Duration = Duration::from_micros(500);
const SLOW: Duration = Duration::from_millis(50);

/// L2 gave no answer in time.
#[derive(Debug)]
pub(crate) struct Unavailable;

/// Holds the client of the current session, if there is one.
pub(crate) struct ClientSlot {
    pub timeout: Duration,
    pub activity: Activity,
    current: RwLock<Option<Arc<L2Client>>>,
}

impl ClientSlot {
    pub fn new(timeout: Duration, activity: Activity) -> Arc<Self> {
        Arc::new(Self { timeout, activity, current: RwLock::default() })
    }

    /// `None` while every breaker is open. A call keeps one client, so it cannot span a failover.
    pub fn client(&self) -> Option<Arc<L2Client>> {
        self.current
            .read()
            .as_ref()
            .filter(|client| client.usable_shards().next().is_some())
            .cloned()
    }

    /// Whether notices are arriving.
    pub fn is_subscribed(&self) -> bool {
        self.current.read().is_some()
    }

    pub(super) fn set(&self, client: Option<Arc<L2Client>>) {
        *self.current.write() = client;
    }
}

/// The traffic to one primary.
#[derive(Default)]
pub(crate) struct Shard {
    /// What it was when the session began. `None` if that is unknown, or the shard was away.
    pub replication_id: Option<String>,
    pub process: Option<Process>,
    is_usable: AtomicBool,
    /// Tells the heartbeat that a caller has opened the breaker.
    pub(super) tripped: Notify,
    queue: Mutex<Queue>,
    has_work: Notify,
    batches_away: AtomicUsize,
    /// Counts the signs that L2 is working, such as answers.
    progress: AtomicU64,
    /// Since when a large transfer has stood in for answers.
    transfer_began: Mutex<Option<Instant>>,
    /// The number of the first request in the latest batch that L2 has answered.
    last_answered: AtomicU64,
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
        self.queue.lock().clear();
    }

    fn note_progress(&self, number: u64) {
        self.last_answered.store(number, Ordering::Relaxed);
        self.progress.fetch_add(1, Ordering::Relaxed);
    }

    /// Gives the request's number.
    fn enqueue(&self, ops: Ops, reply_to: ReplyTo) -> u64 {
        let mut queue = self.queue.lock();
        if self.is_usable() && queue.push(ops, reply_to) {
            self.has_work.notify_one();
        }
        queue.count
    }
}

pub(crate) struct L2Client {
    pub session: Box<dyn Session>,
    pub clock: StoreClock,
    /// The runtime of its workers.
    pub runtime: Handle,
    pub shards: Vec<Shard>,
    /// Set when L2 has refused a command for a reason that waiting will not mend.
    pub(super) refused: SetOnce<()>,
    timeout: Duration,
    slow_warning: Throttle,
    error_warning: Throttle,
}

impl L2Client {
    pub(super) fn new(
        session: Box<dyn Session>,
        shards: Vec<Shard>,
        clock: StoreClock,
        timeout: Duration,
    ) -> Arc<Self> {
        let (runtime, (refused, slow_warning, error_warning)) =
            (Handle::current(), Default::default());
        Arc::new(Self {
            session,
            clock,
            runtime,
            shards,
            refused,
            timeout,
            slow_warning,
            error_warning,
        })
    }

    pub fn usable_shards(&self) -> impl Iterator<Item = usize> {
        (0..self.shards.len()).filter(|shard| self.shards[*shard].is_usable())
    }

    pub fn is_whole(&self) -> bool {
        self.shards.iter().all(Shard::is_usable)
    }

    /// Whether the breaker of this key's shard is closed.
    pub fn serves(&self, key: &str) -> bool {
        self.is_whole() || self.shards[self.session.shard_of(key)].is_usable()
    }

    fn is_distant(&self) -> bool {
        self.clock.round_trip() >= DISTANT
    }

    /// Whether a round trip costs much more than some extra work for Redis would.
    pub fn is_distant_and_idle(&self) -> bool {
        let is_idle = |shard: &Shard| shard.batches_away.load(Ordering::Relaxed) < AT_ONCE[1];
        self.is_distant() && self.shards.iter().all(is_idle)
    }

    /// Lets more requests join the next batch, if `away` batches are many.
    pub async fn gather(&self, away: usize) {
        if away >= AT_ONCE[usize::from(self.is_distant())] {
            sleep(GATHER).await;
        } else if away > 1 {
            // Callers that are ready to run go first.
            yield_now().await;
        }
    }

    pub async fn run(&self, ops: Ops) -> Replies {
        if self.session.is_in_process() {
            return self.session.run(&ops).await.into();
        }
        if ops.len() == 1 || self.shards.len() == 1 {
            let shard = ops.first().map_or(0, |op| self.session.shard_of(op.key()));
            return self.run_on(&self.shards[shard], ops).await;
        }
        let (places, parts) = self.split(ops);
        let running = self.shards.iter().zip(parts).map(|(shard, ops)| self.run_on(shard, ops));
        let parts = Box::pin(join_all(running)).await;
        let mut parts = Vec::from_iter(parts.into_iter().map(Replies::into_iter));
        places.into_iter().filter_map(|place| parts[place].next()).collect()
    }

    pub async fn run_one(&self, op: Op) -> Reply {
        self.run([op].into()).await.remove(0)
    }

    /// Runs `ops` if it can, and does not say how it went.
    pub fn send(&self, ops: Ops) {
        for (shard, mut ops) in self.shards.iter().zip(self.split(ops).1) {
            while !ops.is_empty() {
                shard.enqueue(next_piece(&mut ops), None);
            }
        }
    }

    /// Each operation's shard, and each shard's operations.
    fn split(&self, ops: Ops) -> (Vec<usize>, Vec<Ops>) {
        let places = Vec::from_iter(ops.iter().map(|op| self.session.shard_of(op.key())));
        let mut parts = vec![Ops::new(); self.shards.len()];
        places.iter().zip(ops).for_each(|(place, op)| parts[*place].push(op));
        (places, parts)
    }

    async fn run_on(&self, shard: &Shard, mut ops: Ops) -> Replies {
        let (mut replies, count) = (Replies::new(), ops.len());
        while !ops.is_empty() {
            let (sender, receiver) = oneshot::channel();
            let number = shard.enqueue(next_piece(&mut ops), Some(sender));
            let Ok(Ok(answer)) = self.wait_in_turn(shard, number, receiver).await else { break };
            replies.extend(answer);
        }
        replies.resize(count, Reply::Unanswered);
        replies
    }

    /// For a request that does not go through the queue.
    pub(super) async fn with_deadline<T>(
        &self,
        shard: usize,
        work: impl Future<Output = T>,
    ) -> Result<T, Unavailable> {
        let (shard, number) = (&self.shards[shard], self.shards[shard].queue.lock().count);
        self.wait_in_turn(shard, number + 1, work).await
    }

    /// The same, if the breaker is closed. An error reply is logged.
    pub async fn request<T>(
        &self,
        shard: usize,
        work: impl Future<Output = Result<T, StoreError>>,
    ) -> Option<T> {
        let (state, number) = (&self.shards[shard], self.shards[shard].queue.lock().count);
        state.is_usable().then_some(())?;
        let answer = self.with_deadline(shard, work).await.ok()?;
        state.note_progress(number);
        answer.inspect_err(|error| self.note_error(error)).ok()
    }

    /// The timeout starts anew whenever L2 works on a request from before `number`: it is then
    /// busy, not away. If it has shown no progress at all, the breaker opens.
    async fn wait_in_turn<T>(
        &self,
        shard: &Shard,
        number: u64,
        work: impl Future<Output = T>,
    ) -> Result<T, Unavailable> {
        let progress = || shard.progress.load(Ordering::Relaxed);
        let (mut work, mut steps, mut seen) = (pin!(work), 0, progress());
        while steps < DEADLINE_STEPS {
            if let Ok(answer) = timeout(self.timeout / DEADLINE_STEPS, &mut work).await {
                return Ok(answer);
            }
            if progress() != seen && shard.last_answered.load(Ordering::Relaxed) < number {
                (seen, steps) = (progress(), 0);
            }
            steps += 1;
        }
        if seen == progress() {
            shard.open_breaker();
            shard.tripped.notify_one();
        }
        Err(Unavailable)
    }

    /// Sends what queues up for one shard. It runs until it is aborted.
    pub(super) async fn send_batches(self: Arc<Self>, place: usize) {
        let (shard, mut away) = (&self.shards[place], FuturesUnordered::new());
        loop {
            shard.batches_away.store(away.len(), Ordering::Relaxed);
            let gathered = async {
                while shard.queue.lock().is_empty() {
                    shard.has_work.notified().await;
                }
                self.gather(shard.batches_away.load(Ordering::Relaxed)).await;
            };
            tokio::select! {
                biased;
                Some(()) = away.next() => {}
                () = gathered, if shard.batches_away.load(Ordering::Relaxed) < MAX_BATCHES => {
                    let batches = std::iter::from_fn(|| shard.queue.lock().take_batch());
                    away.extend(batches.map(|batch| self.run_batch(shard, batch)));
                }
            }
        }
    }

    async fn run_batch(&self, shard: &Shard, batch: Batch) {
        let replies = tokio::select! {
            biased;
            replies = self.session.run(&batch.ops) => replies,
            replies = async { self.follow_transfer(shard, &batch.ops).await; pending().await } => replies,
        };
        shard.note_progress(batch.first_number);
        *shard.transfer_began.lock() = None;
        if let Some(Reply::Failed(error)) = replies.iter().find(|r| matches!(r, Reply::Failed(_))) {
            self.note_error(error);
        }
        batch.answer(replies);
    }

    /// Nothing shows that a reply is arriving until it is whole. So when a shard falls silent, a
    /// second connection asks how large these values are. If they explain the silence, each
    /// further answer there counts as progress.
    async fn follow_transfer(&self, shard: &Shard, ops: &[Op]) -> Option<()> {
        let (step, progress) =
            (self.timeout / DEADLINE_STEPS, || shard.progress.load(Ordering::Relaxed));
        let mut seen = None;
        while seen.replace(progress()) != seen {
            sleep(step + self.clock.round_trip()).await;
        }
        let mut keys = Vec::from_iter(ops.iter().map(|op| op.key().clone()));
        let sent: usize = ops.iter().map(Op::bytes).sum();
        let stored = self.session.stored_bytes(&keys).await.ok()?;
        keys.truncate(1);
        (sent + stored >= LARGE_TRANSFER).then_some(())?;
        let began = || *shard.transfer_began.lock().get_or_insert_with(Instant::now);
        while began().elapsed() < LONGEST_TRANSFER {
            shard.note_progress(0);
            sleep(step).await;
            self.session.stored_bytes(&keys).await.ok()?;
        }
        None
    }

    pub fn warn_if_slow(&self, took: Duration) {
        if took > SLOW && self.slow_warning.allows() {
            tracing::warn!(?took, "a Redis request was slow");
        }
    }

    fn note_error(&self, error: &StoreError) {
        if error.is_permanent {
            let _ = self.refused.set(());
        }
        if self.error_warning.allows() {
            tracing::warn!(cause = error.summary, "a Redis command failed");
        }
    }
}
