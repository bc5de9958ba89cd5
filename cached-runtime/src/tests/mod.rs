//! Tests that need the private store trait or the entry format. The rest are in `tests/`.

/// Runs each test once on a real Redis and once on `MemoryStore`.
macro_rules! on_both_stores {
    ($(async fn $name:ident($store:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn run($store: std::sync::Arc<dyn $crate::l2::Backend>) $body

            #[tokio::test]
            async fn on_redis() {
                let redis = test_servers::Redis::start();
                run($crate::tests::redis_store(&redis.url())).await;
            }

            #[tokio::test]
            async fn on_memory() {
                run(std::sync::Arc::new($crate::MemoryStore::new())).await;
            }
        }
    )*};
}

mod conformance;
mod format;
mod races;
mod rows;
mod simulation;
mod tapped;
mod traps;

use crate::l2::{Backend, RedisStore, Tls};

fn redis_store(url: &str) -> std::sync::Arc<dyn Backend> {
    std::sync::Arc::new(RedisStore::new(url, &Tls::default(), None, false).unwrap())
}
