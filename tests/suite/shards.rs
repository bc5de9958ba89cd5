//! A Cluster that has lost a primary, or is far away.

use cached_runtime::{Breaker, Cache, Invalidation, Mode, two_level_cached};
use futures_util::future::join_all;
use test_servers::{Cluster, Redis};

use crate::outages::{breaker, delivered};
use crate::world::{Db, Row, eventually, ms, patient, secs, settle};

const ROWS: u64 = 40;
const VICTIM: usize = 1;

#[two_level_cached(
    key = "shard:label:<id>",
    l1_ttl = "5m",
    l2_ttl = "30m",
    depends_on("row:<id>"),
    skip(db)
)]
async fn label(db: &Db, id: u64) -> Row {
    db.query(id).await
}

async fn read_all(cache: &Cache, db: &Db) -> Vec<(Row, Row)> {
    let both = async |id| (db.clone().row(id).await, label(db, id).await);
    let rows = cache.scope(join_all((0..ROWS).map(both))).await;
    cache.inspect("waits for the fills").await;
    rows
}

async fn sees(cache: &Cache, db: &Db, value: u64) {
    let is_new = |rows: &(Row, Row)| *rows == (Ok(Some(value)), Ok(Some(value)));
    eventually("all are new", async || read_all(cache, db).await.iter().all(is_new)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn living_primaries_keep_hitting_and_being_invalidated() {
    let (cluster, db) = (Cluster::start(), Db::with_rows(ROWS));
    let build =
        async || Cache::builder().redis(cluster.url()).timeout(secs(1)).build().await.unwrap();
    let (writer, reader, no_l1) = (build().await, build().await, build().await);
    no_l1.set_mode(Mode::L2Only);
    read_all(&reader, &db).await;
    let lives = |key: String| cluster.place_of(&key) != VICTIM;
    let living = Vec::from_iter((0..ROWS).filter(|id| lives(format!("row:{id}"))));
    cluster.nodes[VICTIM].freeze();
    join_all([&writer, &reader, &no_l1].map(|cache| breaker(cache, Breaker::Open))).await;

    let (before, latecomer) = (db.queries(), build().await);
    for cache in [&no_l1, &latecomer] {
        join_all(living.iter().map(|id| db.read(cache, *id))).await;
    }
    assert_eq!(db.queries(), before);

    for value in [1, 2] {
        (0..ROWS).for_each(|id| db.set(id, value));
        if value == 2 {
            assert_eq!(writer.invalidate_prefix("row:").await, Invalidation::Queued);
        }
        for id in (0..ROWS).filter(|_| value == 1) {
            let is_whole = living.contains(&id) && lives(format!("row:{id}%dep"));
            assert_eq!(
                writer.invalidate(format!("row:{id}")).await == Invalidation::Done,
                is_whole
            );
        }
        join_all([&reader, &no_l1].map(|cache| sees(cache, &db, value))).await;
    }
    cluster.nodes[VICTIM].thaw();
    join_all([&writer, &no_l1].map(delivered)).await;
    assert!(read_all(&no_l1, &db).await.iter().all(|rows| *rows == (Ok(Some(2)), Ok(Some(2)))));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_key_that_has_waited_is_deleted_as_far_as_it_can_be() {
    let (mut cluster, db) = (Cluster::start(), Db::with_rows(ROWS));
    let (writer, reader) = (
        patient(&cluster.url()).build().await.unwrap(),
        patient(&cluster.url()).build().await.unwrap(),
    );
    reader.set_mode(Mode::L2Only);
    read_all(&reader, &db).await;
    cluster.nodes[VICTIM].kill();
    (0..ROWS).for_each(|id| db.set(id, 1));
    // The living refuse the first attempt.
    let need_replicas = |count| {
        [0, 2]
            .map(|at| cluster.nodes[at].command(&["CONFIG", "SET", "min-replicas-to-write", count]))
    };
    need_replicas("1");
    assert_eq!(
        writer.invalidate_many((0..ROWS).map(|id| format!("row:{id}"))).await,
        Invalidation::Queued
    );
    need_replicas("0");
    let is_label = |key: &String| key.starts_with("shard:");
    eventually("they are deleted", async || {
        [0, 2].iter().all(|at| cluster.nodes[*at].keys().iter().all(is_label))
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_failover_empties_no_l1() {
    let (mut cluster, db) = (Cluster::start(), Db::with_rows(ROWS));
    let replica = cluster.replicate(VICTIM);
    // One that has only just started cannot be told from a server that has read a snapshot.
    let uptime = || replica.info("uptime_in_seconds").parse::<u64>().unwrap();
    eventually("the replica is not new", async || uptime() >= 3).await;
    // Some of them will have subscribed on the victim.
    let caches =
        join_all((0..6).map(async |_| patient(&cluster.url()).build().await.unwrap())).await;
    for cache in &caches {
        read_all(cache, &db).await;
    }
    cluster.nodes[VICTIM].kill();
    for state in [Breaker::Open, Breaker::Closed] {
        join_all(caches.iter().map(|cache| breaker(cache, state))).await;
    }
    for cache in &caches {
        assert_eq!(cache.stats().family("row:<id>").unwrap().entries, ROWS);
    }
    (0..ROWS).for_each(|id| db.set(id, 1));
    caches[0].invalidate_many((0..ROWS).map(|id| format!("row:{id}"))).await;
    join_all(caches.iter().map(|cache| sees(cache, &db, 1))).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn invalidations_arrive_wherever_reads_do() {
    let (cluster, db) = (Cluster::start(), Db::with_rows(2));
    let _proxies = cluster.behind_proxies(ms(200));
    let cache = Cache::builder().redis(cluster.url()).timeout(ms(550)).build().await.unwrap();
    breaker(&cache, Breaker::Closed).await;
    db.read(&cache, 1).await;
    settle(&cache).await;
    assert_eq!(cache.invalidate("row:1").await, Invalidation::Done);
    assert!(cluster.nodes.iter().map(Redis::keys).all(|keys| keys.is_empty()));
}
