//! A store with a tap on every step, which a test can delay, hold or watch.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::mpsc::unbounded_channel;

use crate::key::Name;
use crate::l2::{Answered, Backend, Event, Listener, Op, PROBE, Pong, Reply, Session, StoreError};
use crate::{Cache, CacheBuilder};

#[derive(Clone, Debug)]
pub enum Step {
    Connect,
    Run(Vec<Op>),
    Delete { keys: Vec<Name>, notice: Option<Bytes> },
    Scan { suffix: String },
    Notice(Bytes),
}

pub trait Tap: Send + Sync + 'static {
    /// Called as the step is issued. The step waits for the future.
    fn before(&self, step: &Step) -> BoxFuture<'static, ()>;
    /// Called as the step has taken effect. Its reply waits for the future.
    fn after(&self, step: &Step) -> BoxFuture<'static, ()>;
}

#[derive(Clone)]
pub struct Tapped {
    store: Arc<dyn Backend>,
    tap: Arc<dyn Tap>,
    listener: Arc<Mutex<Option<Listener>>>,
    history: Arc<Mutex<String>>,
}

impl Tapped {
    pub fn new(store: Arc<dyn Backend>, tap: Arc<dyn Tap>) -> Self {
        Self { store, tap, listener: Arc::default(), history: Arc::default() }
    }

    pub async fn build(&self, builder: CacheBuilder) -> Cache {
        builder.build_on(Box::new(self.clone())).await.unwrap()
    }

    pub async fn patient(&self) -> Cache {
        self.build(Cache::builder().timeout(Duration::from_secs(30))).await
    }

    /// Ends the session, and loses the notices that are on their way.
    pub fn disconnect(&self) {
        if let Some(listener) = self.listener.lock().take() {
            listener(Event::Lost(StoreError::outage("cut")));
        }
    }

    /// Asks for a new session, as new credentials do.
    pub fn renew(&self) {
        self.listener.lock().as_ref().unwrap()(Event::Outdated);
    }

    /// Makes the store look like another server from now on.
    pub fn change_history(&self) {
        self.history.lock().push('+');
    }
}

impl Backend for Tapped {
    fn connect<'a>(
        &'a self,
        prefix: &'a str,
        listener: Listener,
    ) -> Answered<'a, Box<dyn Session>> {
        Box::pin(async move {
            self.tap.before(&Step::Connect).await;
            *self.listener.lock() = Some(listener.clone());
            let ((sender, mut events), this) = (unbounded_channel(), self.clone());
            tokio::spawn(async move {
                while let Some(Event::Notice(notice)) = events.recv().await {
                    let step = Step::Notice(notice.clone());
                    this.tap.before(&step).await;
                    if this
                        .listener
                        .lock()
                        .as_ref()
                        .is_some_and(|current| Arc::ptr_eq(current, &listener))
                    {
                        listener(Event::Notice(notice));
                        drop(this.tap.after(&step));
                    }
                }
            });
            let inner = self
                .store
                .connect(prefix, Arc::new(move |event| _ = sender.send(event)))
                .await?
                .into();
            Ok(Box::new(TappedSession {
                inner,
                tap: self.tap.clone(),
                history: self.history.clone(),
            }) as _)
        })
    }
}

struct TappedSession {
    inner: Arc<dyn Session>,
    tap: Arc<dyn Tap>,
    history: Arc<Mutex<String>>,
}

impl TappedSession {
    /// In a task of its own: as on a network, giving up on a request does not take it back.
    fn step<T, F>(
        &self,
        step: Step,
        act: impl FnOnce(Arc<dyn Session>) -> F,
    ) -> BoxFuture<'static, T>
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        let (before, tap, acting) =
            (self.tap.before(&step), self.tap.clone(), act(self.inner.clone()));
        let task = tokio::spawn(async move {
            before.await;
            let reply = acting.await;
            tap.after(&step).await;
            reply
        });
        Box::pin(async { task.await.unwrap() })
    }
}

impl Session for TappedSession {
    fn run<'a>(&'a self, ops: &'a [Op]) -> BoxFuture<'a, Vec<Reply>> {
        let ops = ops.to_vec();
        let deleted =
            ops.iter().filter(|op| matches!(op, Op::Delete(_)) && !op.key().starts_with(PROBE));
        let keys = Vec::from_iter(deleted.map(|op| op.key().clone()));
        let notice = ops.iter().find_map(|op| {
            if let Op::Publish { notice, .. } = op { Some(notice.clone()) } else { None }
        });
        let step = match keys.is_empty() && notice.is_none() {
            true => Step::Run(ops.clone()),
            false => Step::Delete { keys, notice },
        };
        // A store may run them in any order, and a real one is unlikely to choose this.
        self.step(step, |inner| async move {
            let mut replies = Vec::new();
            for op in ops.into_iter().rev() {
                replies.insert(0, inner.run(&[op]).await.remove(0));
            }
            replies
        })
    }

    fn delete<'a>(
        &'a self,
        keys: &'a [Name],
        markers: &'a [Name],
        notice: Bytes,
    ) -> Answered<'a, bool> {
        let (keys, markers) = (keys.to_vec(), markers.to_vec());
        let step = Step::Delete { keys: keys.clone(), notice: Some(notice.clone()) };
        self.step(step, |inner| async move { inner.delete(&keys, &markers, notice).await })
    }

    fn scan<'a>(
        &'a self,
        shard: usize,
        prefix: &'a str,
        suffix: &'a str,
        cursor: u64,
    ) -> Answered<'a, (Vec<Name>, u64)> {
        let (prefix, suffix) = (prefix.to_owned(), suffix.to_owned());
        self.step(Step::Scan { suffix: suffix.clone() }, |inner| async move {
            inner.scan(shard, &prefix, &suffix, cursor).await
        })
    }

    fn ping(&self, shard: usize) -> Answered<'_, Pong> {
        Box::pin(async move {
            let pong = self.inner.ping(shard).await?;
            Ok(Pong { replication_id: Some(self.history.lock().clone()), ..pong })
        })
    }
}
