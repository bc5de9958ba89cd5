//! Caches in users' tests: scopes keep them apart, and a runtime may go away.

use cached_runtime::{Breaker, Cache};
use test_servers::Redis;
use tokio::runtime::Runtime;

use crate::outages::delivered;
use crate::world::{Db, on};

#[tokio::test]
async fn scopes_do_not_see_each_others_rows() {
    let test = async |value| {
        let (cache, db) = (Cache::builder().build().await.unwrap(), Db::default());
        db.set(1, value);
        for _ in 0..3 {
            assert_eq!(db.read(&cache, 1).await, Some(value));
            tokio::task::yield_now().await;
        }
        assert_eq!(
            cache.scope(async { Cache::current().unwrap().stats().families[0].loads }).await,
            1
        );
    };
    tokio::join!(test(1), test(2));
}

#[test]
fn a_cache_outlives_the_runtime_that_built_it() {
    let (redis, db) = (Redis::start(), Db::with_rows(2));
    let cache = Runtime::new().unwrap().block_on(on(&redis));
    assert_eq!(cache.stats().breaker, Breaker::Open);
    for value in [11, 12] {
        Runtime::new().unwrap().block_on(async {
            db.set(1, value);
            cache.invalidate("row:1").await;
            assert_eq!(db.read(&cache, 1).await, Some(value));
            delivered(&cache).await;
            assert_eq!(db.read(&on(&redis).await, 1).await, Some(value));
        });
    }
}
