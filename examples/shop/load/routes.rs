//! The two routes that are measured.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::routing::{get, put};
use axum::{Json, Router};

use crate::cache_aside::Catalogue;
use crate::model::Product;
use crate::service::error::ApiError;

impl Catalogue {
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
