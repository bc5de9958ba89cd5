//! Instances whose steps a test can hold, to force an order of events.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::rows::{Kind, Rows};
use super::tapped::{Step, Tap, Tapped};
use crate::Cache;
use crate::l2::{Backend, Op};

pub const PATIENCE: Duration = Duration::from_secs(20);

type Matches = Box<dyn Fn(&Step) -> bool + Send>;

struct Trap {
    is_after: bool,
    matches: Matches,
    sprung: oneshot::Sender<()>,
    released: oneshot::Receiver<()>,
}

/// Holds one step until it is dropped.
pub struct Hold {
    sprung: oneshot::Receiver<()>,
    _release: oneshot::Sender<()>,
}

impl Hold {
    pub async fn reached(&mut self) {
        timeout(PATIENCE, &mut self.sprung).await.expect("the step never came").unwrap();
    }
}

#[derive(Default)]
pub struct Traps(Mutex<Vec<Trap>>);

impl Traps {
    pub fn set(&self, is_after: bool, matches: impl Fn(&Step) -> bool + Send + 'static) -> Hold {
        let ((spring, sprung), (release, released)) = (oneshot::channel(), oneshot::channel());
        self.0.lock().push(Trap { is_after, matches: Box::new(matches), sprung: spring, released });
        Hold { sprung, _release: release }
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }

    fn pass(&self, is_after: bool, step: &Step) -> BoxFuture<'static, ()> {
        let mut traps = self.0.lock();
        let at = traps.iter().position(|trap| trap.is_after == is_after && (trap.matches)(step));
        let trap = at.map(|at| traps.remove(at));
        Box::pin(async move {
            if let Some(Trap { sprung, released, .. }) = trap {
                let _ = sprung.send(());
                let _ = released.await;
            }
        })
    }
}

impl Tap for Traps {
    fn before(&self, step: &Step) -> BoxFuture<'static, ()> {
        self.pass(false, step)
    }

    fn after(&self, step: &Step) -> BoxFuture<'static, ()> {
        self.pass(true, step)
    }
}

pub struct Instance {
    pub cache: Cache,
    pub network: Tapped,
    pub traps: Arc<Traps>,
    pub rows: Arc<Rows>,
    pub queries: Arc<Traps>,
    pub queries_fail: Arc<AtomicBool>,
}

/// Three instances on one database.
pub async fn instances(store: Arc<dyn Backend>) -> [Instance; 3] {
    let (queries, queries_fail) = <(Arc<Traps>, Arc<AtomicBool>)>::default();
    let (gate, fail) = (queries.clone(), queries_fail.clone());
    let rows = Rows::new(Box::new(move || {
        let (held, fails) = (gate.pass(true, &Step::Connect), fail.load(SeqCst));
        Box::pin(async move {
            held.await;
            !fails
        })
    }));
    let instance = async || {
        let traps = Arc::<Traps>::default();
        let network = Tapped::new(store.clone(), traps.clone());
        Instance {
            cache: network.patient().await,
            network,
            traps,
            rows: rows.clone(),
            queries: queries.clone(),
            queries_fail: queries_fail.clone(),
        }
    };
    [instance().await, instance().await, instance().await]
}

impl Instance {
    pub fn start(&self, kind: Kind) -> JoinHandle<u64> {
        let (read, cache) = (self.rows.read(&self.cache, kind, 0), self.cache.clone());
        tokio::spawn(async move {
            let version = timeout(PATIENCE, read).await.expect("the call is stuck").unwrap()[&0].0;
            // The next step of a test comes after the fill.
            timeout(PATIENCE, cache.running_instance().finish_fills())
                .await
                .expect("the fill is stuck");
            version
        })
    }

    pub async fn read(&self, kind: Kind) -> u64 {
        self.start(kind).await.unwrap()
    }

    /// Starts a call, and holds its query after it has read the row.
    pub async fn start_slow(&self, kind: Kind) -> (JoinHandle<u64>, Hold) {
        let mut query = self.queries.set(true, |_| true);
        let call = self.start(kind);
        query.reached().await;
        (call, query)
    }

    pub async fn write(&self) {
        self.rows.write(0);
        self.cache.invalidate("row:0").await;
    }

    pub async fn write_undelivered(&self, by_prefix: bool) -> Hold {
        self.rows.write(0);
        self.invalidate_undelivered(if by_prefix { "row:" } else { "row:0" }, by_prefix).await
    }

    /// Holds the invalidation before it reaches the store.
    pub async fn invalidate_undelivered(&self, name: &'static str, is_prefix: bool) -> Hold {
        let mut delivery = self.traps.set(false, |step| matches!(step, Step::Delete { .. }));
        let cache = self.cache.clone();
        tokio::spawn(async move {
            if is_prefix {
                cache.invalidate_prefix(name).await
            } else {
                cache.invalidate(name).await
            }
        });
        delivery.reached().await;
        delivery
    }

    pub fn hold_notices(&self) -> Hold {
        self.traps.set(false, |step| matches!(step, Step::Notice(_)))
    }

    pub fn hold_reply_to_get(&self, key: &'static str) -> Hold {
        self.traps.set(true, move |step| runs(step, |op| **op.key() == *key))
    }

    pub fn count(&self, figure: fn(&crate::FamilyStats) -> u64) -> u64 {
        self.cache.stats().families.iter().map(figure).sum()
    }
}

pub async fn until(holds: impl Fn() -> bool) {
    let waiting = async {
        while !holds() {
            sleep(Duration::from_millis(1)).await;
        }
    };
    timeout(PATIENCE, waiting).await.expect("it never happened");
}

pub fn runs(step: &Step, matches: impl Fn(&Op) -> bool) -> bool {
    matches!(step, Step::Run(ops) if ops.iter().any(matches))
}

/// Whether it reads, or else writes, one of the library's own keys.
pub fn is_on(step: &Step, part: &str, is_write: bool) -> bool {
    runs(step, |op| op.key().contains(part) && matches!(op, Op::Get(_)) != is_write)
}
