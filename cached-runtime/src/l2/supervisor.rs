//! Keeps an instance connected. A session never mends: when one of its primaries is back or has
//! been replaced, a new session takes over from it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all, select_ok};
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::permissions::try_every_command;
use super::shard::Shard;
use super::{Backend, ClientSlot, Event, L2Client, Pong, StoreClock, StoreError};

/// How much longer than the timeout a store may be silent before its connection is given up.
const GIVE_UP: Duration = Duration::from_secs(2);
/// Connecting to a Cluster takes about this many round trips, each of which may take a timeout.
const TRIPS_TO_CONNECT: u32 = 24;
/// The least time between two attempts to connect, in milliseconds.
const BACK_OFF: std::ops::Range<u64> = 100..400;
/// In a long outage it grows to a tenth of the time so far, up to this.
const LONGEST_BACK_OFF: Duration = Duration::from_secs(2);
/// How long a session that was replaced still serves the calls that began in it.
const LINGER: Duration = Duration::from_secs(10);

/// The part of the cache that acts on what the store says.
pub(crate) trait Owner: Send + Sync {
    fn handle(&self, event: Event);

    /// One that names nothing.
    fn empty_notice(&self) -> Bytes;

    /// Runs before any call uses `client`. Gives the tasks that are to last for its session.
    /// `was_cut` says that no earlier session has lasted until now.
    fn take_over(
        self: Arc<Self>,
        client: Arc<L2Client>,
        was_cut: bool,
    ) -> BoxFuture<'static, JoinSet<()>>;
}

#[derive(Default)]
pub(super) struct Signals {
    /// The session is over.
    pub lost: SetOnce<StoreError>,
    /// A new session would be better.
    pub outdated: SetOnce<()>,
}

/// A session that has subscribed, and in which some shard has answered a ping.
pub(crate) struct Connection {
    pub(super) client: Arc<L2Client>,
    /// For each shard that this session has given up, the reason.
    pub(super) failures: Vec<SetOnce<StoreError>>,
    pub(super) signals: Arc<Signals>,
    tasks: JoinSet<()>,
    owner_tasks: JoinSet<()>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.client.shards.iter().for_each(Shard::open_breaker);
    }
}

pub(crate) struct Supervisor {
    pub backend: Box<dyn Backend>,
    /// The namespace and a colon, or nothing.
    pub prefix: String,
    pub(super) slot: Arc<ClientSlot>,
    owner: Arc<dyn Owner>,
    next_attempt: Mutex<Option<Instant>>,
    failing_since: Mutex<Option<Instant>>,
    /// Whether every command has worked on every shard, and none has been refused since.
    is_checked: AtomicBool,
    /// Why the store is away, as last logged.
    trouble: Mutex<Option<StoreError>>,
}

impl Supervisor {
    pub fn new(
        backend: Box<dyn Backend>,
        prefix: String,
        slot: Arc<ClientSlot>,
        owner: Arc<dyn Owner>,
    ) -> Self {
        Self {
            backend,
            prefix,
            slot,
            owner,
            next_attempt: Mutex::default(),
            failing_since: Mutex::default(),
            is_checked: false.into(),
            trouble: Mutex::default(),
        }
    }

    /// The first attempt. Only a mistake is an error.
    pub async fn start(&self) -> Result<Option<Connection>, StoreError> {
        // A silent host must not hold up the start for long.
        match self.connect(1).await {
            Ok(connection) => Ok(Some(self.adopt(connection, None).await)),
            Err(error) if error.is_permanent => Err(error),
            Err(error) => {
                self.report(Some(error));
                Ok(None)
            }
        }
    }

    pub async fn run(&self, mut current: Option<Connection>) {
        loop {
            let next = match &current {
                Some(connection) => self.serve(connection).await,
                None => self.reconnect().await,
            };
            match (next, current.take()) {
                (Ok(next), old) => current = Some(self.adopt(next, old).await),
                (Err(cause), old) => {
                    self.report(Some(cause));
                    if let Some(mut old) = old {
                        self.disconnect();
                        old.owner_tasks.shutdown().await;
                    }
                }
            }
        }
    }

    /// Stops using the store, and tells those who wait for it.
    pub fn disconnect(&self) {
        self.slot.set(None);
        self.owner.handle(Event::Disconnected);
    }

    pub(super) async fn with_timeout<T>(
        &self,
        work: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        timeout(self.slot.timeout + GIVE_UP, work).await.unwrap_or_else(|_| Err(silence()))
    }

    /// Fails only on a mistake.
    async fn reconnect(&self) -> Result<Connection, StoreError> {
        let began = *self.failing_since.lock().get_or_insert_with(Instant::now);
        loop {
            let earliest = *self.next_attempt.lock();
            if let Some(earliest) = earliest {
                sleep_until(earliest).await;
            }
            let pause = back_off().max(LONGEST_BACK_OFF.min(began.elapsed() / 10));
            *self.next_attempt.lock() = Some(Instant::now() + pause);
            match self.connect(TRIPS_TO_CONNECT).await {
                Err(cause) if !cause.is_permanent => self.report(Some(cause)),
                outcome => return outcome,
            }
        }
    }

    async fn connect(&self, trips: u32) -> Result<Connection, StoreError> {
        // Weak, because the owner's client holds the listener.
        let owner = Arc::downgrade(&self.owner);
        let signals = Arc::<Signals>::default();
        let heard = signals.clone();
        let listener = Arc::new(move |event| match event {
            Event::Lost(cause) => _ = heard.lost.set(cause),
            Event::Outdated => _ = heard.outdated.set(()),
            event => {
                if let Some(owner) = owner.upgrade() {
                    owner.handle(event);
                }
            }
        });
        let connecting = self.backend.connect(&self.prefix, listener);
        let session = timeout(GIVE_UP + trips * self.slot.timeout, connecting)
            .await
            .map_err(|_| silence())??;
        let ping = async |shard| {
            let asked = Instant::now();
            let both =
                async { tokio::try_join!(session.ping(shard), session.process(shard).map(Ok)) };
            let (Pong { now, replication_id }, process) = self.with_timeout(both).await?;
            Ok((StoreClock::new(now, asked), Shard::usable(replication_id, process)))
        };
        let mut clock = None;
        let mut shards = Vec::new();
        let mut failures = Vec::new();
        for answer in join_all((0..session.shards()).map(ping)).await {
            failures.push(SetOnce::<StoreError>::new_with(answer.as_ref().err().cloned()));
            match answer {
                Ok((its_clock, shard)) => {
                    clock.get_or_insert(its_clock);
                    shards.push(shard);
                }
                Err(error) if error.is_permanent => return Err(error),
                Err(_) => shards.push(Shard::default()),
            }
        }
        let clock = clock.ok_or_else(|| failures[0].get().cloned().unwrap_or_else(silence))?;
        let client = L2Client::new(session, shards, clock, self.slot.timeout);
        if !self.is_checked.load(Relaxed) {
            match self.with_timeout(try_every_command(&client, self.owner.empty_notice())).await {
                Err(error) if error.is_permanent => return Err(error),
                outcome => self.is_checked.store(outcome.is_ok() && client.is_whole(), Relaxed),
            }
        }
        let mut tasks = JoinSet::new();
        for shard in 0..failures.len() {
            let client = client.clone();
            tasks.spawn(async move { client.shards[shard].work(&client).await });
        }
        Ok(Connection { client, failures, signals, tasks, owner_tasks: JoinSet::new() })
    }

    /// Puts `next` in use. Calls go on using `old` until then.
    async fn adopt(&self, mut next: Connection, mut old: Option<Connection>) -> Connection {
        *self.failing_since.lock() = None;
        let mut has_missed_notices = true;
        if let Some(Connection { client, owner_tasks, .. }) = &mut old {
            let alive = select_ok(client.session.check_subscriptions());
            has_missed_notices = self.with_timeout(alive).await.is_err();
            // No confirmation from the old session may come after a replay has begun.
            owner_tasks.shutdown().await;
        }
        if has_missed_notices {
            self.owner.handle(Event::Gap);
        }
        next.owner_tasks =
            self.owner.clone().take_over(next.client.clone(), has_missed_notices).await;
        self.slot.set(Some(next.client.clone()));
        next.tasks.spawn(async move {
            sleep(LINGER).await;
            drop(old);
        });
        self.report(next.failures.iter().find_map(SetOnce::get).cloned());
        next
    }

    /// Works the session until it is lost, or a better one is ready.
    async fn serve(&self, connection: &Connection) -> Result<Connection, StoreError> {
        let renewal = async {
            tokio::select! {
                () = connection.client.refused.wait() => self.is_checked.store(false, Relaxed),
                () = connection.signals.outdated.wait() => {}
            }
            self.reconnect().await
        };
        tokio::select! {
            biased;
            cause = connection.signals.lost.wait() => Err(cause.clone()),
            never = self.check_health(connection) => never,
            next = renewal => next,
        }
    }

    /// Why L2, or a part of it, is not in use.
    pub fn problem(&self) -> String {
        self.trouble.lock().clone().unwrap_or_else(silence).to_string()
    }

    /// Logs one line for each change of state.
    pub(super) fn report(&self, trouble: Option<StoreError>) {
        let before = std::mem::replace(&mut *self.trouble.lock(), trouble.clone());
        match (before, trouble) {
            (Some(_), None) => tracing::info!("Redis is back, and in use"),
            (before, Some(now))
                if now.is_permanent && !before.as_ref().is_some_and(|b| b.is_permanent) =>
            {
                tracing::error!(
                    cause = now.summary,
                    "Redis refuses this cache; calls go to their loaders"
                );
            }
            (None, Some(now)) => {
                tracing::warn!(cause = now.summary, "Redis is away; calls go to their loaders")
            }
            _ => {}
        }
    }
}

pub(super) fn back_off() -> Duration {
    Duration::from_millis(fastrand::u64(BACK_OFF))
}

pub(super) fn silence() -> StoreError {
    StoreError::outage(
        "no answer in time; check the address, the network, Redis's load and `timeout`",
    )
}
