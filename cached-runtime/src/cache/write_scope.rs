//! Holds invalidations back until a transaction has ended.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::Cache;
use crate::invalidation::{MAX_NAMES, OpenWrite, Owed, Receipt, Targets};
use crate::l1::SlowPathGuard;

tokio::task_local! {
    static DEFERRED: Deferred;
}

/// Runs `future` as one write. Put it round a database transaction, commit included.
///
/// Inside, cached functions go straight to their loaders, so they see the transaction's own
/// rows and cache none. Invalidations wait until the outermost scope ends or is dropped.
pub async fn write_scope<F: Future>(future: F) -> F::Output {
    let mut scope = WriteScope::open();
    let output = scope.run(future).await;
    scope.close().await;
    output
}

struct Held {
    cache: Cache,
    targets: Targets,
    owed: Owed,
    writes: Vec<OpenWrite>,
}

impl Held {
    /// Each renewal sends all the names to L2 again, so past a limit they are widened to prefixes.
    fn add(&mut self, more: Self) {
        self.targets.extend(more.targets);
        self.writes.extend(more.writes);
        if self.targets.len() > MAX_NAMES {
            self.targets.dedup();
            if self.targets.len() > MAX_NAMES / 2 {
                self.targets = std::mem::take(&mut self.targets).widened();
            }
            let invalidator = &self.cache.instance().invalidator;
            self.writes = vec![invalidator.open_write(&self.targets, self.owed.again_after)];
        }
    }

    /// Gives what is worth waiting for.
    fn submit(self) -> Option<(Cache, Receipt)> {
        let invalidator = &self.cache.running_instance().invalidator;
        let receipt = invalidator.submit(&self.targets, self.owed);
        (!self.writes.iter().any(OpenWrite::went_unanswered)).then_some((self.cache, receipt))
    }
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

    /// Holds `targets` until the outermost scope ends, and records them in L2 meanwhile. The
    /// future says when L2 has that record.
    pub fn defer(
        &self,
        cache: &Cache,
        targets: Targets,
        again_after: Duration,
    ) -> impl Future<Output = ()> + use<> {
        let write = cache.running_instance().invalidator.open_write(&targets, again_after);
        let recorded = write.recorded();
        let held = Held {
            cache: cache.clone(),
            targets,
            owed: Owed { again_after, ..Owed::default() },
            writes: vec![write],
        };
        // The scope may just have ended, in another task.
        if let Some(held) = self.hold(held) {
            held.submit();
        }
        recorded
    }

    /// Gives `new` back if this scope, and all round it, have ended.
    fn hold(&self, new: Held) -> Option<Held> {
        let mut held = self.0.held.lock();
        let Some(all) = &mut *held else {
            let Some(outer) = &self.0.outer else { return Some(new) };
            return outer.hold(new);
        };
        // Merged, so that many prefixes cost one look through L1.
        let is_alike =
            |held: &&mut Held| Arc::ptr_eq(&held.cache.0, &new.cache.0) && held.owed == new.owed;
        match all.iter_mut().find(is_alike) {
            Some(held) => held.add(new),
            None => all.push(new),
        }
        None
    }
}

pub(crate) struct WriteScope {
    pub deferred: Deferred,
    /// Whether the database may commit after the scope has ended, although that has run to its end.
    pub may_commit_later: bool,
    has_run: bool,
}

impl WriteScope {
    pub fn open() -> Self {
        let shared = Shared { held: Mutex::new(Some(Vec::new())), outer: Deferred::enclosing() };
        Self { deferred: Deferred(shared.into()), may_commit_later: false, has_run: false }
    }

    pub async fn run<F: Future>(&mut self, future: F) -> F::Output {
        let mut future = pin!(future);
        let output = poll_fn(|cx| self.deferred.enter(|| future.as_mut().poll(cx))).await;
        self.has_run = true;
        output
    }

    /// Submits the invalidations, and waits for L2. Dropping the scope only submits them.
    pub async fn close(self) {
        let confirmed = |(cache, receipt): (Cache, _)| async move {
            cache.instance().invalidator.confirmed(receipt).await
        };
        join_all(self.submit().into_iter().map(confirmed)).await;
    }

    fn submit(&self) -> Vec<(Cache, Receipt)> {
        let held = self.deferred.0.held.lock().take().unwrap_or_default();
        let submit = |mut held: Held| {
            if !self.has_run {
                held.owed.may_commit_for = Owed::ABANDONED_STATEMENT;
            }
            let mut held = self.deferred.hold(held)?;
            if self.may_commit_later && !held.owed.again_after.is_zero() {
                held.owed.may_commit_for = held.owed.may_commit_for.max(Owed::OPEN_TRANSACTION);
            }
            held.submit()
        };
        held.into_iter().filter_map(submit).collect()
    }
}

impl Drop for WriteScope {
    fn drop(&mut self) {
        self.submit();
    }
}
