//! The catalogue's routes. No handler knows that there is a cache.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Path, Query, Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn};
use axum::routing::{get, put};
use axum::{Json, Router};
use cached_runtime::Cache;
use serde::Deserialize;
use serde_json::{Value, json};

use super::error::ApiError;
use crate::model::{Changes, NewProduct, Product, Summary};
use crate::repository::ProductRepository;

const MAX_BATCH: usize = 100;

type Repository = State<ProductRepository>;
type Result<T> = std::result::Result<T, ApiError>;

pub fn router(repository: ProductRepository) -> Router {
    Router::new()
        .route("/products", get(batch).post(create))
        .route("/products/{id}", get(detail).patch(update).delete(delete))
        .route("/products/{id}/category", put(move_to_category))
        .route("/products/by-slug/{slug}", get(by_slug))
        .route("/categories/{id}/products", get(category_page))
        .with_state(repository)
}

/// Makes `cache` ambient for each request. The tests and `load` run several instances in one
/// process; a service that never does can call `cache.install()` instead.
pub fn with_cache(router: Router, cache: Cache) -> Router {
    router.layer(from_fn(move |request: Request, next: Next| cache.scope(next.run(request))))
}

async fn detail(repository: Repository, Path(id): Path<i64>) -> Result<Json<Arc<Product>>> {
    repository.product(id).await?.map(Json).ok_or_else(ApiError::not_found)
}

async fn by_slug(repository: Repository, Path(slug): Path<String>) -> Result<Json<Arc<Product>>> {
    repository.product_by_slug(&slug).await?.map(Json).ok_or_else(ApiError::not_found)
}

#[derive(Deserialize)]
struct Page {
    /// The last id of the page before.
    #[serde(default)]
    after: i64,
}

async fn category_page(
    repository: Repository,
    Path(id): Path<i64>,
    Query(page): Query<Page>,
) -> Result<Json<Vec<Summary>>> {
    Ok(Json(repository.category_page(id, page.after).await?))
}

#[derive(Deserialize)]
struct Batch {
    ids: String,
}

async fn batch(
    repository: Repository,
    Query(batch): Query<Batch>,
) -> Result<Json<BTreeMap<i64, Summary>>> {
    let ids: Option<Vec<i64>> = batch.ids.split(',').map(|id| id.parse().ok()).collect();
    let ids = ids.filter(|ids| ids.len() <= MAX_BATCH).ok_or_else(|| {
        ApiError::bad_request(format!("`ids` takes 1 to {MAX_BATCH} numbers, as in ids=1,2,3"))
    })?;
    Ok(Json(repository.summaries(&ids).await?))
}

async fn create(
    repository: Repository,
    Json(product): Json<NewProduct>,
) -> Result<(StatusCode, Json<Value>)> {
    let id = repository.create(&product).await?;
    Ok((StatusCode::CREATED, Json(json!({ "id": id }))))
}

async fn update(
    repository: Repository,
    Path(id): Path<i64>,
    Json(changes): Json<Changes>,
) -> Result<StatusCode> {
    written(repository.update(id, &changes).await?)
}

#[derive(Deserialize)]
struct Destination {
    category_id: i64,
}

async fn move_to_category(
    repository: Repository,
    Path(id): Path<i64>,
    Json(destination): Json<Destination>,
) -> Result<StatusCode> {
    written(repository.move_to_category(id, destination.category_id).await?)
}

async fn delete(repository: Repository, Path(id): Path<i64>) -> Result<StatusCode> {
    written(repository.delete(id).await?)
}

fn written(found: bool) -> Result<StatusCode> {
    found.then_some(StatusCode::NO_CONTENT).ok_or_else(ApiError::not_found)
}
