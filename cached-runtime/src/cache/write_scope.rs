//! Holds invalidations back until a transaction has ended.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::Cache;
use crate::invalidate::{Receipt, Targets};
use crate::local::Detour;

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
    let mut scope = WriteScope::open();
    let output = scope.run(future).await;
    scope.close().await;
    output
}

struct Held {
    cache: Cache,
    targets: Targets,
    again_after: Option<Duration>,
}

#[derive(Clone, Default)]
pub(crate) struct Deferred(Arc<Mutex<Vec<Held>>>);

impl Deferred {
    pub fn defer(&self, cache: &Cache, targets: Targets, again_after: Option<Duration>) {
        let mut all = self.0.lock();
        // Merged, so that many prefixes cost one look through L1.
        match all
            .iter_mut()
            .find(|held| Arc::ptr_eq(&held.cache.0, &cache.0) && held.again_after == again_after)
        {
            Some(held) => held.targets.extend(targets),
            None => all.push(Held { cache: cache.clone(), targets, again_after }),
        }
    }
}

pub(crate) struct WriteScope {
    pub deferred: Deferred,
    is_outermost: bool,
    has_run: bool,
}

impl WriteScope {
    pub fn is_active() -> bool {
        DEFERRED.try_with(|_| ()).is_ok()
    }

    pub(super) fn enclosing() -> Option<Deferred> {
        DEFERRED.try_get().ok()
    }

    pub fn open() -> Self {
        let enclosing = Self::enclosing();
        Self {
            is_outermost: enclosing.is_none(),
            deferred: enclosing.unwrap_or_default(),
            has_run: false,
        }
    }

    pub async fn run<F: Future>(&mut self, future: F) -> F::Output {
        let mut future = pin!(DEFERRED.scope(self.deferred.clone(), future));
        let output = poll_fn(|cx| {
            let _detour = Detour::enter();
            future.as_mut().poll(cx)
        })
        .await;
        self.has_run = true;
        output
    }

    /// Submits the invalidations, and waits for L2. Dropping the scope only submits them.
    pub async fn close(self) {
        let receipts = self.submit();
        join_all(
            receipts.iter().map(|(cache, receipt)| cache.core().invalidator.confirmed(*receipt)),
        )
        .await;
    }

    fn submit(&self) -> Vec<(Cache, Receipt)> {
        let held = if self.is_outermost {
            std::mem::take(&mut *self.deferred.0.lock())
        } else {
            Vec::new()
        };
        let submit = |Held { cache, targets, again_after }| {
            let receipt = cache.submit(&targets);
            if let Some(after) = again_after.or((!self.has_run).then_some(AGAIN_IF_DROPPED)) {
                cache.core().invalidator.repeat(targets, after);
            }
            (cache, receipt)
        };
        held.into_iter().map(submit).collect()
    }
}

impl Drop for WriteScope {
    fn drop(&mut self) {
        self.submit();
    }
}
