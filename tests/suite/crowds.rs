//! P2 and P7: one load for any crowd, and nobody waits for ever.

use std::process::{Command, Stdio};
use std::sync::Arc;

use cached_runtime::{Cache, two_level_cached};
use futures_util::future::join_all;
use test_servers::Redis;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::world::{
    Db, DbError, Row, Runs, World, eventually, ms, on, patient, secs, settle, spawn_on, timed,
};

async fn crowd(world: &World, db: &Db, callers: usize) -> Vec<Row> {
    let caches = join_all((0..4).map(|_| world.instance())).await;
    all((0..callers).map(|n| spawn_on(&caches[n % 4], db.clone().row(1))).collect()).await
}

async fn all<T>(calls: Vec<JoinHandle<T>>) -> Vec<T> {
    join_all(calls).await.into_iter().map(Result::unwrap).collect()
}

async fn waiting(cache: &Cache, callers: u64) {
    eventually("all are waiting", async || cache.stats().families[0].waits >= callers).await;
}

on_both_stores! {
    async fn a_thousand_callers_on_four_instances_cause_one_load(world) {
        let db = Db::with_rows(2).slow(ms(20));
        assert!(crowd(&world, &db, 1_000).await.iter().all(|row| *row == Ok(Some(10))));
        assert_eq!(db.queries(), 1);
    }

    async fn different_keys_load_side_by_side(world) {
        let (cache, db) = (world.instance().await, Db::with_rows(2));
        let _gate = db.hold_next_query();
        let held = spawn_on(&cache, db.clone().row(0));
        db.reached(1).await;
        assert_eq!(db.read(&cache, 1).await, Some(10));
        assert!(!held.is_finished());
    }

    async fn a_cancelled_leader_hands_over_to_one_follower(world) {
        let ((a, b), db) = (world.pair().await, Db::with_rows(2));
        let _gate = db.hold_next_query();
        let leader = spawn_on(&a, db.clone().row(1));
        db.reached(1).await;
        let followers = (0..100).map(|n| spawn_on([&a, &b][n % 2], db.clone().row(1))).collect();
        waiting(&a, 50).await;
        leader.abort();
        assert!(all(followers).await.iter().all(|row| *row == Ok(Some(10))));
        assert_eq!(db.queries(), 2);
    }

    async fn a_panic_reaches_only_its_own_caller(world) {
        #[two_level_cached(key = "crowd:panic", l1_ttl = "1m", l2_ttl = "1m", skip(db))]
        async fn fragile(db: Db) -> u64 {
            db.query(0).await.unwrap().expect("the first load panics")
        }
        let (cache, db) = (world.instance().await, Db::default());
        let gate = db.hold_next_query();
        let leader = spawn_on(&cache, fragile(db.clone()));
        db.reached(1).await;
        db.set(0, 7);
        let followers = (0..20).map(|_| spawn_on(&cache, fragile(db.clone()))).collect();
        waiting(&cache, 20).await;
        drop(gate);
        assert!(leader.await.unwrap_err().is_panic());
        assert_eq!(all(followers).await, [7; 20]);
        assert_eq!((db.queries(), cache.stats().families[0].load_errors), (2, 1));
    }

    async fn a_loader_may_call_its_own_key(world) {
        #[two_level_cached(key = "crowd:again", l1_ttl = "1m", l2_ttl = "1m", max_wait = "1h", max_loads = 1, skip(runs))]
        async fn again(runs: &Runs) -> usize {
            if runs.bump() < 3 { again(runs).await + 1 } else { 0 }
        }
        let (cache, runs) = (world.instance().await, Runs::default());
        assert_eq!(timeout(secs(30), cache.scope(again(&runs))).await, Ok(2));
        assert_eq!((cache.scope(again(&runs)).await, runs.get()), (2, 3));
    }

    async fn the_loader_runs_in_its_callers_task(world) {
        tokio::task_local!(static USER: u8);
        #[two_level_cached(key = "crowd:local", l1_ttl = "1m", l2_ttl = "1m")]
        async fn user() -> u8 {
            tokio::task::yield_now().await;
            USER.get()
        }
        assert_eq!(world.instance().await.scope(USER.scope(9, user())).await, 9);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_lease_is_renewed_through_a_seven_second_load() {
    let db = Db::with_rows(2).slow(secs(7));
    assert!(crowd(&World::Redis(Redis::start()), &db, 40).await.iter().all(Result::is_ok));
    assert_eq!(db.queries(), 1);
}

#[tokio::test(start_paused = true)]
async fn after_failures_followers_load_in_widening_waves() {
    let (cache, db) = (Cache::builder().build().await.unwrap(), Db::default().slow(secs(1)));
    db.set_down(true);
    let callers = (0..100).map(|_| spawn_on(&cache, db.clone().row(1))).collect();
    sleep(ms(500)).await;
    for queries in [1, 2, 4, 20] {
        assert_eq!(db.queries(), queries);
        sleep(secs(1)).await;
    }
    let (rows, took) = timed(all(callers)).await;
    assert!(rows.iter().all(|row| *row == Err(DbError::Down)) && took < secs(1));
    assert_eq!(db.queries(), 100, "an error is never shared");
}

#[tokio::test(start_paused = true)]
async fn a_hung_loader_lets_one_more_through_after_max_wait() {
    let ((a, b), db) =
        (World::Memory(Default::default()).pair().await, Db::with_rows(2).slow(ms(50)));
    let _gate = db.hold_next_query();
    let _hung = spawn_on(&a, db.clone().row(1));
    db.reached(1).await;
    let (rows, took) =
        timed(all((0..100).map(|n| spawn_on([&a, &b][n % 2], db.clone().row(1))).collect())).await;
    assert!(rows.iter().all(|row| *row == Ok(Some(10))));
    assert!(took >= secs(10) && took < secs(11), "{took:?}");
    assert!(db.queries() <= 3, "one more for each instance at most");
}

#[tokio::test]
async fn without_l2_it_is_one_load_for_each_instance() {
    #[two_level_cached(key = "crowd:memory", l1_ttl = "1m", l2_ttl = "off", skip(runs))]
    async fn in_memory(runs: Arc<Runs>) -> usize {
        sleep(ms(20)).await;
        runs.bump()
    }
    let ((a, b), runs) =
        (World::Memory(Default::default()).pair().await, Arc::new(Runs::default()));
    all((0..100).map(|n| spawn_on([&a, &b][n % 2], in_memory(runs.clone()))).collect()).await;
    assert_eq!(runs.get(), 2);
}

/// Runs itself again as the holder, in a process of its own.
#[tokio::test]
async fn another_instance_loads_when_the_holder_is_killed() {
    if let Ok(url) = std::env::var("HOLD_A_LEASE_IN") {
        Db::default().slow(secs(60)).read(&patient(&url).build().await.unwrap(), 1).await;
        return;
    }
    let (redis, db) = (Redis::start(), Db::with_rows(2));
    let cache = on(&redis).await;
    let mut holder = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "crowds::another_instance_loads_when_the_holder_is_killed"])
        .env("HOLD_A_LEASE_IN", redis.url())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    eventually("the lease is held", async || redis.command(&["EXISTS", "row:1"]) == "1").await;
    let call = spawn_on(&cache, db.clone().row(1));
    sleep(secs(3)).await;
    let queries_while_held = db.queries();
    holder.kill().unwrap();
    holder.wait().unwrap();
    let (row, took) = timed(call).await;
    assert_eq!((queries_while_held, row.unwrap()), (0, Ok(Some(10))));
    assert!(took < secs(4), "{took:?}, which is more than the lease explains");
}

#[tokio::test]
async fn a_miss_reads_and_claims_in_one_request() {
    let (redis, db) = (test_servers::Redis::start(), Db::with_rows(100));
    let (cache, other) = (on(&redis).await, on(&redis).await);
    let requests = || cache.stats().families[0].l2_latency.count;
    let miss_eight = async |from: u64| {
        for id in from..from + 8 {
            assert_eq!(db.read(&cache, id).await, Some(id * 10));
        }
        settle(&cache).await;
    };
    miss_eight(10).await;
    assert_eq!(requests(), 8 * 2);

    redis.command(&["SET", "row:1", "foreign"]);
    assert_eq!(
        (db.read(&cache, 1).await, redis.command(&["GET", "row:1"])),
        (Some(10), "foreign".into())
    );
    join_all([2, 3].map(|id| db.read(&other, id))).await;
    settle(&other).await;
    let (queries, asked) = (db.queries(), requests());
    assert_eq!((db.read(&cache, 2).await, db.read(&cache, 3).await), (Some(20), Some(30)));
    assert_eq!((db.queries(), requests()), (queries, asked + 2));
}

#[tokio::test(start_paused = true)]
async fn a_parked_load_holds_up_neither_its_own_task_nor_another_instance() {
    let world = crate::world::World::Memory(cached_runtime::MemoryStore::new());
    let ((a, b), db) = (world.pair().await, Db::with_rows(2).slow(ms(50)));
    for (id, other) in [(0, &a), (1, &b)] {
        let mut parked = Box::pin(db.read(&a, id));
        assert!(tokio::time::timeout(ms(10), &mut parked).await.is_err());
        let (row, took) = timed(db.read(other, id)).await;
        assert!(took < secs(1), "{took:?}");
        assert_eq!([row, parked.await], [Some(id * 10); 2]);
    }
}
