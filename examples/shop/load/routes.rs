//! What is measured: the product query with L1 at five minutes, one write, and their two routes.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::routing::{get, put};
use axum::{Json, Router};
use cached_runtime::{cache_evict, two_level_cached};

use crate::database::Database;
use crate::model::Product;
use crate::repository::query_product;
use crate::service::error::ApiError;

#[derive(Clone)]
pub struct Catalogue(pub Arc<Database>);

impl cached_runtime::SingleSource for Catalogue {}

impl Catalogue {
    #[two_level_cached(key = "load:product:<id>", l1_ttl = "5m", l2_ttl = "30m", null_ttl = "60s")]
    pub async fn product(&self, id: i64) -> sqlx::Result<Option<Arc<Product>>> {
        query_product(&self.0, id).await
    }

    #[cache_evict(key = "load:product:<id>")]
    pub async fn set_price(&self, id: i64, cents: u32) -> sqlx::Result<()> {
        let update = sqlx::query("UPDATE products SET price_cents = ? WHERE id = ?");
        update.bind(cents).bind(id).execute(self.0.writer()).await.map(drop)
    }

    pub fn router(self) -> Router {
        Router::new()
            .route("/products/{id}", get(detail))
            .route("/products/{id}/price", put(set_price))
            .with_state(self)
    }
}

async fn detail(
    catalogue: State<Catalogue>,
    Path(id): Path<i64>,
) -> Result<Json<Arc<Product>>, ApiError> {
    catalogue.product(id).await?.map(Json).ok_or_else(ApiError::not_found)
}

async fn set_price(
    catalogue: State<Catalogue>,
    Path(id): Path<i64>,
    Json(cents): Json<u32>,
) -> Result<(), ApiError> {
    Ok(catalogue.set_price(id, cents).await?)
}
