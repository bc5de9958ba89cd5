//! One copy of the service, and the two ways to call it.

use std::fmt;

use anyhow::{Context, Result};
use axum::serve::ListenerExt;
use cached_runtime::{Cache, CacheBuilder, Mode};
use tokio::net::TcpListener;
use tokio::task::AbortHandle;

use super::workload::Call;
use crate::cache_aside::Catalogue;
use crate::service::public::with_cache;

#[derive(Clone, Copy, PartialEq)]
pub enum Setup {
    /// No `Cache` at all. `Mode::Off` would make each write pay for an invalidation.
    NoCache,
    RedisOnly,
    BothLevels,
}

impl Setup {
    pub const ALL: [Self; 3] = [Self::NoCache, Self::RedisOnly, Self::BothLevels];

    async fn cache(self, builder: CacheBuilder) -> Result<Option<Cache>> {
        let mode = match self {
            Self::NoCache => return Ok(None),
            Self::RedisOnly => Mode::L2Only,
            Self::BothLevels => Mode::Both,
        };
        let cache = builder.build().await?;
        cache.set_mode(mode);
        Ok(Some(cache))
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoCache => "no cache",
            Self::RedisOnly => "Redis only",
            Self::BothLevels => "both levels",
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Via {
    Repository,
    Http,
}

impl Via {
    pub const ALL: [Self; 2] = [Self::Repository, Self::Http];
}

impl fmt::Display for Via {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Repository => "Repository calls",
            Self::Http => "HTTP requests",
        })
    }
}

pub struct Instance {
    pub cache: Option<Cache>,
    catalogue: Catalogue,
    client: reqwest::Client,
    url: String,
    server: AbortHandle,
}

impl Instance {
    pub async fn start(setup: Setup, builder: CacheBuilder, catalogue: Catalogue) -> Result<Self> {
        let cache = setup.cache(builder).await?;
        let mut router = catalogue.clone().router();
        if let Some(cache) = &cache {
            router = with_cache(router, cache.clone());
        }
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}", listener.local_addr()?);
        let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
        let server = tokio::spawn(axum::serve(listener, router).into_future()).abort_handle();
        let client = reqwest::Client::builder().no_proxy().build()?;
        Ok(Self { cache, catalogue, client, url, server })
    }

    /// Runs `future` with this instance's cache ambient, if it has one.
    pub async fn scope<T>(&self, future: impl Future<Output = T>) -> T {
        match &self.cache {
            Some(cache) => cache.scope(future).await,
            None => future.await,
        }
    }

    /// Call it inside [`scope`](Self::scope).
    pub async fn call(&self, via: Via, call: Call) -> Result<()> {
        match via {
            Via::Repository => self.call_repository(call).await,
            Via::Http => self.call_http(call).await,
        }
    }

    async fn call_repository(&self, call: Call) -> Result<()> {
        match call {
            Call::Read { id } => {
                let product = self.catalogue.product(id).await?;
                product.filter(|product| product.id == id).map(drop).context("a wrong answer")
            }
            Call::SetPrice { id, cents } => Ok(self.catalogue.set_price(id, cents).await?),
        }
    }

    async fn call_http(&self, call: Call) -> Result<()> {
        let request = match call {
            Call::Read { id } => self.client.get(format!("{}/products/{id}", self.url)),
            Call::SetPrice { id, cents } => {
                self.client.put(format!("{}/products/{id}/price", self.url)).json(&cents)
            }
        };
        request.send().await?.error_for_status()?.bytes().await?;
        Ok(())
    }

    pub async fn stop(&self) -> Result<()> {
        self.server.abort();
        if let Some(cache) = &self.cache {
            cache.shutdown().await?;
        }
        Ok(())
    }
}
