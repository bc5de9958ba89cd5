//! Checking a cache against its loaders, and switching its functions.

use std::collections::BTreeMap;

use super::Cache;
use crate::miss::{SwitchError, Switches};
use crate::verify::OutdatedHit;

/// While it lives, every hit is verified.
struct Assertion<'a>(&'a Cache);

impl Assertion<'_> {
    fn set(&self, is_running: bool) -> Vec<OutdatedHit> {
        let outdated = self.0.instance().verifier.set_asserting(is_running);
        let _ = self.0.instance().change_settings(|_| {});
        outdated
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
        self.instance().change_settings(|settings| settings.verify = share)
    }

    /// The last hundred that this instance has confirmed, and then those that it has not.
    pub fn outdated_hits(&self) -> Vec<OutdatedHit> {
        self.instance().verifier.reports()
    }

    /// The switches that are set, by template.
    pub fn switches(&self) -> BTreeMap<String, Switches> {
        self.instance().settings().switches
    }

    /// Replaces all switches on this instance. Each is named by a template as it is spelled in its
    /// attribute, or by the name of a [`Policy`](crate::Policy) that exists. They hold at once.
    ///
    /// # Errors
    /// On an unknown template, or a value out of range.
    pub fn set_switches<T: Into<String>>(
        &self,
        switches: impl IntoIterator<Item = (T, Switches)>,
    ) -> Result<(), SwitchError> {
        let switches = switches.into_iter().map(|(template, own)| (template.into(), own)).collect();
        self.instance().change_settings(|settings| settings.switches = switches)
    }

    /// For tests. Warms the cache with `reads`, runs `write`, and compares each read with its
    /// loader. Both run in this cache's [`scope`](Self::scope), and `reads` runs five times.
    /// Nothing else should use the cache meanwhile.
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
            self.scope(reads()).await;
            self.instance().finish_fills().await;
        };
        read().await;
        let (assertion, before) = (Assertion(self), verified());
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
