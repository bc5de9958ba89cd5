//! `serve`: starts the HTTP service, and stops it cleanly.

mod admin;
pub mod error;
pub mod public;
#[cfg(test)]
mod tests;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::routing::get;
use cached_runtime::{Cache, WarmUpReport};
use futures_util::FutureExt;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpListener;

use crate::database::{Database, READERS};
use crate::repository::ProductRepository;

/// A real shop would warm its best sellers, or see the `warm_from_hot_keys` example.
const WARM_PRODUCTS: u32 = 100;

#[derive(clap::Args)]
pub struct Options {
    /// The address of the catalogue and of /metrics.
    #[arg(long, default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
    /// The port of /admin, which is always on 127.0.0.1.
    #[arg(long, default_value_t = 3001)]
    admin_port: u16,
    /// Keep the catalogue in this SQLite file, which instances can share. Default: a temporary one.
    #[arg(long, value_name = "FILE")]
    database: Option<PathBuf>,
    /// How many products a new catalogue gets.
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..))]
    products: u32,
    /// How long a call waits for Redis, in milliseconds.
    #[arg(long, default_value_t = 200)]
    timeout: u64,
}

pub async fn run(options: Options, redis: Option<&str>) -> Result<()> {
    let metrics = PrometheusBuilder::new()
        .set_buckets(&[0.001, 0.005, 0.025, 0.1, 0.5, 2.5])?
        .install_recorder()?;
    let service = Service::new(&options, redis).await?;
    let warmed = service.warm_up(WARM_PRODUCTS.min(options.products)).await;
    println!("Warmed {} products in {:.1?}", warmed.succeeded, warmed.elapsed);
    if let Some(error) = warmed.first_error {
        tracing::warn!("{} products were not warmed: {error}", warmed.failed);
    }
    let stop = stop_signal()?;
    println!("Catalogue: http://{}/products/1", service.public.local_addr()?);
    println!("Admin:     http://{}/admin/stats", service.admin.local_addr()?);
    service.serve(metrics, stop).await?;
    println!("Stopped, with every invalidation delivered");
    Ok(())
}

struct Service {
    database: Arc<Database>,
    repository: ProductRepository,
    cache: Cache,
    public: TcpListener,
    admin: TcpListener,
}

impl Service {
    async fn new(options: &Options, redis: Option<&str>) -> Result<Self> {
        let public = listen(options.listen).await?;
        // The admin routes ask for no password, so no option can take them off loopback.
        let admin = listen((Ipv4Addr::LOCALHOST, options.admin_port).into()).await?;
        let database = match &options.database {
            Some(file) => Database::open(file, options.products).await?,
            None => Database::temporary(options.products, READERS).await?,
        };
        let mut cache = Cache::builder()
            .namespace(database.namespace())
            .timeout(Duration::from_millis(options.timeout));
        if let Some(url) = redis {
            cache = cache.redis(url);
        }
        let cache = cache.build().await?;
        let repository = ProductRepository::new(database.clone(), &cache).await?;
        Ok(Self { database, repository, cache, public, admin })
    }

    async fn warm_up(&self, products: u32) -> WarmUpReport {
        self.cache.warm_up(1..=i64::from(products), |id| self.repository.product(id)).run().await
    }

    async fn serve(
        self,
        metrics: PrometheusHandle,
        stop: impl Future<Output = ()> + Send + 'static,
    ) -> Result<()> {
        let public = public::with_cache(public::router(self.repository), self.cache.clone())
            .route("/metrics", get(async move || metrics.render()));
        let stop = stop.shared();
        tokio::try_join!(
            serve_until(self.public, public, stop.clone()),
            serve_until(self.admin, admin::router(self.cache.clone()), stop),
        )?;
        // Only now, since the last requests may have queued invalidations.
        let delivered = self.cache.shutdown().await;
        self.database.close().await;
        Ok(delivered?)
    }
}

async fn listen(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}

async fn serve_until(
    listener: TcpListener,
    router: Router,
    stop: impl Future<Output = ()> + Send + 'static,
) -> std::io::Result<()> {
    axum::serve(listener, router).with_graceful_shutdown(stop).await
}

#[cfg(unix)]
fn stop_signal() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> Result<impl Future<Output = ()>> {
    Ok(tokio::signal::ctrl_c().map(drop))
}
