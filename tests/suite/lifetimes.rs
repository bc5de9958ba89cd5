//! P8: an entry lives no longer than what it was built from, or than its reader's TTL.

use std::time::Duration;

use cached_runtime::{Cache, Expiry, Policy, two_level_cached};
use tokio::time::sleep;

use crate::world::{Db, DbError, Row, Runs, World, ms, secs};

async fn pair() -> (Cache, Cache) {
    let builder = World::Memory(Default::default()).builder().jitter(0.0);
    (builder.clone().build().await.unwrap(), builder.build().await.unwrap())
}

fn by_value(value: &u64) -> Expiry {
    if *value == 0 { Expiry::DontStore } else { Expiry::After(secs(*value)) }
}

#[two_level_cached(key = "life:grant", l1_ttl = "1h", l2_ttl = "1h", expiry = by_value, stale_if_error = "1h", skip(db))]
async fn grant(db: &Db) -> Row {
    db.query(0).await
}

#[two_level_cached(key = "life:role", l1_ttl = "1h", l2_ttl = "1h", skip(db))]
async fn role(db: &Db) -> Option<Option<u64>> {
    Some(grant(db).await.unwrap_or(Some(404)))
}

#[two_level_cached(
    key = "life:page",
    l1_ttl = "1h",
    l2_ttl = "1h",
    stale_while_revalidate = "1h",
    skip(db)
)]
async fn page(db: &Db) -> Option<Option<u64>> {
    role(db).await
}

#[two_level_cached(key = "life:local", l1_ttl = "1h", l2_ttl = "off", skip(db))]
async fn local(db: &Db) -> Option<Option<u64>> {
    role(db).await
}

#[tokio::test(start_paused = true)]
async fn an_inner_expiry_ends_all_that_is_built_on_it() {
    // The inner answer comes from its loader, or from the cache.
    for is_warm in [false, true] {
        let ((a, b), db) = (pair().await, Db::default());
        db.set(0, 10);
        if is_warm {
            a.scope(grant(&db)).await.unwrap();
        }
        let all =
            async |cache: &Cache| cache.scope(async { [page(&db).await, local(&db).await] }).await;
        all(&a).await;
        db.set(0, 20);
        sleep(secs(9)).await;
        assert_eq!([all(&a).await, all(&b).await], [[Some(Some(10)); 2]; 2]);
        sleep(secs(1)).await;
        assert_eq!([all(&b).await, all(&a).await], [[Some(Some(20)); 2]; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn what_is_built_on_an_answer_that_is_not_stored_is_not_stored() {
    let faults: [fn(&Db); 3] = [|db| db.set(0, 0), |db| db.remove(0), |db| db.set_down(true)];
    for fault in faults {
        let ((a, _), db) = (pair().await, Db::default());
        fault(&db);
        a.scope(page(&db)).await;
        db.set_down(false);
        db.set(0, 10);
        assert_eq!(a.scope(page(&db)).await, Some(Some(10)));
    }
}

#[tokio::test(start_paused = true)]
async fn an_inner_expiry_holds_across_caches() {
    #[two_level_cached(key = "life:across", l1_ttl = "1h", l2_ttl = "1h", skip(db, other))]
    async fn across(db: &Db, other: &Cache) -> Row {
        other.scope(grant(db)).await
    }
    let ((a, _), (other, _), db) = (pair().await, pair().await, Db::default());
    db.set(0, 10);
    a.scope(across(&db, &other)).await.unwrap();
    db.set(0, 20);
    sleep(secs(10)).await;
    assert_eq!(a.scope(across(&db, &other)).await, Ok(Some(20)));
}

#[tokio::test(start_paused = true)]
async fn a_value_that_has_ended_is_not_served_stale() {
    let ((a, _), db) = (pair().await, Db::default());
    db.set(0, 1);
    a.scope(grant(&db)).await.unwrap();
    sleep(ms(900)).await;
    // A reader with a shorter TTL claims the entry, which keeps its key in the store.
    #[two_level_cached(key = "life:<name>", l1_ttl = "off", l2_ttl = "1ms", skip(db))]
    async fn claim(db: &Db, name: &str) -> Row {
        db.query(0).await
    }
    db.set_down(true);
    a.scope(claim(&db, "grant")).await.unwrap_err();
    sleep(secs(2)).await;
    assert_eq!(a.scope(grant(&db)).await, Err(DbError::Down));
}

#[tokio::test(start_paused = true)]
async fn no_reader_serves_an_entry_for_longer_than_its_own_ttl() {
    #[two_level_cached(key = "life:own:<id>", l1_ttl = ttl, l2_ttl = ttl, skip(ttl, runs))]
    async fn read(runs: &Runs, id: u64, ttl: Duration) -> usize {
        runs.bump()
    }
    let ((a, b), runs) = (pair().await, Runs::default());
    // In the last case, less of the writer's TTL is left than the reader allows.
    for (age, is_served) in [(9, true), (10, false), (95, false)] {
        for (id, reader) in [(age, &a), (age + 1_000, &b)] {
            let first = a.scope(read(&runs, id, secs(100))).await;
            sleep(secs(age)).await;
            assert_eq!(reader.scope(read(&runs, id, secs(10))).await == first, is_served, "{id}");
        }
    }
    let get = async |ttl| {
        let policy = Policy::new("life", ttl, ttl);
        a.get_or_load("life:by-hand", &policy, async || Ok::<_, ()>(runs.bump())).await
    };
    let first = get(secs(100)).await;
    sleep(secs(10)).await;
    assert_ne!(get(secs(10)).await, first);
}
