//! The operator's routes. Each is one call of `Cache`.

use axum::extract::{Query, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use cached_runtime::{Cache, HotKey, Inspection, Invalidation, Mode, Stats};
use serde::Deserialize;

pub fn router(cache: Cache) -> Router {
    Router::new()
        .route("/admin/stats", get(stats))
        .route("/admin/hot-keys", get(hot_keys))
        .route("/admin/inspect", get(inspect))
        .route("/admin/invalidate", post(invalidate))
        .route("/admin/mode", get(mode).put(set_mode))
        .with_state(cache)
}

async fn stats(cache: State<Cache>) -> Json<Stats> {
    Json(cache.stats())
}

#[derive(Deserialize)]
struct Top {
    count: Option<usize>,
}

async fn hot_keys(cache: State<Cache>, Query(top): Query<Top>) -> Json<Vec<HotKey>> {
    Json(cache.hot_keys(top.count.unwrap_or(10)))
}

#[derive(Deserialize)]
struct Inspected {
    key: String,
}

async fn inspect(cache: State<Cache>, Query(inspected): Query<Inspected>) -> Json<Inspection> {
    Json(cache.inspect(inspected.key).await)
}

/// `{"key": "pms:product:42"}` or `{"prefix": "pms:slug:"}`.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Target {
    Key(String),
    Prefix(String),
}

async fn invalidate(cache: State<Cache>, Json(target): Json<Target>) -> Json<Invalidation> {
    Json(match target {
        Target::Key(key) => cache.invalidate(key).await,
        Target::Prefix(prefix) => cache.invalidate_prefix(prefix).await,
    })
}

async fn mode(cache: State<Cache>) -> Json<Mode> {
    Json(cache.mode())
}

async fn set_mode(cache: State<Cache>, Json(mode): Json<Mode>) -> Json<Mode> {
    cache.set_mode(mode);
    Json(cache.mode())
}
