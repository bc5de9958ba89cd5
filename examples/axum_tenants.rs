//! A cache for each tenant, under axum.
//!
//! Each tenant's repository holds its own cache and names it in the attribute. No scope is
//! involved, so a call uses the right cache in whatever task it runs.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::get;
use axum::{Extension, Router};
use cached_runtime::{Cache, MemoryStore, two_level_cached};
use tokio::net::TcpListener;

#[derive(Clone)]
struct Tenant {
    /// Stands for the tenant's own database.
    name: &'static str,
    cache: Cache,
}

impl Tenant {
    /// The key names no tenant: each one's cache has a namespace.
    #[two_level_cached(key = "page:<id>", l1_ttl = "1m", l2_ttl = "30m", cache = self.cache)]
    async fn page(&self, id: u32) -> String {
        format!("page {id} of {}", self.name)
    }
}

type Tenants = Arc<HashMap<&'static str, Tenant>>;

/// A real service takes the tenant from the request's credentials, not from a bare header.
async fn enter_tenant(
    State(tenants): State<Tenants>,
    mut request: Request,
    next: Next,
) -> Result<Response, StatusCode> {
    let name = request.headers().get("x-tenant").and_then(|name| name.to_str().ok());
    let tenant = name.and_then(|name| tenants.get(name)).ok_or(StatusCode::FORBIDDEN)?;
    request.extensions_mut().insert(tenant.clone());
    Ok(next.run(request).await)
}

async fn page(
    Extension(tenant): Extension<Tenant>,
    Path(id): Path<u32>,
) -> Result<String, StatusCode> {
    let task = tokio::spawn(async move { tenant.page(id).await });
    task.await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}

#[tokio::main]
async fn main() -> Result<()> {
    let tenants = tenants_on_one_store(["north", "south"]).await?;
    let router = Router::new()
        .route("/pages/{id}", get(page))
        .layer(from_fn_with_state(tenants.clone(), enter_tenant));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/pages/1", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, router).into_future());

    let client = reqwest::Client::builder().no_proxy().build()?;
    for name in ["north", "south", "north", "south"] {
        let page = client.get(&url).header("x-tenant", name).send().await?.text().await?;
        assert_eq!(page, format!("page 1 of {name}"));
    }
    for Tenant { name, cache } in tenants.values() {
        let stats = &cache.stats().families[0];
        assert_eq!((stats.loads, stats.l1_hits), (1, 1));
        println!("{name}: {} load and {} L1 hit of its own page", stats.loads, stats.l1_hits);
    }
    Ok(())
}

/// Each cache has its own L1 and connections. For many tenants, use one cache and put the tenant
/// in the key: `"<self.name>:page:<id>"`.
async fn tenants_on_one_store(names: [&'static str; 2]) -> Result<Tenants> {
    let (store, mut tenants) = (MemoryStore::new(), HashMap::new());
    for name in names {
        let builder = Cache::builder().store(store.clone()).namespace(name).l1_capacity(8 << 20);
        tenants.insert(name, Tenant { name, cache: builder.build().await? });
    }
    Ok(Arc::new(tenants))
}
