//! What `#[cache_evict]` wraps round a body.

use std::sync::Once;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};

use crate::cache::{Cache, Deferred, WriteScope};
use crate::function::FOREVER;
use crate::invalidation::Targets;
use crate::key::Key;

/// One function with `#[cache_evict]`.
pub struct Writer {
    function: &'static str,
    warning: Once,
}

impl Writer {
    pub const fn new(function: &'static str) -> Self {
        Self { function, warning: Once::new() }
    }

    /// `Some` for a call that is given a connection.
    pub fn with_connection(&'static self, is_given_one: bool) -> Option<&'static Self> {
        is_given_one.then_some(self)
    }

    fn warn_of_missing_scope(&self) {
        self.warning.call_once(|| {
            tracing::warn!(
                "`{}` is given a connection outside any `write_scope`, so its commit is unknown and \
                 its keys are invalidated again and again for two minutes; put `write_scope` round \
                 the call and its commit",
                self.function
            );
        });
    }
}

/// Once it runs, dropping it still invalidates, as after an error, a panic or a cancellation.
pub struct Evict {
    named: Option<Cache>,
    again_after: Duration,
    with_connection: Option<&'static Writer>,
    targets: Targets,
    running: Option<(WriteScope, Vec<Cache>)>,
}

impl Evict {
    /// An `again_after` of zero is off.
    pub fn new(
        cache: Option<&Cache>,
        again_after: Duration,
        with_connection: Option<&'static Writer>,
    ) -> Self {
        Self {
            named: cache.cloned(),
            again_after: again_after.min(FOREVER),
            with_connection,
            targets: Targets::default(),
            running: None,
        }
    }

    pub fn add(&mut self, keys: Vec<Key>, prefixes: Vec<Key>) {
        let names = |keys: Vec<Key>| keys.into_iter().map(|key| key.0).collect();
        self.targets.extend(Targets { keys: names(keys), prefixes: names(prefixes) });
    }

    pub fn run<F: Future>(&mut self, body: F) -> impl Future<Output = F::Output> {
        let (recorded, scope) = self.open();
        recorded.then(|()| scope.run(body))
    }

    fn open(&mut self) -> (BoxFuture<'static, ()>, &mut WriteScope) {
        let caches = Cache::for_writer(self.named.as_ref());
        if let Some(writer) = self.with_connection
            && !caches.is_empty()
            && Deferred::enclosing().is_none()
        {
            writer.warn_of_missing_scope();
        }
        let mut scope = WriteScope::open();
        // Until `finish`. An error may be a timeout or a broken connection, with the statement still running.
        scope.may_commit_later = true;
        let recorded = defer(&scope, &caches, std::mem::take(&mut self.targets), self.again_after);
        (recorded, &mut self.running.insert((scope, caches)).0)
    }

    pub async fn finish(self) {
        if let Some((mut scope, caches)) = self.running {
            scope.may_commit_later = self.with_connection.is_some();
            let recorded = defer(&scope, &caches, self.targets, self.again_after);
            // The keys from the result must be recorded before an enclosing transaction commits.
            tokio::join!(recorded, scope.close());
        }
    }
}

fn defer(
    scope: &WriteScope,
    caches: &[Cache],
    targets: Targets,
    again_after: Duration,
) -> BoxFuture<'static, ()> {
    let each = caches.iter().zip(std::iter::repeat_n(targets, caches.len()));
    Box::pin(
        join_all(each.map(|(cache, targets)| scope.deferred.defer(cache, targets, again_after)))
            .map(drop),
    )
}
