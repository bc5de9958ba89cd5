//! What `#[cache_evict]` wraps round a body.

use std::time::Duration;

use crate::cache::{Cache, WriteScope};
use crate::invalidate::Targets;
use crate::key::Key;

/// Dropping it, as an error, a panic or a cancellation does, still invalidates.
pub struct Evict {
    scope: WriteScope,
    cache: Option<Cache>,
    again_after: Option<Duration>,
}

impl Evict {
    /// An `again_after` of zero is off.
    pub fn new(cache: Option<&Cache>, again_after: Duration) -> Self {
        let again_after = Some(again_after).filter(|after| !after.is_zero());
        Self { scope: WriteScope::open(), cache: Cache::resolve(cache, Cache::clone), again_after }
    }

    pub fn add(&self, keys: Vec<Key>, prefixes: Vec<Key>) {
        let names = |keys: Vec<Key>| keys.into_iter().map(|key| key.0).collect();
        if let Some(cache) = &self.cache {
            let targets = Targets { keys: names(keys), prefixes: names(prefixes) };
            self.scope.deferred.defer(cache, targets, self.again_after);
        }
    }

    pub fn run<F: Future>(&mut self, body: F) -> impl Future<Output = F::Output> {
        self.scope.run(body)
    }

    pub fn finish(self) -> impl Future<Output = ()> + Send {
        self.scope.close()
    }
}
