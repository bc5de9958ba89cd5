//! `build()` fails on a mistake, names it, and hides the password.

use std::io::Write;
use std::net::TcpListener;

use cached_runtime::Cache;
use test_servers::Redis;

use crate::world::{patient, secs};

async fn assert_refused(url: &str, cause: &str) {
    let builder = patient(url);
    let shown = format!("{builder:?}");
    let error = builder.build().await.map(|cache| cache.stats()).expect_err(url);
    let shown = format!("{shown} {error} {error:?}");
    assert!(shown.contains(cause) && !shown.contains("hunter2"), "{url}: {shown}");
}

#[tokio::test]
async fn a_wrong_url() {
    for (url, cause) in [
        ("", "must start with redis://"),
        ("127.0.0.1:6379", "must start with redis://"),
        ("http://:hunter2@127.0.0.1", "must start with redis://"),
        ("redis://:hunter2@127.0.0.1:port", "InvalidPort"),
        ("redis://user:hunter2/x@127.0.0.1", "percent-encode"),
        ("redis://hunter2:1#x=@127.0.0.1", "percent-encode"),
        ("redis://", "host"),
        ("redis://127.0.0.1:0", "not a port"),
        ("redis-cluster://127.0.0.1?node=other", "`host:port`"),
        ("redis+unix://redis.sock", "whole path"),
        ("redis+unix://user:hunter2/x@/redis.sock", "whole path"),
        ("redis://127.0.0.1/main", "database number"),
        ("redis-cluster://127.0.0.1/2", "only database 0"),
        ("redis-sentinel://:hunter2@127.0.0.1", "service name"),
        ("redis://127.0.0.1?password=hunter2", "`password` is unknown"),
        ("redis://127.0.0.1?node=127.0.0.1:1", "`node` is unknown"),
        ("redis-cluster://user:1?hunter2=x@127.0.0.1", "is unknown"),
        ("redis-cluster://127.0.0.1?db=2", "only database 0"),
        ("redis://127.0.0.1/1?db=2", "two databases"),
        ("redis://127.0.0.1?db=1&db=1", "repeated"),
        ("redis://127.0.0.1?ssl=maybe", "`true` or `false`"),
        ("rediss://127.0.0.1?ssl=false", "turns it off"),
        ("redis://127.0.0.1#insecure", "`#`"),
        ("redis://hunter2@127.0.0.1", "no password"),
        ("redis-cluster://127.0.0.1,127.0.0.2", "several hosts"),
        ("redis-sentinel://127.0.0.1?sentinelServiceName=a&sentinelUsername=b", "sentinelPassword"),
    ] {
        assert_refused(url, cause).await;
    }
}

#[tokio::test]
async fn wrong_credentials_or_deployment() {
    let (open, locked) = (Redis::start(), Redis::with(&["requirepass p@ss/word"]));
    let with = |redis: &Redis, login: &str| redis.url().replace("//", &format!("//{login}@"));
    assert_refused(&locked.url(), "NOAUTH").await;
    assert_refused(&with(&locked, ":hunter2"), "WRONGPASS").await;
    let without_auth = Redis::with(&["rename-command AUTH \"\""]);
    assert_refused(&with(&without_auth, "x:hunter2"), "unknown command").await;
    assert_refused(&format!("{}/99", open.url()), "DB index").await;
    let cache = patient(&format!(" {}\n", with(&locked, ":p%40ss%2Fword"))).build().await.unwrap();
    assert_eq!(cache.stats().breaker, cached_runtime::Breaker::Closed);
}

#[tokio::test]
async fn a_server_that_is_not_redis() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    let server = std::thread::spawn(move || {
        let mut client = listener.accept().unwrap().0;
        client.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
        client
    });
    assert_refused(&url, "does not speak").await;
    server.join().unwrap();
}

#[tokio::test]
async fn settings_out_of_range() {
    for (builder, name) in [
        (Cache::builder().jitter(10.0), "jitter"),
        (Cache::builder().jitter(f64::NAN), "jitter"),
        (Cache::builder().timeout(secs(0)), "timeout"),
        (Cache::builder().idle_interval(secs(0)), "idle_interval"),
    ] {
        assert!(builder.build().await.unwrap_err().to_string().contains(name));
    }
}

#[tokio::test]
async fn a_database_number_as_a_parameter() {
    let (redis, db) = (Redis::start(), crate::world::Db::with_rows(1));
    let cache = patient(&format!("{}?db=4&ssl=false", redis.url())).build().await.unwrap();
    db.read(&cache, 0).await;
    let exists = redis.command(&[
        "EVAL",
        "redis.call('SELECT', 4) return redis.call('EXISTS', 'row:0')",
        "0",
    ]);
    assert!(exists == "1" && redis.info("db0").is_empty());
}
