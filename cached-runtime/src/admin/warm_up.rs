//! Preloading.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::Instant;

use crate::cache::Cache;

/// A warm-up that has not started. Made by [`Cache::warm_up`].
#[must_use = "call `.run().await`"]
pub struct WarmUp<I, L, P> {
    cache: Cache,
    items: I,
    load: L,
    concurrency: usize,
    progress: P,
}

/// How far a warm-up has got.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct WarmUpReport {
    /// Items whose call returned `Ok`.
    pub succeeded: usize,
    /// Items whose call returned `Err`. They do not stop the others.
    pub failed: usize,
    /// The message of the first error.
    pub first_error: Option<String>,
    /// The time since the start.
    pub elapsed: Duration,
}

impl Cache {
    /// Calls `load` for each of `items`, eight at a time, in this cache's [`scope`](Self::scope).
    ///
    /// `load` calls a cached function, so what L2 already has costs the database nothing.
    pub fn warm_up<I, L, F>(&self, items: I, load: L) -> WarmUp<I::IntoIter, L, fn(&WarmUpReport)>
    where
        I: IntoIterator,
        L: FnMut(I::Item) -> F,
    {
        WarmUp {
            cache: self.clone(),
            items: items.into_iter(),
            load,
            concurrency: 8,
            progress: |_| {},
        }
    }
}

impl<I: Iterator, L, P: FnMut(&WarmUpReport)> WarmUp<I, L, P> {
    /// How many calls may run at once. At least one does.
    pub fn concurrency(self, calls: usize) -> Self {
        Self { concurrency: calls.max(1), ..self }
    }

    /// Calls `progress` after each item.
    pub fn progress<Q: FnMut(&WarmUpReport)>(self, progress: Q) -> WarmUp<I, L, Q> {
        WarmUp {
            cache: self.cache,
            items: self.items,
            load: self.load,
            concurrency: self.concurrency,
            progress,
        }
    }

    /// Runs it to the end, in the caller's task.
    pub async fn run<F, T, E>(mut self) -> WarmUpReport
    where
        L: FnMut(I::Item) -> F,
        F: Future<Output = Result<T, E>>,
        E: std::fmt::Display,
    {
        let started = Instant::now();
        let mut report = WarmUpReport::default();
        let mut running = FuturesUnordered::new();
        loop {
            while running.len() < self.concurrency
                && let Some(item) = self.items.next()
            {
                running.push(self.cache.scope((self.load)(item)));
            }
            match running.next().await {
                None => return report,
                Some(Ok(_)) => report.succeeded += 1,
                Some(Err(error)) => {
                    report.failed += 1;
                    report.first_error.get_or_insert_with(|| error.to_string());
                }
            }
            report.elapsed = started.elapsed();
            (self.progress)(&report);
        }
    }
}
