//! The L2 client of one session: it hands each operation to its shard.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::RwLock;
use tokio::runtime::Handle;
use tokio::sync::{SetOnce, oneshot};
use tokio::task::yield_now;
use tokio::time::sleep;

use super::queue::{Ops, Replies, ReplyTo, next_piece};
use super::shard::Shard;
use super::{Activity, Op, Reply, Session, StoreClock, StoreError};
use crate::stats::Throttle;

/// With this many batches in flight to a near or a distant shard, requests first gather for
/// `GATHER`, which keeps batches large.
const BUSY_IF_NEAR: usize = 4;
const BUSY_IF_DISTANT: usize = 16;
const GATHER: Duration = Duration::from_millis(1);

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
        self.current.read().clone().filter(|client| client.shards.iter().any(Shard::is_usable))
    }

    /// Whether every breaker is closed.
    pub fn is_whole(&self) -> bool {
        self.client().is_some_and(|client| client.is_whole())
    }

    /// Whether notices are arriving.
    pub fn is_subscribed(&self) -> bool {
        self.current.read().is_some()
    }

    pub(super) fn set(&self, client: Option<Arc<L2Client>>) {
        *self.current.write() = client;
    }
}

pub(crate) struct L2Client {
    pub session: Box<dyn Session>,
    pub clock: StoreClock,
    /// The runtime of its shards' tasks.
    pub runtime: Handle,
    pub shards: Vec<Shard>,
    /// Set when L2 has refused a command for a reason that waiting will not mend.
    pub(super) refused: SetOnce<()>,
    pub(super) timeout: Duration,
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
        Arc::new(Self {
            session,
            clock,
            runtime: Handle::current(),
            shards,
            refused: SetOnce::new(),
            timeout,
            slow_warning: Throttle::default(),
            error_warning: Throttle::default(),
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
        self.is_whole() || self.shard_of(key).is_usable()
    }

    fn shard_of(&self, key: &str) -> &Shard {
        &self.shards[self.session.shard_of(key)]
    }

    fn is_distant(&self) -> bool {
        self.clock.round_trip() >= DISTANT
    }

    /// Whether a round trip costs much more than some extra work for Redis would.
    pub fn is_distant_and_idle(&self) -> bool {
        let is_idle =
            |shard: &Shard| shard.batches_in_flight.load(Ordering::Relaxed) < BUSY_IF_DISTANT;
        self.is_distant() && self.shards.iter().all(is_idle)
    }

    /// Lets more requests join the next batch, if many batches are in flight.
    pub async fn gather(&self, in_flight: usize) {
        if in_flight >= if self.is_distant() { BUSY_IF_DISTANT } else { BUSY_IF_NEAR } {
            sleep(GATHER).await;
        } else if in_flight > 1 {
            // Callers that are ready to run go first.
            yield_now().await;
        }
    }

    /// One reply for each operation, in order.
    pub async fn run(&self, ops: Ops) -> Replies {
        match &ops[..] {
            _ if self.session.is_in_process() => self.session.run(&ops).await.into(),
            [op] => {
                let replies = request(self.shard_of(op.key()), ops).await;
                replies.unwrap_or_else(|_| [Reply::Unanswered].into())
            }
            _ => Box::pin(self.run_many(ops)).await,
        }
    }

    pub async fn run_one(&self, op: Op) -> Reply {
        self.run([op].into()).await.remove(0)
    }

    async fn run_many(&self, ops: Ops) -> Replies {
        let places = Vec::from_iter(ops.iter().map(|op| self.session.shard_of(op.key())));
        let mut parts = vec![Ops::new(); self.shards.len()];
        for (place, op) in places.iter().zip(ops) {
            parts[*place].push(op);
        }
        let run_part = async |(shard, mut ops): (&Shard, Ops)| {
            let mut replies = Vec::with_capacity(ops.len());
            while !ops.is_empty()
                && let Ok(more) = request(shard, next_piece(&mut ops)).await
            {
                replies.extend(more);
            }
            replies.into_iter()
        };
        let mut parts = join_all(self.shards.iter().zip(parts).map(run_part)).await;
        places.into_iter().map(|place| parts[place].next().unwrap_or(Reply::Unanswered)).collect()
    }

    /// Runs `op` if it can, and does not say how it went.
    pub fn send(&self, op: Op) {
        self.shard_of(op.key()).enqueue([op].into(), ReplyTo::Nobody);
    }

    /// The same, but calls `then` with the reply. If none comes, `then` is dropped.
    pub fn send_then(&self, op: Op, then: impl FnOnce(Reply) + Send + 'static) {
        self.shard_of(op.key()).enqueue([op].into(), ReplyTo::Callback(Box::new(then)));
    }

    /// For a request that does not go through the queue. An error reply is logged.
    pub async fn request<T>(
        &self,
        shard: usize,
        work: impl Future<Output = Result<T, StoreError>>,
    ) -> Option<T> {
        let shard = &self.shards[shard];
        if !shard.is_usable() {
            return None;
        }
        shard
            .watchdog
            .watch(None, work)
            .await
            .ok()?
            .inspect_err(|error| self.note_error(error))
            .ok()
    }

    pub fn warn_if_slow(&self, took: Duration) {
        if took > SLOW && self.slow_warning.allows() {
            tracing::warn!(?took, "a Redis request was slow");
        }
    }

    pub(super) fn note_error(&self, error: &StoreError) {
        if error.is_permanent {
            let _ = self.refused.set(());
        }
        if self.error_warning.allows() {
            tracing::warn!(cause = error.summary, "a Redis command failed");
        }
    }
}

fn request(shard: &Shard, ops: Ops) -> oneshot::Receiver<Replies> {
    let (sender, receiver) = oneshot::channel();
    shard.enqueue(ops, ReplyTo::Caller(sender));
    receiver
}
