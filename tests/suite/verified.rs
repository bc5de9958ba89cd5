//! Verified hits: every planted mistake is found, and nothing else is.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use cached_runtime::{
    Cache, Level, Mode, cache_evict, depends_on, key, two_level_cached, write_scope,
};
use futures_util::FutureExt;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use test_servers::{Proxy, Redis, Traffic};
use tokio::time::sleep;

use crate::world::{Db, DbError, Row, World, eventually, ms, secs, spawn_on};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct User {
    name: String,
    limits: Vec<Limit>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Limit {
    kind: u8,
    most: u64,
}

/// Each reader has a row of its own, and each writer one mistake.
struct Service {
    rows: Mutex<BTreeMap<&'static str, u64>>,
}

impl cached_runtime::SingleSource for Service {}

impl Service {
    fn new() -> Self {
        let rows = ["user", "order", "grant", "team", "price", "name", "session", "steady"];
        Self { rows: Mutex::new(rows.map(|row| (row, 1)).into()) }
    }

    fn get(&self, row: &str) -> Option<u64> {
        self.rows.lock().unwrap().get(row).copied()
    }

    fn bump(&self, row: &'static str) {
        *self.rows.lock().unwrap().entry(row).or_default() += 1;
    }

    #[two_level_cached(key = "v:user:<id>", l1_ttl = "5m", l2_ttl = "30m")]
    async fn user(&self, id: u64) -> User {
        let limits =
            vec![Limit { kind: 0, most: 9 }, Limit { kind: 1, most: self.get("user").unwrap() }];
        User { name: "Ada".into(), limits }
    }

    /// It is outdated only through `user`, and so is not to blame.
    #[two_level_cached(key = "v:profile:<id>", l1_ttl = "5m", l2_ttl = "30m")]
    async fn profile(&self, id: u64) -> User {
        self.user(id).await
    }

    #[two_level_cached(key = "v:order:<id>", l1_ttl = "5m", l2_ttl = "30m")]
    async fn order(&self, id: u64) -> Option<u64> {
        self.get("order")
    }

    #[two_level_cached(key = "v:grant:<user>:<role>", l1_ttl = "5m", l2_ttl = "off")]
    async fn grant(&self, user: u64, role: u64) -> Option<u64> {
        self.get("grant")
    }

    #[two_level_cached(
        key = "v:team:<id>",
        l1_ttl = "5m",
        l2_ttl = "30m",
        depends_on("v:roster:<id>")
    )]
    async fn team(&self, id: u64) -> Option<u64> {
        self.get("team")
    }

    #[two_level_cached(key = "v:price:<ids>", l1_ttl = "5m", l2_ttl = "30m", each = ids)]
    async fn prices(&self, ids: &[u64]) -> HashMap<u64, u64> {
        ids.iter().map(|id| (*id, self.get("price").unwrap())).collect()
    }

    #[two_level_cached(key = "v:crate:<name>", l1_ttl = "off", l2_ttl = "30m")]
    async fn by_name(&self, name: &str) -> Option<u64> {
        self.get("name")
    }

    #[two_level_cached(key = "v:session:<id>", l1_ttl = "5m", l2_ttl = "30m")]
    async fn session(&self, id: u64) -> Option<u64> {
        self.get("session")
    }

    #[two_level_cached(key = "v:invite:<id>", l1_ttl = "5m", l2_ttl = "30m", null_ttl = "5m")]
    async fn invite(&self, id: u64) -> Option<u64> {
        self.get("invite")
    }

    #[two_level_cached(key = "v:steady", l1_ttl = "5m", l2_ttl = "30m")]
    async fn steady(&self) -> Option<u64> {
        self.get("steady")
    }

    #[two_level_cached(key = "v:random", l1_ttl = "5m", l2_ttl = "30m")]
    async fn random(&self) -> u64 {
        fastrand::u64(..)
    }

    #[two_level_cached(key = "v:shuffled", l1_ttl = "5m", l2_ttl = "30m")]
    async fn shuffled(&self) -> Vec<u64> {
        let mut rows = Vec::from_iter(0..20);
        fastrand::shuffle(&mut rows);
        rows
    }

    async fn read_all(&self) {
        let _ = (
            self.profile(1).await,
            self.order(1).await,
            self.grant(1, 2).await,
            self.team(1).await,
        );
        let _ = (self.prices(&[1, 2]).await, self.by_name("serde").await, self.session(1).await);
        let _ =
            (self.invite(1).await, self.steady().await, self.random().await, self.shuffled().await);
    }

    #[cache_evict(key = "v:orders:<id>")]
    async fn with_a_wrong_template(&self, id: u64) {
        self.bump("order");
    }

    #[cache_evict(key = "v:grant:<role>:<user>")]
    async fn with_swapped_placeholders(&self, user: u64, role: u64) {
        self.bump("grant");
    }

    #[cache_evict(key = "v:member:<id>")]
    async fn with_no_dependant(&self, id: u64) {
        self.bump("team");
    }

    #[cache_evict(key = "v:price:<first>")]
    async fn in_bulk(&self, first: u64) {
        self.bump("price");
    }

    #[cache_evict(key = "v:crate:<id>")]
    async fn by_id(&self, id: u64) {
        self.bump("name");
    }

    #[cache_evict(key = "v:steady")]
    async fn rightly(&self) {
        self.bump("steady");
    }

    async fn write_all(&self) {
        self.bump("user");
        self.with_a_wrong_template(1).await;
        self.with_swapped_placeholders(1, 2).await;
        self.with_no_dependant(7).await;
        self.in_bulk(1).await;
        self.by_id(1).await;
        self.rows.lock().unwrap().remove("session");
        self.bump("invite");
        self.rightly().await;
    }
}

const GUILTY: [&str; 8] =
    ["by_name", "grant", "invite", "order", "prices", "session", "team", "user"];

on_both_stores! {
    async fn eight_mistakes_are_reported_and_healed(world) {
        let (cache, service) = (world.builder().verify(1.0).build().await.unwrap(), Service::new());
        cache.scope(async { (service.read_all().await, service.write_all().await) }).await;
        cache.inspect("waits for the fills").await;
        assert_eq!(cache.scope(service.session(1)).await, None, "the caller gets the fresh value");
        eventually("all are reported", async || {
            cache.scope(service.read_all()).await;
            confirmed(&cache).len() >= 8
        })
        .await;
        cache.set_verify(0.0).unwrap();
        sleep(secs(2)).await;
        let hits = BTreeMap::from_iter(confirmed(&cache).into_iter().map(|hit| (hit.function, hit)));
        assert_eq!(Vec::from_iter(hits.keys().copied()), GUILTY);
        assert_eq!((hits["user"].field.as_deref(), &*hits["prices"].key), (Some("limits[1].most"), "v:price:2"));
        assert_eq!((hits["grant"].level, hits["by_name"].level), (Level::L1, Level::L2));
        assert_eq!(hits["team"].dependencies, ["v:roster:1"]);
        assert!(hits.values().all(|hit| hit.file == file!() && hit.age.is_some_and(|age| age < secs(30))));
        assert_eq!(cache.stats().families.iter().map(|family| family.outdated_hits).sum::<u64>(), 8);
        let other = world.instance().await;
        assert_eq!(other.scope(service.profile(1)).await.limits[1].most, 2);
    }

    async fn the_assertion_names_the_outdated_functions(world) {
        let (cache, service) = (world.instance().await, Service::new());
        let reads = async || service.read_all().await;
        cache.assert_invalidates(&reads, service.rightly()).await;
        let message = panic_of(cache.assert_invalidates(&reads, service.write_all())).await;
        let named = BTreeSet::from_iter(message.lines().skip(1).map(|line| line.split('`').nth(1).unwrap()));
        assert_eq!(Vec::from_iter(named), GUILTY, "{message}");
        assert!(panic_of(cache.assert_invalidates(async || {}, async {})).await.contains("nothing to check"));
        assert_eq!(cache.scope(service.order(1)).await, Some(1), "it verifies no longer");
        cache.assert_invalidates(&reads, service.rightly()).await;
    }

    async fn the_assertion_finds_a_read_that_now_fails(world) {
        let (cache, db) = (world.instance().await, Db::with_rows(2));
        let asserting = cache.assert_invalidates(async || _ = db.clone().row(1).await, async { db.set_down(true) });
        assert!(panic_of(asserting).await.contains("`row`"));
    }
}

fn confirmed(cache: &Cache) -> Vec<cached_runtime::OutdatedHit> {
    cache.outdated_hits().into_iter().filter(|hit| hit.is_confirmed).collect()
}

async fn panic_of(work: impl Future) -> String {
    let panic = AssertUnwindSafe(work.map(drop)).catch_unwind().await.unwrap_err();
    panic
        .downcast_ref::<&str>()
        .map(ToString::to_string)
        .unwrap_or_else(|| *panic.downcast().unwrap())
}

#[tokio::test(start_paused = true)]
async fn the_share_is_kept_on_each_level_and_a_small_one_finds_a_mistake() {
    for mode in [Mode::Both, Mode::L2Only] {
        let (cache, db) = (Cache::builder().verify(0.1).build().await.unwrap(), Db::with_rows(2));
        cache.set_mode(mode);
        for _ in 0..10_000 {
            db.read(&cache, 1).await;
        }
        let stats = cache.stats().families.remove(0);
        assert!((800..1_200).contains(&stats.verified_hits), "{}", stats.verified_hits);
        assert_eq!((stats.l1_hits + stats.l2_hits, stats.loads), (9_999, stats.verified_hits + 1));
        db.set(1, 11);
        while db.read(&cache, 1).await == Some(10) {}
        cache.set_verify(0.0).unwrap();
        sleep(secs(3)).await;
        assert_eq!((cache.outdated_hits().len(), confirmed(&cache).len()), (1, 0));
        assert_eq!(db.read(&cache, 1).await, Some(11));
        sleep(secs(1)).await;
        assert_eq!(
            (cache.outdated_hits().len(), confirmed(&cache).len()),
            (1, 1),
            "its second load has agreed"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_function_at_its_limit_is_not_verified() {
    #[two_level_cached(
        key = "v:limited:<id>",
        l1_ttl = "5m",
        l2_ttl = "30m",
        max_loads = 1,
        stale_if_error = "1h",
        skip(db)
    )]
    async fn limited(db: Db, id: u64) -> Row {
        db.query(id).await
    }
    let (cache, db) = (Cache::builder().verify(1.0).build().await.unwrap(), Db::with_rows(3));
    cache.scope(limited(db.clone(), 1)).await.unwrap();
    let (gate, holder) = (db.hold_next_query(), spawn_on(&cache, limited(db.clone(), 2)));
    db.reached(2).await;
    assert_eq!((cache.scope(limited(db.clone(), 1)).await, db.queries()), (Ok(Some(10)), 2));
    drop(gate);
    holder.await.unwrap().unwrap();
    db.read(&cache, 1).await;
    db.set_down(true);
    let both = cache.scope(async { (limited(db.clone(), 1).await, db.clone().row(1).await) }).await;
    assert_eq!(both, (Ok(Some(10)), Err(DbError::Down)), "only `stale_if_error` hides an error");
}

#[two_level_cached(key = "v:sum:<id>", l1_ttl = "5m", l2_ttl = "30m", skip(db))]
async fn sum(db: Db, id: u64) -> Row {
    let own = db.query(id + 1).await?;
    let next = id + 1;
    depends_on(key!("row:<next>"));
    Ok(own.zip(db.row(id).await?).map(|(a, b)| a + b))
}

#[cache_evict(key = "row:<id>")]
async fn write(db: &Db, id: u64, lingers: u64) {
    db.set(id, fastrand::u64(..1 << 40));
    sleep(ms(lingers)).await;
}

#[tokio::test]
async fn a_write_that_is_under_way_on_another_instance_explains_a_difference() {
    let (world, db) = (World::Redis(Redis::start()), Db::with_rows(2));
    let (reader, writer) = world.pair().await;
    reader.set_verify(1.0).unwrap();
    db.read(&reader, 1).await;
    let reading = async {
        for _ in 0..40 {
            sleep(ms(100)).await;
            db.read(&reader, 1).await;
        }
    };
    tokio::join!(writer.scope(write(&db, 1, 3_500)), reading);
    assert_eq!(reader.outdated_hits(), []);
}

/// `HITS=1000000` runs for longer.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn right_writers_are_never_blamed_through_delays_and_faults() {
    const ROWS: u64 = 300;
    let wanted = std::env::var("HITS").map_or(20_000, |hits| hits.parse().unwrap());
    let (mut redis, db, stop) =
        (Redis::start(), Db::with_rows(ROWS + 1), Arc::new(AtomicBool::new(false)));
    let proxy = Proxy::with_delay(&redis, ms(5));
    let caches = join_all(
        (0..4)
            .map(async |_| Cache::builder().redis(proxy.url()).verify(1.0).build().await.unwrap()),
    )
    .await;
    let mut tasks = Vec::new();
    for (cache, role) in caches.iter().flat_map(|cache| (0..12).map(move |role| (cache, role))) {
        let (db, stop) = (db.clone(), stop.clone());
        tasks.push(spawn_on(cache, async move {
            while !stop.load(SeqCst) {
                let id = fastrand::u64(..ROWS);
                match role {
                    0 => write(&db, id, fastrand::u64(..2_500)).await,
                    1 => write_scope(write(&db, id, 100).then(|()| sleep(ms(100)))).await,
                    2 => {
                        db.set(id, fastrand::u64(..1 << 40));
                        sleep(ms(100)).await;
                        Cache::current().unwrap().invalidate(key!("row:<id>")).await;
                    }
                    3..6 => _ = sum(db.clone(), id).await,
                    _ => _ = db.clone().row(id).await,
                }
                sleep(ms(1)).await;
            }
        }));
    }
    let verified = || {
        caches.iter().flat_map(|cache| cache.stats().families).map(|f| f.verified_hits).sum::<u64>()
    };
    for round in (0..).take_while(|round| *round < 3 || verified() < wanted) {
        match round % 3 {
            0 => {
                redis.freeze();
                sleep(secs(2)).await;
                redis.thaw();
            }
            1 => proxy.cut(Traffic::Notices),
            _ => {
                redis.command(&["SAVE"]);
                sleep(secs(1)).await;
                redis.restart();
            }
        }
        // Long enough for verdicts to resume.
        sleep(secs(8)).await;
    }
    stop.store(true, SeqCst);
    join_all(tasks).await.into_iter().for_each(Result::unwrap);
    println!("{} verified hits", verified());
    assert_eq!(Vec::from_iter(caches.iter().flat_map(Cache::outdated_hits)), []);
}

#[tokio::test(start_paused = true)]
async fn a_second_load_starts_no_further_checks() {
    #[two_level_cached(key = "v:views:<ids>", l1_ttl = "off", l2_ttl = "30m", each = ids)]
    async fn views(ids: &[u64]) -> HashMap<u64, u64> {
        ids.iter().map(|id| (*id, fastrand::u64(..))).collect()
    }
    let cache = Cache::builder().verify(1.0).build().await.unwrap();
    cache.scope(async { (views(&Vec::from_iter(0..50)).await, views(&[0, 1]).await) }).await;
    cache.set_verify(0.0).unwrap();
    for first in 1..49 {
        cache.scope(views(&[first, first + 1])).await;
    }
    assert_eq!(cache.stats().families[0].loads, 3);
}

#[tokio::test(start_paused = true)]
async fn the_assertion_waits_for_a_limit_and_leaves_out_a_share_of_zero() {
    #[two_level_cached(key = "v:paced", l1_ttl = "5m", l2_ttl = "30m", load_rate = "1/s", skip(db))]
    async fn paced(db: &Db) -> Row {
        db.query(1).await
    }
    let (cache, db) = (Cache::builder().build().await.unwrap(), Db::with_rows(3));
    let mut exempt = cached_runtime::Switches::default();
    exempt.verify = Some(0.0);
    cache.set_switches([("row:<id>", exempt)]).unwrap();
    let reads = async || _ = (paced(&db).await, sum(db.clone(), 1).await);
    let message = panic_of(cache.assert_invalidates(reads, async { db.set(1, 11) })).await;
    assert!(message.contains("`paced`") && message.lines().count() == 2, "{message}");
}

#[tokio::test(start_paused = true)]
async fn a_hit_whose_row_has_gone_is_dropped_and_reported() {
    #[two_level_cached(key = "v:token:<id>", l1_ttl = "5m", l2_ttl = "30m", skip(db))]
    async fn owner(db: &Db, id: u64) -> sqlx::Result<u64> {
        db.query(id).await.unwrap().ok_or(sqlx::Error::RowNotFound)
    }
    let (cache, db) = (Cache::builder().verify(1.0).build().await.unwrap(), Db::with_rows(2));
    cache.scope(owner(&db, 1)).await.unwrap();
    db.remove(1);
    cache.scope(owner(&db, 1)).await.unwrap_err();
    cache.set_verify(0.0).unwrap();
    sleep(secs(3)).await;
    for _ in 0..2 {
        cache.scope(owner(&db, 1)).await.unwrap_err();
    }
    sleep(secs(1)).await;
    assert_eq!(Vec::from_iter(confirmed(&cache).iter().map(|hit| hit.has_failed)), [true]);
}

#[tokio::test(start_paused = true)]
async fn an_outage_of_the_database_drops_no_entries() {
    let (cache, db) = (Cache::builder().verify(1.0).build().await.unwrap(), Db::with_rows(50));
    join_all((0..50).map(|id| db.read(&cache, id))).await;
    db.set_down(true);
    join_all((0..50).map(|id| cache.scope(db.clone().row(id)))).await;
    cache.set_verify(0.0).unwrap();
    sleep(secs(3)).await;
    join_all((0..50).map(|id| db.read(&cache, id))).await;
    assert_eq!(cache.outdated_hits(), []);
}
