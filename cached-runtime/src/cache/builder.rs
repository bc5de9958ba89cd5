//! Setting up a cache.

use std::fmt;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::TryFutureExt;

use super::background::Background;
use super::{Cache, Handle};
use crate::cause::Cause;
use crate::function::{find_clash, find_mismatched_writers, warn_of_unmatched_writers};
use crate::instance::{Functions, Instance};
use crate::invalidation::Invalidator;
use crate::l1::L1;
use crate::l2::{
    Activity, Backend, Callback, ClientSlot, Credentials, MemoryStore, RedisStore, Supervisor, Tls,
};

const LONGEST_TIMEOUT: Duration = Duration::from_secs(3_600);

/// A mistake that [`CacheBuilder::build`] has found. An outage is never one.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BuildError {
    /// The URL, the credentials, the permissions or TLS. The text shows no password.
    #[error("cannot use Redis: {0}")]
    Redis(#[source] Cause),
    /// Two functions have one key template, and not both say `shared`.
    #[error("{0}")]
    ClashingTemplates(String),
    /// A `#[cache_evict]` has a reader's template, but builds one of its parts differently.
    #[error("{0}")]
    MismatchedWriter(String),
    /// A setting is out of range, or names no function.
    #[error("{0}")]
    Setting(String),
}

/// The message itself, since `main` and `unwrap` print an error this way.
impl fmt::Debug for BuildError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[derive(Clone)]
enum Level2 {
    Embedded,
    Memory(MemoryStore),
    Redis(String),
}

/// The settings of a [`Cache`]. Made by [`Cache::builder`].
#[derive(Clone)]
#[must_use]
pub struct CacheBuilder {
    l2: Level2,
    tls: Tls,
    credentials: Option<Callback>,
    client_tracking: bool,
    idle_interval: Duration,
    namespace: String,
    l1_capacity: u64,
    l1_max_entry: u64,
    timeout: Duration,
    jitter: f64,
    max_reloads: usize,
    #[cfg(feature = "verify")]
    verify: f64,
    #[cfg(feature = "admin")]
    switches: std::collections::BTreeMap<String, crate::Switches>,
}

impl Default for CacheBuilder {
    fn default() -> Self {
        Self {
            l2: Level2::Embedded,
            tls: Tls::default(),
            credentials: None,
            client_tracking: false,
            idle_interval: Duration::from_secs(1),
            namespace: String::new(),
            l1_capacity: 64 << 20,
            l1_max_entry: 1 << 20,
            timeout: Duration::from_millis(200),
            jitter: 0.1,
            max_reloads: 16,
            #[cfg(feature = "verify")]
            verify: 0.0,
            #[cfg(feature = "admin")]
            switches: Default::default(),
        }
    }
}

impl CacheBuilder {
    /// Uses Redis or Valkey as L2.
    ///
    /// | Deployment | URL |
    /// |---|---|
    /// | One server, a hosted service or a Cluster | `redis://user:password@host:6379/0` |
    /// | A Cluster, by several of its nodes | `redis-cluster://host:6379?node=other:6379` |
    /// | A Unix socket | `redis+unix:///run/redis.sock?db=0` |
    /// | Sentinel | `redis-sentinel://host:26379?sentinelServiceName=name&node=other:26379` |
    /// | TLS | `rediss` in place of `redis` |
    pub fn redis(self, url: impl Into<String>) -> Self {
        Self { l2: Level2::Redis(url.into()), ..self }
    }

    /// Uses `store` as L2. With neither this nor [`redis`](Self::redis), the cache gets a store
    /// of its own, a quarter the size of L1.
    pub fn store(self, store: MemoryStore) -> Self {
        Self { l2: Level2::Memory(store), ..self }
    }

    /// Puts `namespace` and a colon before every key in L2. Caches hear each other's
    /// invalidations only within one namespace. Default: none.
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    /// The bytes that L1 may take, its own bookkeeping included. Default: 64 MiB.
    pub fn l1_capacity(self, bytes: u64) -> Self {
        Self { l1_capacity: bytes, ..self }
    }

    /// A larger entry is kept in L2 only. Default: 1 MiB.
    pub fn l1_max_entry(self, bytes: u64) -> Self {
        Self { l1_max_entry: bytes, ..self }
    }

    /// How long a call waits for L2 before it goes to its loader. Default: 200 ms.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Shortens each TTL by a random part of up to this fraction, so that entries loaded
    /// together do not expire together. Default: 0.1.
    pub fn jitter(self, fraction: f64) -> Self {
        Self { jitter: fraction, ..self }
    }

    /// How many `stale_while_revalidate` reloads may run at once. Default: 16.
    pub fn max_reloads(self, count: usize) -> Self {
        Self { max_reloads: count, ..self }
    }

    /// Has this share of all hits, from 0 to 1, run their loaders too. Such a call gets the
    /// loader's value, and a difference that no invalidation explains goes to
    /// [`Cache::outdated_hits`]. Default: 0.
    #[cfg(feature = "verify")]
    pub fn verify(self, share: f64) -> Self {
        Self { verify: share, ..self }
    }

    /// Starts with these switches: see [`Cache::set_switches`].
    #[cfg(feature = "admin")]
    pub fn switches<T: Into<String>>(
        mut self,
        switches: impl IntoIterator<Item = (T, crate::Switches)>,
    ) -> Self {
        self.switches =
            switches.into_iter().map(|(template, own)| (template.into(), own)).collect();
        self
    }

    /// Also drops an L1 entry when any client writes or deletes its key, or flushes the
    /// database, through Redis's `CLIENT TRACKING`. Default: off.
    ///
    /// Redis reports the cache's own fills too, so a value enters L1 on its second call.
    pub fn client_tracking(self, enabled: bool) -> Self {
        Self { client_tracking: enabled, ..self }
    }

    /// Gets the password from `callback`, for tokens that expire. It is asked at each connection,
    /// and again before [its answer runs out](Credentials::valid_for). If it fails, Redis is away.
    /// Its error is shown nowhere, since it may quote a secret.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use cached_runtime::{Cache, Credentials};
    /// # async fn sign_token() -> std::io::Result<String> { Ok(String::new()) }
    /// Cache::builder().redis("rediss://shop@cache.example").credentials(|| async {
    ///     let token = sign_token().await?;
    ///     std::io::Result::Ok(Credentials::new(token).valid_for(Duration::from_secs(900)))
    /// });
    /// ```
    pub fn credentials<F, E>(self, callback: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, E>> + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>> + 'static,
    {
        Self { credentials: Some(Arc::new(move || Box::pin(callback().map_err(E::into)))), ..self }
    }

    /// The time between commands on an instance that has had no call for two seconds. With a
    /// longer one, its first calls may get what a dead writer or a lost notice has left in L1.
    /// Default: 1 s.
    pub fn idle_interval(self, interval: Duration) -> Self {
        Self { idle_interval: interval, ..self }
    }

    /// Trusts these certificates, in PEM form, in place of the system's: as authorities, and each
    /// also as the server's own, whatever its names and dates.
    #[cfg(feature = "tls")]
    pub fn tls_ca(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { tls: Tls::Authority(pem.into()), ..self }
    }

    /// Uses this rustls configuration, as for a client certificate.
    #[cfg(feature = "tls")]
    pub fn tls_config(self, config: rustls::ClientConfig) -> Self {
        Self { tls: Tls::Custom(config.into()), ..self }
    }

    /// Connects, tries each command that the cache needs, and starts its tasks on the current
    /// tokio runtime. With Redis, they run on a thread of the library's if that runtime has only
    /// one, or once it is gone. If Redis is away, the cache starts without it and connects later.
    ///
    /// # Errors
    /// On a mistake: see [`BuildError`].
    pub async fn build(self) -> Result<Cache, BuildError> {
        let store: Box<dyn Backend> = match &self.l2 {
            Level2::Embedded => Box::new(MemoryStore::with_capacity(self.l1_capacity / 4)),
            Level2::Memory(store) => Box::new(store.clone()),
            Level2::Redis(url) => {
                let store =
                    RedisStore::new(url, &self.tls, self.credentials.clone(), self.client_tracking);
                Box::new(store.map_err(|error| BuildError::Redis(error.detail))?)
            }
        };
        self.build_on(store).await
    }

    pub(crate) async fn build_on(self, store: Box<dyn Backend>) -> Result<Cache, BuildError> {
        self.check()?;
        let namespace = self.namespace.trim_end_matches(':');
        let prefix = if namespace.is_empty() { String::new() } else { format!("{namespace}:") };
        // With key tracking, the heartbeat is what finds a `FLUSHALL`.
        let activity = Activity::new((!self.client_tracking).then_some(self.idle_interval));
        let l1 = Arc::new(L1::new(self.l1_capacity, self.l1_max_entry));
        let l2 = ClientSlot::new(self.timeout, activity);
        let invalidator = Arc::new(Invalidator::new(l1.clone(), l2.clone()));
        let supervisor = Supervisor::new(store, prefix, l2, invalidator.clone());
        let instance = Arc::new(Instance::new(invalidator, self.jitter, self.max_reloads));
        let functions = Functions::new(instance.clone(), namespace);
        #[cfg(feature = "admin")]
        let wrong_setting = |error: crate::SwitchError| BuildError::Setting(error.to_string());
        #[cfg(feature = "admin")]
        functions.set_switches(self.switches).map_err(wrong_setting)?;
        #[cfg(feature = "verify")]
        {
            crate::SwitchError::check_share(self.verify).map_err(wrong_setting)?;
            instance.verifier.set_share(self.verify);
        }
        let background = Background::start(functions, supervisor).await;
        let background = background.map_err(|error| BuildError::Redis(error.detail))?;
        Ok(Cache(Arc::new(Handle { l1, instance, background, scoped_on: Default::default() })))
    }

    fn check(&self) -> Result<(), BuildError> {
        if !(0.0..1.0).contains(&self.jitter) {
            let message = format!(
                "`jitter` must be at least 0 and below 1, such as 0.1; it is {}",
                self.jitter
            );
            return Err(BuildError::Setting(message));
        }
        for (name, time) in [("timeout", self.timeout), ("idle_interval", self.idle_interval)] {
            if time.is_zero() || time > LONGEST_TIMEOUT {
                let message =
                    format!("`{name}` must be above zero and an hour at most; it is {time:?}");
                return Err(BuildError::Setting(message));
            }
        }
        static TEMPLATES: LazyLock<Option<BuildError>> = LazyLock::new(|| {
            warn_of_unmatched_writers();
            let clash = find_clash().map(BuildError::ClashingTemplates);
            clash.or_else(|| find_mismatched_writers().map(BuildError::MismatchedWriter))
        });
        TEMPLATES.clone().map_or(Ok(()), Err)
    }
}

/// Leaves out the URL, which may hold a password.
impl fmt::Debug for CacheBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheBuilder").field("namespace", &self.namespace).finish_non_exhaustive()
    }
}
