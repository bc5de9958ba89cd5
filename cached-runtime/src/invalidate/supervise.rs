//! Keeps an instance connected. Any break ends the whole session, and a new one is used only
//! after L1 has been cleared and, if the store's history has changed, the journal rewound.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::journal::Kind;
use super::{Invalidator, Targets};
use crate::entry::{Header, LEASE_AT, Token};
use crate::key::Name;
use crate::store::{Cursor, Event, Line, Op, PROBE, Pong, Reply, Store, StoreClock, StoreError};

const HEARTBEAT: Duration = Duration::from_millis(500);
/// How much longer than the timeout a store may be silent before its session is given up.
const GIVE_UP: Duration = Duration::from_secs(2);
const RECONNECT_AFTER: std::ops::Range<u64> = 100..400;

/// A session that has subscribed and answered its first ping.
pub(crate) struct Connection {
    line: Arc<Line>,
    history: Option<String>,
    lost: Arc<SetOnce<StoreError>>,
}

#[derive(Default)]
struct Memory {
    /// The store's history in the last session, if there was one.
    history: Option<Option<String>>,
    /// Why the store is away, as last logged.
    trouble: Option<StoreError>,
}

pub(crate) struct Supervisor {
    store: Box<dyn Store>,
    prefix: String,
    invalidator: Arc<Invalidator>,
    memory: Mutex<Memory>,
}

impl Supervisor {
    pub fn new(store: Box<dyn Store>, prefix: String, invalidator: Arc<Invalidator>) -> Self {
        Self { store, prefix, invalidator, memory: Mutex::default() }
    }

    /// The first attempt, which also tries every command. Only a mistake is an error.
    pub async fn start(&self) -> Result<Option<Connection>, StoreError> {
        let attempt = async {
            let connection = self.connect().await?;
            match self.patiently(self.try_every_command(&connection.line)).await {
                Err(error) if error.is_mistake => Err(error),
                _ => Ok(connection),
            }
        };
        match attempt.await {
            Ok(connection) => Ok(Some(self.adopt(connection))),
            Err(error) if error.is_mistake => Err(error),
            Err(error) => {
                self.report(Some(error));
                Ok(None)
            }
        }
    }

    pub async fn run(&self, mut first: Option<Connection>) {
        loop {
            let connection = match first.take() {
                Some(connection) => Ok(connection),
                None => self.connect().await.map(|connection| self.adopt(connection)),
            };
            let cause = match connection {
                Ok(connection) => self.serve(connection).await,
                Err(cause) => cause,
            };
            self.report(Some(cause));
            sleep(Duration::from_millis(fastrand::u64(RECONNECT_AFTER))).await;
        }
    }

    /// Stops using the store, and tells those who wait for it.
    pub fn disconnect(&self) {
        self.invalidator.is_subscribed.store(false, Ordering::Release);
        self.invalidator.link.set(None);
        self.invalidator.wake_waiters();
    }

    async fn patiently<T>(
        &self,
        work: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        timeout(self.invalidator.link.timeout + GIVE_UP, work)
            .await
            .unwrap_or_else(|_| Err(silence()))
    }

    async fn connect(&self) -> Result<Connection, StoreError> {
        let lost = Arc::new(SetOnce::new());
        let (invalidator, ended) = (Arc::downgrade(&self.invalidator), lost.clone());
        let listener = Arc::new(move |event| match (event, invalidator.upgrade()) {
            (Event::Lost(cause), _) => _ = ended.set(cause),
            (Event::Notice(notice), Some(invalidator)) => invalidator.receive(&notice),
            (Event::Changed(keys), Some(invalidator)) => {
                invalidator.forget(&Targets { keys, prefixes: Vec::new() })
            }
            (Event::Gap, Some(invalidator)) => invalidator.forget(&Targets::everything()),
            (_, None) => {}
        });
        let session = self.patiently(self.store.connect(&self.prefix, listener)).await?;
        let asked = Instant::now();
        let Pong { now, history } = self.patiently(session.ping()).await?;
        let line = Line::new(session, StoreClock::new(now, asked), self.invalidator.link.timeout);
        Ok(Connection { line, history, lost })
    }

    fn adopt(&self, connection: Connection) -> Connection {
        let before = self.memory.lock().history.replace(connection.history.clone());
        if before.is_some_and(|before| before.is_none() || before != connection.history) {
            self.invalidator.journal.lock().replay();
        }
        // Notices may have been missed, up to the confirmation of this subscription.
        self.invalidator.forget(&Targets::everything());
        self.invalidator.is_subscribed.store(true, Ordering::Release);
        self.invalidator.link.set(Some(connection.line.clone()));
        self.report(None);
        connection
    }

    /// Works the session until it ends, and says why it did.
    async fn serve(&self, Connection { line, history, lost }: Connection) -> StoreError {
        let mut tasks: JoinSet<()> = line.carriers().collect();
        for kind in [Kind::Keys, Kind::Prefixes] {
            tasks.spawn(self.invalidator.clone().deliver(line.clone(), kind));
        }
        let cause = tokio::select! {
            biased;
            cause = lost.wait() => cause.clone(),
            cause = self.heartbeat(&line, &history) => cause,
        };
        self.disconnect();
        // No confirmation from this session may come after a replay has begun.
        tasks.shutdown().await;
        cause
    }

    /// Only a ping that is answered in time closes the breaker: no caller is used as a probe.
    async fn heartbeat(&self, line: &Line, history: &Option<String>) -> StoreError {
        loop {
            if line.is_usable() {
                let _ = timeout(HEARTBEAT, line.tripped.notified()).await;
            }
            if !line.is_usable() {
                self.report(Some(silence()));
                self.invalidator.wake_waiters();
            }
            let (asked, mut ping) = (Instant::now(), line.session.ping());
            let answer = match line.in_time(&mut ping).await {
                Ok(answer) => answer.map(Some),
                Err(_) => self.patiently(ping).await.map(|_| None),
            };
            match answer {
                Err(cause) => return cause,
                Ok(None) => {}
                Ok(Some(pong)) if pong.history != *history => {
                    return StoreError::outage("Redis has restarted or failed over");
                }
                Ok(Some(pong)) => {
                    line.clock.correct(pong.now, asked);
                    line.close_breaker();
                    self.report(None);
                }
            }
        }
    }

    /// Finds a missing permission now, not in the first call that needs it.
    async fn try_every_command(&self, line: &Line) -> Result<(), StoreError> {
        let (token, ttl) = (Token::new(), GIVE_UP);
        let [key, marker]: [Name; 2] =
            ["entry", "marker"].map(|kind| format!("{PROBE}:{kind}:{:x}", token.0).into());
        let value = Bytes::copy_from_slice(&Header::unleased(token).to_bytes());
        let patch = Op::Patch {
            key: key.clone(),
            expect: value.slice(..LEASE_AT),
            value: value.slice(LEASE_AT..),
            ttl: 2 * ttl,
        };
        let first =
            vec![Op::Create { key: key.clone(), value, ttl }, Op::mark(marker.clone(), ttl)];
        for ops in [first, vec![patch, Op::Get(key.clone()), Op::Get(marker.clone())]] {
            for reply in line.session.run(ops).await {
                if let Reply::Failed(error) = reply {
                    return Err(*error);
                }
            }
        }
        line.session.scan(PROBE, "", Cursor::default()).await?;
        line.session.delete(&[key], &[marker], self.invalidator.notice(&[], &[])).await
    }

    /// Logs one line for each change of state.
    fn report(&self, trouble: Option<StoreError>) {
        let before = std::mem::replace(&mut self.memory.lock().trouble, trouble.clone());
        match (before, trouble) {
            (Some(_), None) => tracing::info!("Redis is back, and in use"),
            (before, Some(now))
                if now.is_mistake && !before.as_ref().is_some_and(|b| b.is_mistake) =>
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

fn silence() -> StoreError {
    StoreError::outage("no answer in time")
}
