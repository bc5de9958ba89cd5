//! Holds invalidations back until a transaction has ended.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::Cache;
use crate::invalidation::{Receipt, Targets};
use crate::l1::SlowPathGuard;

/// A dropped scope may have left a commit on its way, so all its invalidations are made again.
const AGAIN_IF_DROPPED: Duration = Duration::from_secs(1);

tokio::task_local! {
    static DEFERRED: Deferred;
}

/// Runs `future` as one write. Put it round a database transaction, commit included.
///
/// Inside, cached functions go straight to their loaders, so they see the transaction's own
/// rows and cache none. Invalidations wait until the outermost scope ends or is dropped.
pub async fn write_scope<F: Future>(future: F) -> F::Output {
    let mut scope = WriteScope::open(false);
    let output = scope.run(future).await;
    scope.close().await;
    output
}

struct Held {
    cache: Cache,
    targets: Targets,
    again_after: Option<Duration>,
}

/// The invalidations of one scope. A task can outlive the scope that it has inherited, so each
/// scope keeps its own, and hands them to the one round it only when it ends.
#[derive(Clone)]
pub(crate) struct Deferred(Arc<Shared>);

struct Shared {
    /// `None` once the scope has ended.
    held: Mutex<Option<Vec<Held>>>,
    outer: Option<Deferred>,
}

impl Deferred {
    /// The innermost scope that is still open.
    pub fn enclosing() -> Option<Self> {
        let mut scopes = std::iter::successors(DEFERRED.try_get().ok(), |s| s.0.outer.clone());
        scopes.find(|scope| scope.0.held.lock().is_some())
    }

    /// Runs `poll` inside this scope.
    pub fn enter<T>(&self, poll: impl FnOnce() -> T) -> T {
        let _slow_path = SlowPathGuard::enter();
        DEFERRED.sync_scope(self.clone(), poll)
    }

    /// Gives `targets` back if this scope, and all round it, have ended.
    pub fn defer(
        &self,
        cache: &Cache,
        targets: Targets,
        again_after: Option<Duration>,
    ) -> Option<Targets> {
        let mut held = self.0.held.lock();
        let Some(all) = &mut *held else {
            let Some(outer) = &self.0.outer else { return Some(targets) };
            return outer.defer(cache, targets, again_after);
        };
        // Merged, so that many prefixes cost one look through L1.
        let is_alike = |held: &&mut Held| {
            Arc::ptr_eq(&held.cache.0, &cache.0) && held.again_after == again_after
        };
        match all.iter_mut().find(is_alike) {
            Some(held) => held.targets.extend(targets),
            None => all.push(Held { cache: cache.clone(), targets, again_after }),
        }
        None
    }
}

pub(crate) struct WriteScope {
    pub deferred: Deferred,
    /// Whether its caller may commit at any time after it has ended.
    commits_later: bool,
    has_run: bool,
}

impl WriteScope {
    pub fn open(commits_later: bool) -> Self {
        let shared = Shared { held: Mutex::new(Some(Vec::new())), outer: Deferred::enclosing() };
        Self { deferred: Deferred(shared.into()), commits_later, has_run: false }
    }

    pub async fn run<F: Future>(&mut self, future: F) -> F::Output {
        let mut future = pin!(future);
        let output = poll_fn(|cx| self.deferred.enter(|| future.as_mut().poll(cx))).await;
        self.has_run = true;
        output
    }

    /// Submits the invalidations, and waits for L2. Dropping the scope only submits them.
    pub async fn close(self) {
        let receipts = self.submit();
        join_all(
            receipts
                .iter()
                .map(|(cache, receipt)| cache.instance().invalidator.confirmed(*receipt)),
        )
        .await;
    }

    fn submit(&self) -> Vec<(Cache, Receipt)> {
        let held = self.deferred.0.held.lock().take().unwrap_or_default();
        let submit = |Held { cache, targets, again_after }: Held| {
            let targets = self.deferred.defer(&cache, targets, again_after)?;
            let invalidator = &cache.running_instance().invalidator;
            let after = again_after.or((!self.has_run).then_some(AGAIN_IF_DROPPED));
            invalidator.repeat(&targets, after, self.commits_later);
            let receipt = invalidator.submit(&targets);
            Some((cache, receipt))
        };
        held.into_iter().filter_map(submit).collect()
    }
}

impl Drop for WriteScope {
    fn drop(&mut self) {
        self.submit();
    }
}
