//! Checking a cache against its loaders.

use crate::cache::Cache;
use crate::instance::SwitchError;
use crate::verify::OutdatedHit;

/// While it lives, every hit is verified.
struct Assertion<'a>(&'a Cache);

impl Assertion<'_> {
    fn set(&self, is_running: bool) -> Vec<OutdatedHit> {
        self.0.instance().verifier.set_asserting(is_running)
    }
}

impl Drop for Assertion<'_> {
    fn drop(&mut self) {
        self.set(false);
    }
}

impl Cache {
    /// Changes the share of [`CacheBuilder::verify`](crate::CacheBuilder::verify), on this instance.
    ///
    /// # Errors
    /// If it is not from 0 to 1.
    pub fn set_verify(&self, share: f64) -> Result<(), SwitchError> {
        SwitchError::check_share(share)?;
        self.instance().verifier.set_share(share);
        Ok(())
    }

    /// The last hundred that this instance has confirmed, and then those that it has not.
    pub fn outdated_hits(&self) -> Vec<OutdatedHit> {
        self.instance().verifier.reports()
    }

    /// For tests. Warms the cache with `reads`, runs `write`, and compares each read with its
    /// loader. Both run in this cache's [`scope`](Self::scope), and `reads` runs five times.
    /// It waits for the outbox's followers. Nothing else should use the cache meanwhile.
    ///
    /// # Panics
    /// If a read is outdated, with each such function's name. Also if no read was cached.
    pub async fn assert_invalidates<T>(
        &self,
        reads: impl AsyncFn(),
        write: impl Future<Output = T>,
    ) -> T {
        let verified = || self.stats().families.iter().map(|f| f.verified_hits).sum::<u64>();
        let read = async || {
            self.instance().invalidator.feeds.catch_up().await;
            self.scope(reads()).await;
            self.instance().finish_fills().await;
        };
        read().await;
        let before = verified();
        let assertion = Assertion(self);
        assertion.set(true);
        read().await;
        assert!(
            verified() > before,
            "no read was answered from the cache, so there is nothing to check"
        );
        // What was outdated before the write is not its fault.
        self.invalidate_many(assertion.set(false).into_iter().map(|hit| hit.key)).await;
        read().await;
        assertion.set(true);
        let output = self.scope(write).await;
        assertion.set(true);
        read().await;
        read().await;
        let mut outdated = assertion.set(false);
        outdated.retain(|hit| hit.is_confirmed);
        let mut outdated = Vec::from_iter(outdated.iter().map(ToString::to_string));
        outdated.sort();
        assert!(outdated.is_empty(), "the write invalidates too little:\n{}", outdated.join("\n"));
        output
    }
}
