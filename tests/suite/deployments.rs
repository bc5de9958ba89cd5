//! Cluster, Sentinel, ACL users and database numbers, each on real servers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use cached_runtime::{Breaker, Cache, CacheBuilder, Invalidation, L2State, Mode, two_level_cached};
use futures_util::future::join_all;
use test_servers::{Cluster, Redis, Sentinel};

use crate::outages::{breaker, delivered};
use crate::world::{Db, Row, eventually, ms, patient, spawn_on};

#[two_level_cached(key = "deploy:<id>", l1_ttl = "5m", l2_ttl = "30m", skip(db))]
async fn page(db: Db, id: u64) -> Row {
    db.row(id).await
}

/// Uses every command: leases, markers, batches of reads, deletes, scans and notices.
pub async fn assert_works(builder: CacheBuilder) {
    let (a, b) = (builder.clone().build().await.unwrap(), builder.build().await.unwrap());
    let db = Db::with_rows(50).slow(ms(20));
    let pages =
        async |cache: &Cache| cache.scope(join_all((0..50).map(|id| page(db.clone(), id)))).await;
    let (here, there) = tokio::join!(pages(&a), pages(&b));
    assert_eq!((here, db.queries()), (there, 50), "{:?}\n{:?}", a.stats(), b.stats());
    for value in [1, 2] {
        (0..50).for_each(|id| db.set(id, value));
        let done = match value {
            1 => a.invalidate_many((0..50).map(|id| format!("row:{id}"))).await,
            _ => a.invalidate_prefix("row:").await,
        };
        assert_eq!(done, Invalidation::Done);
        eventually("the notice comes", async || {
            pages(&b).await.iter().all(|row| *row == Ok(Some(value)))
        })
        .await;
    }
    assert!(
        [a, b].iter().flat_map(|cache| cache.stats().families).all(|family| family.l2_errors == 0)
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn cluster() {
    let cluster = Cluster::start();
    assert_works(patient(&cluster.url())).await;
    assert!(cluster.nodes.iter().all(|node| !node.keys().is_empty()));
    assert_works(patient(&cluster.url()).namespace("{one-slot}")).await;
    assert_works(patient(&cluster.url()).namespace("tracked").client_tracking(true)).await;

    for (node, namespace) in cluster.nodes.iter().zip(["plain", "{a}", "{b}"]) {
        assert_works(patient(&node.url()).namespace(namespace)).await;
    }
}

#[tokio::test]
async fn cluster_deletes_the_entry_then_the_marker_then_publishes() {
    let (cluster, db) = (Cluster::start(), Db::with_rows(20));
    let cache = patient(&cluster.url()).build().await.unwrap();
    cache.scope(join_all((0..20).map(|id| page(db.clone(), id)))).await;
    let holder =
        |key: &str| cluster.nodes.iter().position(|node| node.command(&["EXISTS", key]) == "1");
    // A key whose entry is on another node than its marker, and than the first, which publishes.
    let is_apart = |key: &String| ![Some(0), holder(&format!("{key}%dep"))].contains(&holder(key));
    let key = (0..20).map(|id| format!("row:{id}")).find(is_apart).unwrap();
    let published = || cluster.nodes.iter().map(|node| node.calls("publish")).sum::<u64>();
    let (before, paused) = (published(), &cluster.nodes[holder(&key).unwrap()]);
    paused.command(&["CLIENT", "PAUSE", "60000", "WRITE"]);
    assert!(tokio::time::timeout(ms(300), cache.invalidate(&key)).await.is_err());
    assert_eq!((holder(&format!("{key}%dep")).is_some(), published()), (true, before));
    paused.command(&["CLIENT", "UNPAUSE"]);
    delivered(&cache).await;
    assert_eq!(
        (holder(&key), holder(&format!("{key}%dep")), published()),
        (None, None, before + 1)
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn cluster_while_a_slot_moves() {
    let (cluster, db) = (Cluster::start(), Db::with_rows(40));
    // From Redis 7 on, the listing then has a name, and redirects still have IP addresses.
    let named =
        cluster.nodes[1].command(&["CONFIG", "SET", "cluster-announce-hostname", "localhost"]);
    let is_known = async || {
        named != "OK" || cluster.nodes[0].command(&["CLUSTER", "NODES"]).contains(",localhost")
    };
    eventually("the name is known", is_known).await;
    let cache = patient(&cluster.url()).namespace("{b}").build().await.unwrap();
    cache.set_mode(Mode::L2Only);
    let (from, to, slot) = (&cluster.nodes[0], &cluster.nodes[1], "3300");
    assert_eq!(from.command(&["CLUSTER", "KEYSLOT", "b"]), slot);
    let [from_id, to_id] = [from, to].map(|node| node.command(&["CLUSTER", "MYID"]));
    join_all((0..40).map(|id| db.read(&cache, id))).await;

    // Other traffic to the target, whose replies must not get mixed up with a redirect's.
    let (busy, stop) = (
        patient(&cluster.url()).namespace("{c}").build().await.unwrap(),
        Arc::new(AtomicBool::new(false)),
    );
    let (stopped, other) = (stop.clone(), db.clone());
    let traffic = spawn_on(&busy, async move {
        while !stopped.load(SeqCst) {
            assert_eq!(other.clone().row(39).await, Ok(Some(390)));
            tokio::time::sleep(ms(1)).await;
        }
    });
    assert_eq!(to.command(&["CLUSTER", "SETSLOT", slot, "IMPORTING", &from_id]), "OK");
    assert_eq!(from.command(&["CLUSTER", "SETSLOT", slot, "MIGRATING", &to_id]), "OK");
    let migrate = |count: &str| {
        for key in from.command(&["CLUSTER", "GETKEYSINSLOT", slot, count]).lines() {
            assert_eq!(
                from.command(&["MIGRATE", "127.0.0.1", &to.port.to_string(), key, "0", "5000"]),
                "OK"
            );
        }
    };
    let assert_rows = async |value: u64| {
        (0..20).for_each(|id| db.set(id, value));
        assert_eq!(
            cache.invalidate_many((0..10).map(|id| format!("row:{id}"))).await,
            Invalidation::Done
        );
        assert_eq!(cache.invalidate_prefix("row:1").await, Invalidation::Done);
        for _ in 0..2 {
            let expected = (0..40).map(|id| Some(if id < 20 { value } else { id * 10 }));
            assert_eq!(
                join_all((0..40).map(|id| db.read(&cache, id))).await,
                Vec::from_iter(expected)
            );
        }
    };
    migrate("20");
    assert_rows(1).await;
    migrate("100");
    for node in [to, from, &cluster.nodes[2]] {
        node.command(&["CLUSTER", "SETSLOT", slot, "NODE", &to_id]);
    }
    assert_rows(2).await;
    stop.store(true, SeqCst);
    traffic.await.unwrap();
    let stats = &cache.stats().families[0];
    assert_eq!((stats.loads, stats.l2_errors, stats.mismatches), (40 + 20 + 20, 0, 0));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn cluster_with_a_failover_of_the_only_node_in_its_url() {
    let (mut cluster, db) = (Cluster::start(), Db::with_rows(2));
    let replica = cluster.replicate(0);
    // The first node has this tag's slot.
    let cache = patient(&cluster.url()).namespace("{b}").build().await.unwrap();
    db.read(&cache, 1).await;
    let copied = || replica.keys().len();
    eventually("the replica has it", async || copied() == 1).await;
    cluster.nodes[0].kill();
    db.set(1, 11);
    assert_eq!(cache.invalidate("row:1").await, Invalidation::Queued);
    delivered(&cache).await;
    assert_eq!((copied(), db.read(&cache, 1).await, copied()), (0, Some(11), 1));
}

#[tokio::test]
async fn sentinel_and_its_primary_each_take_their_own_login() {
    let group = Sentinel::start();
    for (server, name) in [(&group.sentinel, "watch"), (&group.servers[0], "shop")] {
        assert_eq!(
            server.command(&[
                "ACL",
                "SETUSER",
                name,
                "on",
                &format!(">{name}-secret"),
                "+@all",
                "~*",
                "&*"
            ]),
            "OK"
        );
    }
    let url = group.url().replace("//", "//shop:shop-secret@")
        + "&sentinelUsername=watch&sentinelPassword=watch-secret";
    assert_works(patient(&url)).await;
    for wrong in ["shop-secret", "watch-secret"] {
        let error = patient(&url.replace(wrong, "mistyped")).build().await.unwrap_err().to_string();
        assert!(error.contains("WRONGPASS") && !error.contains("mistyped"), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn sentinel_with_a_failover_that_loses_a_delete() {
    let (mut group, db) = (Sentinel::start(), Db::with_rows(2));
    assert_works(patient(&group.url()).namespace("first")).await;
    let (writer, reader) = (
        patient(&group.url()).build().await.unwrap(),
        patient(&group.url()).build().await.unwrap(),
    );
    db.read(&reader, 1).await;
    eventually("the replica has it", async || {
        group.servers[1].command(&["EXISTS", "row:1"]) == "1"
    })
    .await;
    // With a wrong password the replica cannot reconnect, so it misses the delete.
    group.servers[1].command(&["CONFIG", "SET", "masterauth", "wrong"]);
    group.servers[0].command(&["CLIENT", "KILL", "TYPE", "replica"]);
    db.set(1, 11);
    assert_eq!(writer.invalidate("row:1").await, Invalidation::Done);
    assert_eq!(group.servers[1].command(&["EXISTS", "row:1"]), "1");
    group.servers[0].kill();
    breaker(&writer, Breaker::Open).await;
    delivered(&writer).await;
    assert_eq!((group.primary(), db.read(&writer, 1).await), (1, Some(11)));
    breaker(&reader, Breaker::Closed).await;
    eventually("the reader follows", async || db.read(&reader, 1).await == Some(11)).await;

    let error = patient(&group.url().replace("=main", "=other")).build().await.unwrap_err();
    assert!(error.to_string().contains("no primary named \"other\""), "{error}");
}

/// The rules of the ACL line in the manual.
pub fn smallest_acl() -> Vec<&'static str> {
    let line = include_str!("../../docs/operating.md")
        .lines()
        .find(|line| line.starts_with("ACL SETUSER"));
    line.unwrap().split(' ').collect()
}

#[tokio::test]
async fn the_manuals_acl_line_works_and_nothing_in_it_is_spare() {
    let (redis, line) = (Redis::start(), smallest_acl());
    let builder = || patient(&redis.url().replace("//", "//shop:secret@")).namespace("shop");
    assert_eq!(redis.command(&line), "OK");
    assert_works(builder()).await;
    for rule in line.iter().filter(|rule| rule.starts_with(['+', '~', '&'])) {
        redis.command(&["ACL", "DELUSER", "shop"]);
        redis.command(&["SCRIPT", "FLUSH"]);
        redis.command(&line.iter().filter(|other| *other != rule).collect::<Vec<_>>());
        match builder().build().await {
            Ok(cache) => assert_eq!(*rule, "+info", "{:?}", cache.stats()),
            Err(error) => assert!(
                ["permission", "can't"].iter().any(|word| error.to_string().contains(word)),
                "{rule}: {error}"
            ),
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_manuals_further_acl_rules_are_enough() {
    let as_shop = |servers: &[Redis], purpose: &str, url: String| {
        let mut rows = include_str!("../../docs/operating.md").lines();
        let row = rows
            .find(|row| row.starts_with("| `") && row.contains(purpose))
            .unwrap()
            .replace('\\', "");
        let mut line = smallest_acl();
        line.extend(row.split('`').nth(1).unwrap().split(' '));
        for server in servers {
            server.command(&["ACL", "DELUSER", "shop"]);
            assert_eq!(server.command(&line), "OK");
        }
        patient(&url.replace("//", "//shop:secret@")).namespace("shop")
    };
    let (single, cluster) = ([Redis::start()], Cluster::start());
    assert_works(as_shop(&single, "A database number", single[0].url() + "/3")).await;
    assert_works(as_shop(&single, "`client_tracking`.", single[0].url()).client_tracking(true))
        .await;
    assert_works(as_shop(&cluster.nodes, "A Cluster.", cluster.url())).await;
}

#[tokio::test]
async fn a_key_that_the_acl_forbids_holds_up_no_other() {
    let redis = Redis::with(&["user narrow on >secret ~row:1* ~%probe* &* +@all"]);
    let (cache, db) = (
        patient(&redis.url().replace("//", "//narrow:secret@")).build().await.unwrap(),
        Db::with_rows(3),
    );
    assert_eq!(tokio::join!(db.read(&cache, 1), db.read(&cache, 2)), (Some(10), Some(20)));
    assert_eq!(redis.keys(), ["row:1"]);
    assert_eq!(cache.invalidate_many(["row:2", "row:1"]).await, Invalidation::Done);
    assert!(redis.keys().is_empty());
}

#[tokio::test]
async fn database_numbers_share_neither_keys_nor_notices() {
    let (redis, db) = (Redis::start(), Db::with_rows(3));
    let on =
        async |number: u8| patient(&format!("{}/{number}", redis.url())).build().await.unwrap();
    let (zero, three, also_three) = (on(0).await, on(3).await, on(3).await);
    join_all([1, 2].map(|id| db.read(&three, id))).await;
    assert_eq!(zero.inspect("row:1").await.l2, L2State::Absent);
    zero.invalidate("row:1").await;
    also_three.invalidate("row:2").await;
    eventually("the later notice comes", async || three.inspect("row:2").await.l1.is_none()).await;
    assert!(three.inspect("row:1").await.l1.is_some());
}
