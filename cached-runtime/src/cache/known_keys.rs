//! Builds a function's filter of known keys, and rebuilds it from time to time.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use serde::Serialize;

use super::Cache;
use crate::cause::Cause;
use crate::function::{FOREVER, PLACEHOLDER, pattern_of};
use crate::key::{Key, KeyBuilder};
use crate::known_keys::Filter;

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
    Source(#[source] Cause),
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

async fn build<'a, I: KnownId, E: Into<Box<dyn Error + Send + Sync>>>(
    filter: &Filter,
    error_rate: f64,
    list: impl FnOnce() -> BoxStream<'a, Result<I, E>>,
) -> Result<usize, KnownKeysError> {
    filter.begin_build();
    let mut ids = list();
    let mut hashes = Vec::new();
    let texts = Vec::from_iter(filter.pattern.split(PLACEHOLDER));
    while let Some(key) =
        ids.next().await.map(|id| id.map(|id| id.into_key(&texts)).map_err(E::into))
    {
        let key = key.map_err(|error| {
            KnownKeysError::Source(Cause { text: error.to_string(), original: Some(error.into()) })
        })?;
        hashes.push(filter.hash(key.ok_or(KnownKeysError::NeedsKeys)?.as_str()));
        tokio::task::consume_budget().await;
    }
    filter.finish_build(&hashes, error_rate).await;
    Ok(hashes.len())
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
        E: Into<Box<dyn Error + Send + Sync>> + 'static,
    {
        let KnownKeys { template, error_rate, rebuild_every } = settings;
        let pattern = pattern_of(&template).ok_or(KnownKeysError::UnknownTemplate(template))?;
        if !(error_rate > 0.0 && error_rate < 1.0) || rebuild_every.is_zero() {
            return Err(KnownKeysError::Setting);
        }
        let filter = self.running_instance().invalidator.filters.add(pattern);
        let count = build(&filter, error_rate, || list(&database)).await?;
        let filter = Arc::downgrade(&filter);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(rebuild_every).await;
                let Some(filter) = filter.upgrade() else { return };
                if build(&filter, error_rate, || list(&database)).await.is_err() {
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
