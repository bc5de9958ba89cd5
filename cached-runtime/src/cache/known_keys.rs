//! A Bloom filter of the keys that exist, which answers "nothing" for the others with no I/O.

use std::fmt::Display;
use std::hash::BuildHasher;

use std::sync::{Arc, Weak};
use std::time::Duration;

use fastbloom::BloomFilter;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use parking_lot::RwLock;
use serde::Serialize;

use super::Cache;
use crate::family::{FOREVER, PLACEHOLDER, pattern_of};
use crate::key::{Key, KeyBuilder, Name};
use crate::protect::KeyFilter;

/// More invalidations than this during one build spoil it.
const MAX_ANNOUNCED: usize = 1_000_000;

/// The settings of [`Cache::known_keys`].
#[derive(Clone, Debug)]
#[must_use]
pub struct KnownKeys {
    template: String,
    error_rate: f64,
    rebuild_every: Duration,
}

impl KnownKeys {
    /// For the function with this key template, spelled as in its attribute.
    pub fn new(template: impl Into<String>) -> Self {
        Self {
            template: template.into(),
            error_rate: 0.001,
            rebuild_every: Duration::from_secs(600),
        }
    }

    /// The share of missing keys that get past the filter. Default: 0.001, at 2.3 bytes a key.
    pub fn error_rate(self, rate: f64) -> Self {
        Self { error_rate: rate, ..self }
    }

    /// How long after one build the next starts. Default: ten minutes.
    pub fn rebuild_every(self, interval: Duration) -> Self {
        Self { rebuild_every: interval.min(FOREVER), ..self }
    }
}

/// Why [`Cache::known_keys`] has built no filter.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KnownKeysError {
    /// No function has the template.
    #[error("no cached function has the key template \"{0}\"")]
    UnknownTemplate(String),
    /// A setting is out of range.
    #[error("`error_rate` must be above 0 and below 1, and `rebuild_every` above zero")]
    Setting,
    /// An id does not fit the template.
    #[error(
        "a template needs exactly one placeholder to take ids; list whole keys, made with `key!`"
    )]
    NeedsKeys,
    /// The stream gave this error.
    #[error("listing the keys failed: {0}")]
    Source(String),
}

/// An item of the stream that [`Cache::known_keys`] reads: the value of the template's one
/// placeholder, or a whole [`Key`].
pub trait KnownId {
    #[doc(hidden)]
    fn into_key(self, texts: &[&str]) -> Option<Key>;
}

impl KnownId for Key {
    fn into_key(self, _: &[&str]) -> Option<Key> {
        Some(self)
    }
}

impl<T: Serialize> KnownId for T {
    fn into_key(self, texts: &[&str]) -> Option<Key> {
        let [before, after] = texts else { return None };
        Some(KeyBuilder::default().text(before).part(&self).text(after).finish())
    }
}

#[derive(Default)]
struct State {
    /// `None` lets everything through.
    bloom: Option<BloomFilter>,
    /// The keys announced since the running build began. `None` if there is none, or it is spoilt.
    announced: Option<Vec<u64>>,
}

struct Filter {
    pattern: &'static str,
    texts: Vec<&'static str>,
    error_rate: f64,
    hasher: foldhash::quality::RandomState,
    state: RwLock<State>,
}

impl KeyFilter for Filter {
    fn pattern(&self) -> &'static str {
        self.pattern
    }

    fn rules_out(&self, key: &str) -> bool {
        self.state
            .read()
            .bloom
            .as_ref()
            .is_some_and(|bloom| !bloom.contains_hash(self.hasher.hash_one(key)))
    }

    fn announce(&self, keys: &[Name], prefixes: &[Name]) {
        let (start, state) = (self.texts[0], &mut *self.state.write());
        if prefixes.iter().any(|prefix| prefix.starts_with(start) || start.starts_with(&**prefix)) {
            *state = State::default();
        }
        for hash in
            keys.iter().filter(|key| key.starts_with(start)).map(|key| self.hasher.hash_one(&**key))
        {
            state.bloom.iter_mut().for_each(|bloom| _ = bloom.insert_hash(hash));
            state.announced.iter_mut().for_each(|announced| announced.push(hash));
        }
        state.announced.take_if(|announced| announced.len() > MAX_ANNOUNCED);
    }
}

impl Filter {
    async fn build<'a, I: KnownId, E: Display>(
        &self,
        list: impl FnOnce() -> BoxStream<'a, Result<I, E>>,
    ) -> Result<usize, KnownKeysError> {
        // Before the query starts, so that a row inserted meanwhile is in one or the other.
        self.state.write().announced = Some(Vec::new());
        let (mut ids, mut hashes) = (list(), Vec::new());
        while let Some(key) = ids
            .next()
            .await
            .map(|id| id.map(|id| id.into_key(&self.texts)).map_err(|e| e.to_string()))
        {
            let key = key.map_err(KnownKeysError::Source)?.ok_or(KnownKeysError::NeedsKeys)?;
            hashes.push(self.hasher.hash_one(key.as_str()));
            tokio::task::consume_budget().await;
        }
        // With room for the rows that are inserted until the next build.
        let mut bloom = BloomFilter::with_false_pos(self.error_rate)
            .expected_items(hashes.len() * 5 / 4 + 1_024);
        for chunk in hashes.chunks(16_384) {
            chunk.iter().for_each(|hash| _ = bloom.insert_hash(*hash));
            tokio::task::yield_now().await;
        }
        let mut state = self.state.write();
        if let Some(announced) = state.announced.take() {
            announced.into_iter().for_each(|hash| _ = bloom.insert_hash(hash));
            state.bloom = Some(bloom);
        }
        Ok(hashes.len())
    }
}

impl Cache {
    /// Answers "nothing", with no I/O, for keys of one template that `list` does not give.
    /// Its stream may borrow `database`, as that of sqlx's `fetch` borrows a pool.
    ///
    /// It builds a filter now and returns the number of ids, then rebuilds it in the background.
    /// Every invalidated key is added, so **each insert must invalidate its key**. After a
    /// prefix invalidation or a break in the notices, the filter lets everything through until
    /// the next build. It applies to functions that return an `Option`, have `not_found`, or
    /// are batches.
    ///
    /// # Errors
    /// If the settings are wrong or the first build fails. Nothing is filtered then.
    pub async fn known_keys<D, I, E>(
        &self,
        settings: KnownKeys,
        database: D,
        list: impl Fn(&D) -> BoxStream<'_, Result<I, E>> + Send + Sync + 'static,
    ) -> Result<usize, KnownKeysError>
    where
        D: Send + Sync + 'static,
        I: KnownId + 'static,
        E: Display + 'static,
    {
        let KnownKeys { template, error_rate, rebuild_every } = settings;
        let pattern = pattern_of(&template).ok_or(KnownKeysError::UnknownTemplate(template))?;
        if !(error_rate > 0.0 && error_rate < 1.0) || rebuild_every.is_zero() {
            return Err(KnownKeysError::Setting);
        }
        let texts = pattern.split(PLACEHOLDER).collect();
        let filter = Arc::new(Filter {
            pattern,
            texts,
            error_rate,
            hasher: Default::default(),
            state: RwLock::default(),
        });
        self.running_core().invalidator.filters.set(filter.clone());
        let count = filter.build(|| list(&database)).await?;
        let filter: Weak<Filter> = Arc::downgrade(&filter);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(rebuild_every).await;
                let Some(filter) = filter.upgrade() else { return };
                if filter.build(|| list(&database)).await.is_err() {
                    // The error's text is the user's, and might quote an id.
                    tracing::warn!(
                        template = filter.pattern,
                        "rebuilding the known keys failed; keeping the last filter"
                    );
                }
            }
        });
        Ok(count)
    }
}
