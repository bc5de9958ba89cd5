//! Hosted services, imitated by real servers behind fronts that refuse what those services refuse.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use cached_runtime::{
    Breaker, Cache, Credentials, Invalidation, L2State, depends_on, two_level_cached,
};
use test_servers::{Cluster, Front, Proxy, Redis, Traffic, Words};
use tokio::time::sleep;

use crate::deployments::{assert_works, smallest_acl};
use crate::outages::{breaker, delivered};
use crate::world::{Db, Row, eventually, ms, on, patient, secs, settle, spawn_on, timed};

const NOT_ALLOWED: &str = "ERR command is not allowed";

fn is(words: &Words, names: &[&str]) -> bool {
    names.iter().any(|name| words[0] == name.as_bytes())
}

/// Scripts need a key, and cannot call `TIME`.
fn serverless() -> (Cluster, Front) {
    let cluster = Cluster::with(1, &["rename-command TIME CLOCK"]);
    let front = Front::to(&cluster.nodes[0], |words| {
        if is(words, &["TIME"]) {
            words[0] = "CLOCK".into();
        }
        let has_no_key = is(words, &["EVAL", "EVALSHA"]) && words[2] == b"0";
        has_no_key.then_some("ERR Lua scripts without any input keys are not supported.")
    });
    cluster.nodes[0].announce(front.url().rsplit(':').next().unwrap());
    (cluster, front)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn elasticache_serverless() {
    let (_cluster, front) = serverless();
    assert_works(patient(&front.url())).await;
}

#[tokio::test]
async fn a_markers_age_is_known_without_time_in_scripts() {
    #[two_level_cached(key = "hosted:learnt:<id>", l1_ttl = "off", l2_ttl = "30m", skip(db))]
    async fn learnt(db: Db, id: u64) -> Row {
        let row = db.query(1).await;
        depends_on("row:1");
        row
    }
    let ((_cluster, front), db) = (serverless(), Db::with_rows(2));
    let cache = patient(&front.url()).build().await.unwrap();
    let is_stored = async |id| {
        matches!(cache.inspect(format!("hosted:learnt:{id}")).await.l2, L2State::Entry { .. })
    };
    let gate = db.hold_next_query();
    let overtaken = spawn_on(&cache, learnt(db.clone(), 0));
    db.reached(1).await;
    cache.invalidate("row:1").await;
    for id in 1..4 {
        cache.scope(learnt(db.clone(), id)).await.unwrap();
        assert_eq!(is_stored(id).await, id > 1, "only a marker that is older than the load counts");
        sleep(ms(500)).await;
    }
    drop(gate);
    overtaken.await.unwrap().unwrap();
    assert!(!is_stored(0).await);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn shards_behind_one_endpoint() {
    let cluster = Cluster::with(1, &[]);
    let strict =
        Front::to(&cluster.nodes[0], |words| is(words, &["CLUSTER"]).then_some(NOT_ALLOWED));
    // Redis Enterprise does take `MGET` across slots.
    let redis = Redis::start();
    let enterprise = Front::to(&redis, |words| match &words[0][..] {
        b"CLUSTER" => Some(NOT_ALLOWED),
        b"EVAL" | b"EVALSHA" if words[2] != b"1" => {
            Some("CROSSSLOT Keys in request don't hash to the same slot")
        }
        _ => None,
    });
    for front in [strict, enterprise] {
        assert_works(patient(&front.url())).await;
        assert_works(patient(&front.url().replace("redis:", "redis-cluster:")).namespace("named"))
            .await;
    }
}

#[tokio::test]
async fn behind_one_endpoint_no_checkpoint_speaks_for_all_shards() {
    let (cluster, db) = (Cluster::with(1, &[]), Db::with_rows(2));
    let redis = &cluster.nodes[0];
    let front = Front::to(redis, |words| is(words, &["CLUSTER"]).then_some(NOT_ALLOWED));
    let cache = patient(&front.url()).build().await.unwrap();
    db.read(&cache, 1).await;
    settle(&cache).await;
    let entry = redis.bytes(&["GET", "row:1"]);
    cache.invalidate("row:1").await;
    sleep(ms(500)).await;
    redis.command(&[&b"SET"[..], b"row:1", &entry]);
    redis.command(&["CLIENT", "KILL", "TYPE", "normal"]);
    eventually("it is deleted again", async || redis.keys().is_empty()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn upstash_with_a_quota_that_is_spent_at_first() {
    let (redis, is_spent) = (Redis::start(), Arc::new(AtomicBool::new(true)));
    let spent = is_spent.clone();
    let front = Front::to(&redis, move |words| {
        if is(words, &["INFO"]) {
            *words = vec!["INFO".into(), "server".into()];
        }
        let is_billed = !is(words, &["PING", "INFO"]);
        (is_billed && spent.load(SeqCst))
            .then_some("ERR max requests limit exceeded. Limit: 10, Usage: 10")
    });
    let cache = patient(&front.url()).build().await.unwrap();
    assert_eq!(Db::with_rows(2).read(&cache, 1).await, Some(10));
    assert!(
        cache.stats().to_string().contains("a quota of the service is spent"),
        "{}",
        cache.stats()
    );
    is_spent.store(false, SeqCst);
    breaker(&cache, Breaker::Closed).await;
    assert_eq!(cache.stats().l2_problem, None);
    assert_works(patient(&front.url())).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_full_dragonfly_is_no_mistake() {
    let (redis, is_full) = (Redis::start(), Arc::new(AtomicBool::new(true)));
    let full = is_full.clone();
    let front = Front::to(&redis, move |words| {
        let writes =
            |word: &Vec<u8>| [&b"create"[..], b"mark", b"get_or_create"].contains(&&word[..]);
        (full.load(SeqCst) && words.iter().any(writes)).then_some("ERR Out of memory")
    });
    let cache = patient(&front.url()).build().await.unwrap();
    assert_eq!(cache.invalidate("row:1").await, Invalidation::Done);
    is_full.store(false, SeqCst);
    assert_works(patient(&front.url())).await;
}

#[tokio::test]
async fn a_proxy_with_no_pub_sub_is_refused() {
    let redis = Redis::start();
    let front = Front::to(&redis, |words| {
        is(words, &["SUBSCRIBE"]).then_some("ERR unknown command 'SUBSCRIBE'")
    });
    let error = patient(&front.url()).build().await.unwrap_err().to_string();
    assert!(
        error.starts_with(
            r#"cannot use Redis: cannot subscribe to "cached:0": Redis said: ERR unknown command"#
        ),
        "{error}"
    );
}

/// Answers with `error` each command that has an argument starting with `key`.
fn refusing(redis: &Redis, key: &'static str, error: String) -> Front {
    let error: &str = error.leak();
    Front::to(redis, move |words| {
        words.iter().any(|word| word.starts_with(key.as_bytes())).then_some(error)
    })
}

#[tokio::test]
async fn a_key_that_an_acl_refusal_quotes_is_not_taken_for_its_code() {
    let redis = Redis::start();
    for key in ["ROOM:1", "READONLY:1", "MISCONF:1", "it's OOM 'now'"] {
        let error = format!("NOPERM User app has no permissions to access the '{key}' key");
        let front = refusing(&redis, key, error);
        let cache = patient(&front.url()).build().await.unwrap();
        assert_eq!(cache.invalidate(key).await, Invalidation::Done, "{key}");
    }
}

#[tokio::test]
async fn only_a_refusal_of_the_key_itself_excuses_a_delete() {
    let redis = Redis::start();
    for error in [
        "NOPERM User keyring has no permissions to run the 'evalsha' command",
        "NOPERM User app has no permissions to access the 'cached:monkey:0' channel",
        "ERR the shard of the key 'NOPERM:1' is busy",
    ] {
        let front = refusing(&redis, "NOPERM:1", error.into());
        let cache = patient(&front.url()).build().await.unwrap();
        assert_eq!(cache.invalidate("NOPERM:1").await, Invalidation::Queued, "{error}");
    }
}

#[tokio::test]
async fn a_key_that_an_outage_quotes_makes_it_neither_a_mistake_nor_a_cluster() {
    let redis = Redis::start();
    for namespace in ["CLUSTERDOWN", "denied", "removed items", "CROSSSLOT"] {
        for quote in ['\'', '`', '"'] {
            let error = format!("ERR can't reach the shard (key={quote}{namespace}:1{quote})");
            let front = refusing(&redis, namespace, error);
            let cache = patient(&front.url()).namespace(namespace).build().await.unwrap();
            assert!(cache.stats().l2_problem.unwrap().contains("ERR"), "{}", cache.stats());
            assert_eq!(redis.calls("cluster|nodes") + redis.calls("cluster"), 0, "{namespace}");
        }
    }
}

#[tokio::test]
async fn a_unix_socket() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("my redis.sock").display().to_string();
    let redis =
        Redis::with(&[&format!("unixsocket \"{path}\""), "user app on >secret ~* &* +@all"]);
    assert_works(patient(&format!("unix://{path}"))).await;
    assert_works(patient(&format!("redis+unix://app:secret@{}?db=2", path.replace(' ', "%20"))))
        .await;
    assert_ne!(redis.info("db2"), "");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn tokens_are_replaced_before_they_end_and_no_call_notices() {
    let (redis, db) = (Arc::new(Redis::start()), Db::with_rows(1_000).slow(ms(50)));
    let (issuer, issued) = (redis.clone(), Arc::new(AtomicUsize::new(0)));
    let builder = patient(&redis.url()).credentials(move || {
        // Deleting a user closes its connections, as the end of a token does.
        let (redis, user) = (issuer.clone(), format!("token-{}", issued.fetch_add(1, SeqCst)));
        async move {
            redis.command(&["ACL", "SETUSER", &user, "on", ">secret", "~*", "&*", "+@all"]);
            let credentials = Credentials::new("secret").username(&user).valid_for(secs(3));
            tokio::spawn(async move {
                sleep(secs(3)).await;
                redis.command(&["ACL", "DELUSER", &user]);
            });
            std::io::Result::Ok(credentials)
        }
    });
    let (cache, mut id) = (builder.clone().build().await.unwrap(), 0);
    while redis.command(&["ACL", "USERS"]).lines().any(|user| user == "token-0") || id < 100 {
        db.read(&cache, id).await;
        id += 1;
    }
    settle(&cache).await;
    let stats = &cache.stats().families[0];
    assert_eq!((stats.entries, redis.keys().len() as u64, stats.l2_errors), (id, id, 0));
    assert_works(builder.namespace("again")).await;
}

#[tokio::test]
async fn a_callback_that_fails_is_an_outage_and_a_wrong_token_is_a_mistake() {
    let redis = Redis::with(&["user app on >secret ~* &* +@all"]);
    let (builder, calls) = (patient(&redis.url().replace("//", "//app@")), AtomicUsize::new(0));
    let flaky = builder.clone().credentials(move || {
        let call = calls.fetch_add(1, SeqCst);
        async move {
            assert_ne!(call, 3, "a panic in the callback");
            if call < 3 { Err("no role") } else { Ok(Credentials::new("secret")) }
        }
    });
    let cache = flaky.build().await.unwrap();
    assert_eq!(cache.stats().l2_problem.unwrap(), "the `credentials` callback has failed");
    breaker(&cache, Breaker::Closed).await;
    let wrong = builder.credentials(async || std::io::Result::Ok(Credentials::new("hunter2")));
    let error = wrong.build().await.unwrap_err().to_string();
    assert!(error.contains("WRONGPASS") && !error.contains("hunter2"), "{error}");
}

#[tokio::test]
async fn l2_is_not_used_while_a_permission_for_invalidations_is_missing() {
    let rules = smallest_acl()[2..].join(" ");
    let mut redis = Redis::with(&[&format!("user {rules} -publish")]);
    redis.kill();
    let cache = patient(&redis.url().replace("//", "//shop:secret@"))
        .namespace("shop")
        .build()
        .await
        .unwrap();
    redis.restart();
    let names_the_cause =
        async || cache.stats().l2_problem.is_some_and(|problem| problem.contains("publish"));
    // At the first connection, and when it is taken away later.
    for _ in 0..2 {
        assert_eq!(cache.invalidate("row:1").await, Invalidation::Queued);
        eventually("the cause is named", names_the_cause).await;
        assert_eq!(cache.inspect("row:2").await.l2, L2State::Unavailable);
        redis.command(&["ACL", "SETUSER", "shop", "+publish"]);
        delivered(&cache).await;
        redis.command(&["ACL", "SETUSER", "shop", "-publish"]);
    }
}

#[tokio::test]
async fn an_idle_instance_sends_one_command_for_each_interval() {
    let redis = Redis::start();
    let count = async |interval| {
        let front = Front::to(&redis, |_| None);
        let builder = patient(&front.url());
        let cache = if interval == 1 { builder } else { builder.idle_interval(secs(interval)) }
            .build()
            .await
            .unwrap();
        Db::with_rows(2).read(&cache, 1).await;
        sleep(secs(3)).await;
        let before = front.commands();
        let ((), took) = timed(sleep(secs(8))).await;
        let sent = (front.commands() - before) as u64;
        // The two kinds of check may fall together at the window's edge.
        assert!((2..=took.as_secs() / interval + 2).contains(&sent), "{sent} commands");
    };
    tokio::join!(count(1), count(3));
}

#[tokio::test]
async fn hits_in_l1_alone_are_enough_to_find_a_silent_subscription() {
    let (redis, db) = (Redis::start(), Db::with_rows(2));
    let proxy = Proxy::to(&redis);
    let reader =
        Cache::builder().redis(proxy.url()).idle_interval(secs(600)).build().await.unwrap();
    db.read(&reader, 1).await;
    sleep(secs(3)).await;
    proxy.hold(Traffic::Notices);
    db.set(1, 11);
    on(&redis).await.invalidate("row:1").await;
    let (_, took) =
        timed(eventually("it is seen", async || db.read(&reader, 1).await == Some(11))).await;
    assert!(took < secs(4), "{took:?}");
}

#[tokio::test]
async fn a_permission_that_any_node_of_a_cluster_lacks_fails_the_start() {
    let cluster = Cluster::start();
    for (node, command) in cluster.nodes.iter().flat_map(|node| [(node, "cluster"), (node, "scan")])
    {
        assert_eq!(node.command(&["ACL", "SETUSER", "default", &format!("-{command}")]), "OK");
        let url = if command == "scan" { cluster.url() } else { node.url() };
        let built = patient(&url).build().await.map(|cache| cache.stats().l2_problem);
        let error = built.expect_err(command).to_string();
        assert!(error.contains("NOPERM") && error.contains(command), "{error}");
        node.command(&["ACL", "SETUSER", "default", "+@all"]);
    }
}
