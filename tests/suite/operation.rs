//! What operators see and do: stats, hot keys, inspect, modes, warm-up, and `get_or_load`.

use cached_runtime::{Cache, L2State, Mode, Policy, catalog, key, two_level_cached};
use futures_util::future::join_all;
use tokio::time::sleep;

use crate::world::{Db, DbError, World, eventually, ms, secs, settle};

#[two_level_cached(key = "hot:<shop>/x:<id>", l1_ttl = "2s", l2_ttl = "30m", hot_l1_ttl = "10m")]
async fn item(shop: &str, id: u64) -> u64 {
    id
}

on_both_stores! {
    async fn stats_count_what_happened(world) {
        let ((a, b), db) = (world.pair().await, Db::with_rows(2).slow(ms(10)));
        for cache in [&a, &b, &b] {
            db.read(cache, 1).await;
            db.read(cache, 9).await;
            settle(cache).await;
        }
        db.set_down(true);
        b.scope(db.clone().row(0)).await.unwrap_err();
        let stats = b.stats();
        let row = stats.family("row:<id>").unwrap();
        assert_eq!((row.l1_hits, row.l2_hits, row.null_hits, row.loads, row.load_errors, row.entries), (2, 2, 2, 1, 1, 2));
        assert!(row.bytes > 0 && row.load_latency.mean() >= ms(10) && row.l2_latency.count == 3);

        let table = stats.to_string();
        let cells: Vec<Vec<&str>> = table.lines().map(|line| line.split_whitespace().take(4).collect()).collect();
        assert_eq!(cells[..2], [["template", "l1_hits", "l2_hits", "null_hits"], ["row:<id>", "2", "2", "2"]]);
        let json = serde_json::to_value(&stats).unwrap();
        assert_eq!((&json["families"][0]["loads"], &json["breaker"]), (&1.into(), &"closed".into()));
    }

    async fn modes_switch_levels_and_bring_back_nothing_invalidated(world) {
        let ((a, b), db) = (world.pair().await, Db::with_rows(2));
        for (value, (mode, expected)) in (11..).zip([(Mode::L1Only, (1, 0, 1)), (Mode::L2Only, (0, 1, 1)), (Mode::Off, (0, 0, 2))]) {
            let counts = || a.stats().families.first().map_or((0, 0, 0), |f| (f.l1_hits, f.l2_hits, f.loads));
            db.read(&a, 1).await;
            a.set_mode(mode);
            let before = counts();
            assert_eq!((db.read(&a, value).await, db.read(&a, value).await), (None, None));
            let after = counts();
            assert_eq!((after.0 - before.0, after.1 - before.1, after.2 - before.2), expected, "{mode:?}");

            db.read(&b, 1).await;
            db.set(1, value);
            a.invalidate("row:1").await;
            a.set_mode(Mode::Both);
            assert_eq!(db.read(&a, 1).await, Some(value));
            eventually("the notice comes", async || db.read(&b, 1).await == Some(value)).await;
        }
    }

    async fn inspect_says_where_a_key_is(world) {
        let ((a, b), db) = (world.pair().await, Db::with_rows(2));
        assert_eq!(a.inspect("row:1").await.l2, L2State::Absent);
        db.read(&a, 1).await;
        let (here, there) = (a.inspect("row:1").await, b.inspect("row:1").await);
        assert!(here.l1.unwrap() > secs(200) && there.l1.is_none() && !here.invalidation_queued);
        assert!(matches!(there.l2, L2State::Entry { fresh_for, is_null: false, .. } if fresh_for > secs(1_500)));
    }

    async fn a_warm_up_is_bounded_and_reports(world) {
        let (cache, db) = (world.instance().await, Db::with_rows(20).slow(ms(100)));
        let load = |id| {
            let db = db.clone();
            async move { if id == 7 { Err(DbError::Down) } else { db.row(id).await } }
        };
        let mut seen = Vec::new();
        let report = cache.warm_up(0..20, load).concurrency(4).progress(|so_far| seen.push(so_far.succeeded + so_far.failed)).run().await;
        assert_eq!((report.succeeded, report.failed, report.first_error), (19, 1, Some("Down".into())));
        assert_eq!((db.most_at_once(), seen), (4, Vec::from_iter(1..=20)));
        assert_eq!(cache.stats().families[0].entries, 19);
    }

    async fn get_or_load_keeps_the_same_promises(world) {
        let ((a, b), db) = (world.pair().await, Db::with_rows(2).slow(ms(20)));
        let plain = Policy::new("manual", secs(60), secs(600));
        let (nulls, newer) = (plain.clone().null_ttl(secs(60)), plain.clone().version(2));
        let get = async |cache: &Cache, policy, id: u64| cache.get_or_load(key!("manual:<id>"), policy, || db.query(id)).await.unwrap();
        assert_eq!(join_all([&a, &b].repeat(20).into_iter().map(|cache| get(cache, &plain, 1))).await, [Some(10); 40]);
        assert_eq!(db.queries(), 1);
        for (policy, id, queries) in [(&plain, 8, 3), (&nulls, 9, 4), (&newer, 1, 5)] {
            get(&a, policy, id).await;
            get(&b, policy, id).await;
            assert_eq!(db.queries(), queries);
        }
        db.set(1, 11);
        a.invalidate("manual:1").await;
        assert_eq!(get(&a, &plain, 1).await, Some(11));
    }

    async fn hot_keys_give_their_parts_and_stay_longer(world) {
        let cache = world.instance().await;
        for n in 0..200 {
            cache.scope(item("a:b", if n % 5 == 0 { n } else { 7 })).await;
        }
        let hottest = cache.hot_keys(1).remove(0);
        assert_eq!((&*hottest.key, &*hottest.template, hottest.parts), ("hot:a%3Ab/x:7", "hot:<shop>/x:<id>", vec!["a:b".into(), "7".into()]));
        sleep(secs(2)).await;
        for (id, is_hot) in [(7, true), (5, false)] {
            cache.scope(item("a:b", id)).await;
            assert_eq!(cache.inspect(format!("hot:a%3Ab/x:{id}")).await.l1.unwrap() > secs(2), is_hot);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_with_80_percent_of_the_traffic_leads_within_a_second() {
    let (cache, mut random) =
        (World::Memory(Default::default()).instance().await, fastrand::Rng::with_seed(1));
    for (hot, seconds) in [(1, 5), (2, 1)] {
        for _ in 0..seconds * 100 {
            for _ in 0..100 {
                cache
                    .scope(item(
                        "shop",
                        if random.u8(..100) < 80 { hot } else { random.u64(..2_000) },
                    ))
                    .await;
            }
            sleep(ms(10)).await;
        }
        let keys = cache.hot_keys(usize::MAX);
        assert!(keys[0].parts[1] == hot.to_string() && keys[0].share > 0.5, "{:?}", &keys[..2]);
        assert!(keys.len() <= 2_048);
    }
    sleep(secs(150)).await;
    assert_eq!(cache.hot_keys(1), []);
}

#[test]
fn the_catalog_lists_every_template() {
    let all = catalog();
    let entry = all.iter().find(|entry| entry.function == "item").unwrap();
    assert_eq!(
        (entry.template, entry.file, entry.l1_ttl, entry.null_ttl),
        ("hot:<shop>/x:<id>", file!(), Some(secs(2)), Some(secs(0)))
    );
    assert!(
        include_str!("operation.rs")
            .lines()
            .nth(entry.line as usize - 1)
            .unwrap()
            .contains("two_level_cached")
    );
    assert_eq!(
        all.iter().find(|entry| entry.template == "sig:own-cache:<page>").unwrap().l1_ttl,
        None
    );
}
