//! P8: a TTL is an upper bound, L1 never outlives L2, and L1 is bounded.

use std::collections::HashSet;
use std::sync::Arc;

use cached_runtime::{Cache, Expiry, L2State, MemoryStore, two_level_cached};
use test_servers::Redis;
use tokio::time::{advance, sleep};

use crate::world::{Db, Row, Runs, World, eventually, on, secs};

#[two_level_cached(key = "ttl:<id>", l1_ttl = "5 s", l2_ttl = "1h30m", null_ttl = "60s", skip(db))]
async fn row(db: &Db, id: u64) -> Row {
    db.query(id).await
}

async fn exact(store: &MemoryStore) -> Cache {
    Cache::builder().store(store.clone()).jitter(0.0).build().await.unwrap()
}

#[tokio::test]
async fn ttls_follow_the_paused_clock() {
    let (cache, db) = (exact(&MemoryStore::new()).await, Db::with_rows(2));
    let after = async |time, id| {
        advance(time).await;
        cache.scope(row(&db, id)).await.unwrap();
        let stats = &cache.stats().families[0];
        (stats.l1_hits, stats.l2_hits, stats.loads)
    };
    cache.scope(row(&db, 1)).await.unwrap();
    tokio::time::pause();
    assert_eq!(after(secs(1), 1).await, (1, 0, 1));
    assert_eq!(after(secs(4), 1).await, (1, 1, 1));
    assert_eq!(after(secs(90 * 60), 1).await, (1, 1, 2));

    assert_eq!(after(secs(0), 9).await, (1, 1, 3));
    assert_eq!(after(secs(4), 9).await, (2, 1, 3));
    assert_eq!(after(secs(2), 9).await, (2, 2, 3));
    assert_eq!(after(secs(54), 9).await, (2, 2, 4));
    assert_eq!(cache.stats().families[0].null_hits, 2);
}

on_both_stores! {
    async fn l1_never_outlives_l2(world) {
        #[two_level_cached(key = "ttl:short", l1_ttl = "1m", l2_ttl = "1m", skip(runs))]
        async fn short(runs: &Runs) -> usize {
            runs.bump()
        }
        let (runs, build) = (Runs::default(), async || world.builder().jitter(0.0).build().await.unwrap());
        let (a, b) = (build().await, build().await);
        a.scope(short(&runs)).await;
        sleep(secs(2)).await;
        assert_eq!(b.scope(short(&runs)).await, 1);
        // With a second for the two instances' reckonings of the store's clock to differ.
        assert!(b.inspect("ttl:short").await.l1.unwrap() < secs(59));
    }

    async fn nothing_is_remembered_only_with_null_ttl(world) {
        #[derive(Debug, PartialEq)]
        enum Error { Missing { id: u64 }, Other }
        #[two_level_cached(key = "ttl:plain", l1_ttl = "1m", l2_ttl = "1h", skip(runs))]
        async fn plain(runs: &Runs) -> Option<u8> {
            runs.bump();
            None
        }
        #[two_level_cached(key = "ttl:list", l1_ttl = "1m", l2_ttl = "1h", null_ttl = "1m")]
        async fn list() -> Arc<Vec<u8>> {
            Arc::default()
        }
        #[two_level_cached(
            key = "ttl:error:<id>", l1_ttl = "1m", l2_ttl = "1h", null_ttl = "1m", skip(runs),
            not_found(Error::Missing { .. } => Error::Missing { id })
        )]
        async fn strict(runs: &Runs, id: u64) -> Result<Option<u8>, Error> {
            runs.bump();
            match id { 0 => Ok(None), 1 => Err(Error::Missing { id }), _ => Err(Error::Other) }
        }
        let ((a, b), runs) = (world.pair().await, Runs::default());
        for cache in [&a, &a, &b] {
            assert_eq!(cache.scope(plain(&runs)).await, None);
            assert_eq!(cache.scope(strict(&runs, 0)).await, Ok(None));
            assert_eq!(cache.scope(strict(&runs, 1)).await, Err(Error::Missing { id: 1 }));
            assert_eq!(cache.scope(strict(&runs, 2)).await, Err(Error::Other));
        }
        assert_eq!(runs.get(), 3 + 1 + 1 + 3);
        a.scope(list()).await;
        assert!(matches!(a.inspect("ttl:list").await.l2, L2State::Entry { is_null: true, fresh_for, .. } if fresh_for <= secs(61)));
    }

    async fn a_value_chooses_its_expiry(world) {
        fn choose(kind: &u64) -> Expiry {
            [Expiry::Normal, Expiry::Null, Expiry::After(secs(100)), Expiry::After(secs(9_999)), Expiry::DontStore][*kind as usize]
        }
        #[two_level_cached(key = "ttl:chosen:<kind>", l1_ttl = "500s", l2_ttl = "1000s", null_ttl = "20s", expiry = choose)]
        async fn chosen(kind: u64) -> u64 {
            kind
        }
        let cache = world.instance().await;
        for (kind, limit) in [1_000, 20, 100, 1_000].into_iter().enumerate() {
            cache.scope(chosen(kind as u64)).await;
            let found = cache.inspect(format!("ttl:chosen:{kind}")).await;
            let L2State::Entry { fresh_for, .. } = found.l2 else { panic!("{found:?}") };
            assert!((secs(limit) / 2..=secs(limit + 1)).contains(&fresh_for), "{fresh_for:?}");
            assert!(found.l1.unwrap() <= secs(limit.min(500)));
        }
        cache.scope(chosen(4)).await;
        let found = cache.inspect("ttl:chosen:4").await;
        assert_eq!((found.l1, found.l2), (None, L2State::NoValue));
    }
}

#[tokio::test]
async fn jitter_spreads_both_levels_and_only_shortens() {
    let (redis, db) = (Redis::start(), Db::with_rows(60));
    let cache = on(&redis).await;
    let (mut in_l1, mut in_l2) = (HashSet::new(), HashSet::new());
    for id in 0..60 {
        db.read(&cache, id).await;
        in_l1.insert(cache.inspect(format!("row:{id}")).await.l1.unwrap().as_secs());
        in_l2.insert(redis.command(&["TTL", &format!("row:{id}")]).parse::<u64>().unwrap());
    }
    assert!(in_l1.len() > 10 && in_l1.iter().all(|ttl| (265..=300).contains(ttl)), "{in_l1:?}");
    assert!(in_l2.len() > 10 && in_l2.iter().all(|ttl| (1_615..=1_800).contains(ttl)), "{in_l2:?}");
}

#[tokio::test(start_paused = true)]
async fn an_l2_hit_leaves_l1_as_its_entry_expires() {
    let (store, db) = (MemoryStore::new(), Db::with_rows(2));
    let (a, b) = (exact(&store).await, exact(&store).await);
    a.scope(row(&db, 1)).await.unwrap();
    advance(secs(90 * 60 - 1)).await;
    b.scope(row(&db, 1)).await.unwrap();
    assert_eq!((b.inspect("ttl:1").await.l1, db.queries()), (Some(secs(1)), 1));
    advance(secs(1)).await;
    b.scope(row(&db, 1)).await.unwrap();
    assert_eq!(db.queries(), 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn expired_values_are_freed_without_being_read() {
    #[two_level_cached(key = "ttl:freed", l1_ttl = "3s", l2_ttl = "off", skip(value))]
    async fn held(value: &Arc<u8>) -> Arc<u8> {
        value.clone()
    }
    let (cache, value) = (World::Memory(MemoryStore::new()).instance().await, Arc::new(1));
    cache.scope(held(&value)).await;
    assert_eq!(Arc::strong_count(&value), 2);
    eventually("the value is dropped", async || Arc::strong_count(&value) == 1).await;
    assert_eq!(cache.stats().families[0].bytes, 0);
}

#[tokio::test]
async fn l1_stays_within_its_capacity_and_keeps_what_is_popular() {
    let (cache, db) = (Cache::builder().l1_capacity(200_000).build().await.unwrap(), Db::default());
    for id in 100..20_000 {
        db.read(&cache, id).await;
        db.read(&cache, id % 10).await;
        assert!(cache.stats().families[0].bytes < 260_000);
    }
    assert!(cache.stats().families[0].evictions > 19_000);
    assert!(cache.inspect("row:3").await.l1.is_some());
}

#[tokio::test(start_paused = true)]
async fn a_lowered_ttl_holds_while_another_instance_reloads_and_after_it_has_failed() {
    #[two_level_cached(key = "ttl:lowered", l1_ttl = "off", l2_ttl = secs(ttl), skip(db, ttl))]
    async fn rate(db: Db, ttl: u64) -> Row {
        db.query(1).await
    }
    let (store, db) = (MemoryStore::new(), Db::with_rows(2));
    let (a, b) = (exact(&store).await, exact(&store).await);
    a.scope(rate(db.clone(), 50)).await.unwrap();
    sleep(secs(33)).await;
    db.set_down(true);
    let gate = db.hold_next_query();
    let first = tokio::spawn(a.scope(rate(db.clone(), 25)));
    db.reached(2).await;
    let second = tokio::spawn(b.scope(rate(db.clone(), 25)));
    sleep(secs(1)).await;
    drop(gate);
    assert!(first.await.unwrap().is_err() && second.await.unwrap().is_err());
    assert_eq!(b.scope(rate(db.clone(), 50)).await, Ok(Some(10)), "it is fresh for a longer TTL");
}
