//! Logs, spans and metrics. In a binary of its own, since their receivers are global.

use std::io::Write;
use std::sync::Mutex;
use std::time::Duration;

use cached_runtime::{Breaker, Cache, cache_evict, two_level_cached};
use serde::{Deserialize, Serialize};
use test_servers::Redis;
use tokio::time::sleep;

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Log;

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn log() -> String {
    String::from_utf8(LOG.lock().unwrap().clone()).unwrap()
}

fn lines_with(text: &str) -> usize {
    log().lines().filter(|line| line.contains(text)).count()
}

#[two_level_cached(key = "pms:product:<name>", l1_ttl = "1m", l2_ttl = "1m", skip(bytes))]
async fn product(name: String, bytes: usize) -> String {
    tracing::info!("querying");
    std::iter::repeat_with(fastrand::alphanumeric)
        .take(bytes)
        .chain("secret value".chars())
        .collect()
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Lossy(u8, #[serde(skip)] u8);

#[two_level_cached(key = "lossy:<id>", l1_ttl = "1m", l2_ttl = "1m")]
async fn lossy(id: u8) -> Lossy {
    Lossy(id, 1)
}

#[two_level_cached(key = "hidden:<name>", l1_ttl = "1m", l2_ttl = "1m", skip(value))]
async fn hidden(name: String, value: &str) -> String {
    value.into()
}

#[cache_evict(
    key = "pms:prodcut:<id>",
    key = "pms:product:<id>",
    key = "pms:product:1",
    key = "other:service:<id>",
    prefix = "pms:pro",
    again_after = "off"
)]
async fn save(id: u8) {}

async fn until(holds: impl Fn() -> bool) {
    for _ in 0..3_000 {
        if holds() {
            return;
        }
        sleep(Duration::from_millis(10)).await;
    }
    panic!("it never happened:\n{}", log());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn one_line_for_each_change_and_no_secrets() {
    tracing_subscriber::fmt().with_ansi(false).with_writer(|| Log).init();
    let metrics = metrics_exporter_prometheus::PrometheusBuilder::new()
        .set_buckets(&[0.001, 1.0])
        .unwrap()
        .install_recorder()
        .unwrap();
    let metrics_0_24 = prometheus_on_metrics_0_24::PrometheusBuilder::new()
        .set_buckets(&[0.001, 1.0])
        .unwrap()
        .install_recorder()
        .unwrap();
    let calls = async |from: usize, bytes| {
        for n in from..from + 20 {
            product(format!("secret key {n}"), bytes).await;
        }
    };
    calls(0, 0).await;
    assert_eq!(lines_with("no cache is installed"), 1);

    let mut redis = Redis::with(&["user app on >secret-password ~* &* +@all"]);
    let url = redis.url().replace("//", "//app:secret-password@");
    let cache = Cache::builder()
        .redis(url)
        .namespace("shop")
        .timeout(Duration::from_secs(10))
        .build()
        .await
        .unwrap();
    cache.install().unwrap();
    save(1).await;
    assert_eq!(
        ["#[cache_evict]", "did you mean \"pms:product:<name>\"", "\"other:service:<id>\""]
            .map(lines_with),
        [2, 1, 1]
    );

    redis.freeze();
    tokio::join!(calls(0, 0), async {
        sleep(Duration::from_millis(100)).await;
        redis.thaw();
    });
    calls(0, 0).await;
    assert_eq!(lines_with("cache_miss{template=\"pms:product:<name>\"}: telemetry: querying"), 20);
    calls(20, 600 << 10).await;
    assert_eq!((lossy(1).await.1, lossy(2).await.1), (1, 1));
    assert_eq!(["was slow", "is large", "`telemetry::Lossy` is kept out"].map(lines_with), [1; 3]);

    redis.kill();
    calls(40, 0).await;
    cache.invalidate("pms:product:secret").await;
    sleep(Duration::from_secs(1)).await;
    redis.restart();
    until(|| cache.stats().breaker == Breaker::Closed && lines_with("Redis is back") > 0).await;
    assert_eq!(["Redis is away", "Redis is back"].map(lines_with), [1; 2]);

    until(|| {
        metrics
            .render()
            .contains(r#"cache_loads_total{cache="shop",template="pms:product:<name>"} 60"#)
    })
    .await;
    for line in [
        "# HELP cache_l1_bytes Their estimated size",
        "# HELP cache_loads_total Runs of the loader.",
        r#"cache_l1_hits_total{cache="shop",template="pms:product:<name>"} 20"#,
        r#"cache_breaker_open{cache="shop"}"#,
        r#"cache_load_duration_seconds_bucket{cache="shop",template="pms:product:<name>",le="+Inf"} 60"#,
    ] {
        assert!(metrics.render().contains(line), "{}", metrics.render());
        assert!(metrics_0_24.render().contains(line), "0.24: {}", metrics_0_24.render());
    }

    cache.set_verify(1.0).unwrap();
    for value in ["secret one", "secret two", "secret two"] {
        for n in 0..5 {
            hidden(format!("secret {n}"), value).await;
        }
    }
    until(|| {
        metrics
            .render()
            .contains(r#"cache_outdated_hits_total{cache="shop",template="hidden:<name>"} 5"#)
    })
    .await;
    assert_eq!(lines_with("a hit was outdated"), 1);
    assert!(!log().contains("secret") && !metrics.render().contains("secret"), "{}", log());
}
