//! Drives the service over loopback HTTP.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use reqwest::{Method, StatusCode};
use serde_json::{Value, json};
use test_servers::Redis;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::*;

const PRODUCTS: u32 = 500;

/// A process has one recorder.
static METRICS: LazyLock<PrometheusHandle> =
    LazyLock::new(|| PrometheusBuilder::new().install_recorder().unwrap());

struct Shop {
    public: SocketAddr,
    admin: SocketAddr,
    database: Arc<Database>,
    client: reqwest::Client,
    stop: oneshot::Sender<()>,
    serving: JoinHandle<Result<()>>,
}

impl Shop {
    async fn start() -> Self {
        Self::start_on(None, None).await
    }

    async fn start_on(database: Option<PathBuf>, redis: Option<&str>) -> Self {
        let (metrics, listen) = (METRICS.clone(), (Ipv4Addr::LOCALHOST, 0).into());
        let options =
            Options { listen, admin_port: 0, database, products: PRODUCTS, timeout: 10_000 };
        let service = Service::new(&options, redis).await.unwrap();
        assert_eq!(service.warm_up(3).await.succeeded, 3);
        let (stop, stopped) = oneshot::channel();
        Self {
            public: service.public.local_addr().unwrap(),
            admin: service.admin.local_addr().unwrap(),
            database: service.database.clone(),
            client: reqwest::Client::builder().no_proxy().build().unwrap(),
            stop,
            serving: tokio::spawn(service.serve(metrics, stopped.map(drop))),
        }
    }

    fn request(&self, method: Method, path: &str) -> reqwest::RequestBuilder {
        let address = if path.starts_with("/admin") { self.admin } else { self.public };
        self.client.request(method, format!("http://{address}{path}"))
    }

    async fn status(&self, method: Method, path: &str, body: Value) -> StatusCode {
        self.request(method, path).json(&body).send().await.unwrap().status()
    }

    /// The JSON of a request that must succeed, or `Null` if it has none.
    async fn send(&self, method: Method, path: &str, body: Value) -> Value {
        let response = self.request(method, path).json(&body).send().await.unwrap();
        response.error_for_status().unwrap().json().await.unwrap_or_default()
    }

    /// `Null` for a 404.
    async fn get(&self, path: &str) -> Value {
        let response = self.request(Method::GET, path).send().await.unwrap();
        match response.status() {
            StatusCode::NOT_FOUND => Value::Null,
            _ => response.error_for_status().unwrap().json().await.unwrap(),
        }
    }

    /// Reads until an answer costs no query, so that a later change can come only from an
    /// invalidation. A delayed repeat of an earlier one may make that take several reads.
    async fn get_cached(&self, path: &str) -> Value {
        for _ in 0..5 {
            let before = self.database.reads();
            let answer = self.get(path).await;
            if self.database.reads() == before {
                return answer;
            }
        }
        panic!("{path} is not cached");
    }

    async fn queries_for(&self, path: &str) -> u64 {
        let before = self.database.reads();
        self.get(path).await;
        self.database.reads() - before
    }

    /// Product 1's price by id, by slug, in its category and in a batch.
    async fn cached_prices(&self) -> [Value; 4] {
        [
            self.get_cached("/products/1").await["price_cents"].take(),
            self.get_cached("/products/by-slug/product-1").await["price_cents"].take(),
            self.get_cached("/categories/1/products").await[0]["price_cents"].take(),
            self.get_cached("/products?ids=1,2").await["1"]["price_cents"].take(),
        ]
    }

    async fn cached_ids(&self, path: &str) -> Vec<i64> {
        let page = self.get_cached(path).await;
        page.as_array().unwrap().iter().map(|product| product["id"].as_i64().unwrap()).collect()
    }

    async fn stop(self) {
        self.stop.send(()).unwrap();
        self.serving.await.unwrap().unwrap();
    }
}

async fn eventually(within: Duration, what: &str, holds: impl AsyncFn() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < within, "timed out waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

fn kettle() -> Value {
    json!({ "slug": "kettle", "name": "Kettle", "price_cents": 5, "brand_id": 1, "category_id": 1 })
}

#[tokio::test]
async fn a_product_is_about_2_kb_and_is_loaded_once() {
    let shop = Shop::start().await;
    assert_eq!(shop.queries_for("/products/1").await, 0, "it was warmed");
    assert_eq!(shop.queries_for("/products/42").await, 1);
    assert_eq!(shop.queries_for("/products/42").await, 0);
    let product = shop.get("/products/42").await;
    assert!((1_800..2_400).contains(&product.to_string().len()), "{product}");
    assert_eq!(shop.get("/products/by-slug/product-42").await, product);
}

#[tokio::test]
async fn an_update_reaches_every_read_of_its_row_and_no_other() {
    let shop = Shop::start().await;
    assert!(shop.cached_prices().await.iter().all(|price| price.is_u64() && price != 7));
    let others = ["/products/2", "/products?ids=2", "/categories/2/products"];
    for path in others {
        shop.get_cached(path).await;
    }
    shop.send(Method::PATCH, "/products/1", json!({ "price_cents": 7 })).await;
    for path in others {
        assert_eq!(shop.queries_for(path).await, 0, "{path}");
    }
    assert_eq!(shop.cached_prices().await, [7; 4]);
}

#[tokio::test]
async fn a_new_slug_works_at_once_and_the_old_one_stops() {
    let shop = Shop::start().await;
    assert_eq!(shop.get_cached("/products/by-slug/product-1").await["id"], 1);
    assert!(shop.get("/products/by-slug/kettle").await.is_null());
    shop.send(Method::PATCH, "/products/1", json!({ "slug": "kettle" })).await;
    assert_eq!(shop.get("/products/by-slug/kettle").await["id"], 1);
    assert!(shop.get("/products/by-slug/product-1").await.is_null());
}

#[tokio::test]
async fn a_created_product_replaces_every_remembered_absence() {
    let (shop, id) = (Shop::start().await, i64::from(PRODUCTS) + 1);
    let (detail, batch) = (format!("/products/{id}"), format!("/products?ids={id}"));
    let last_page = format!("/categories/1/products?after={PRODUCTS}");
    assert!(shop.get_cached(&detail).await.is_null());
    assert_eq!(shop.get_cached(&batch).await, json!({}));
    assert_eq!(shop.get_cached(&last_page).await, json!([]));

    assert_eq!(shop.send(Method::POST, "/products", kettle()).await["id"], id);
    assert_eq!(shop.get(&detail).await["name"], "Kettle");
    assert_eq!(shop.get("/products/by-slug/kettle").await["id"], id);
    assert_eq!(shop.get(&batch).await[id.to_string()]["name"], "Kettle");
    assert_eq!(shop.cached_ids(&last_page).await, [id]);
}

#[tokio::test]
async fn a_moved_product_leaves_one_list_and_joins_the_other() {
    let shop = Shop::start().await;
    assert!(shop.cached_ids("/categories/1/products").await.contains(&1));
    assert!(!shop.cached_ids("/categories/2/products").await.contains(&1));
    shop.send(Method::PUT, "/products/1/category", json!({ "category_id": 2 })).await;
    assert!(!shop.cached_ids("/categories/1/products").await.contains(&1));
    assert!(shop.cached_ids("/categories/2/products").await.contains(&1));
    assert_eq!(shop.get("/products/1").await["category"]["id"], 2);
}

#[tokio::test]
async fn a_deleted_product_is_gone_from_every_read() {
    let shop = Shop::start().await;
    shop.cached_prices().await;
    shop.send(Method::DELETE, "/products/1", Value::Null).await;
    assert!(shop.get("/products/1").await.is_null());
    assert!(shop.get("/products/by-slug/product-1").await.is_null());
    assert!(shop.get("/products?ids=1,2").await["1"].is_null());
    assert!(!shop.cached_ids("/categories/1/products").await.contains(&1));
}

#[tokio::test]
async fn another_instance_follows_a_write_through_redis() {
    let (redis, directory) = (Redis::start(), tempfile::tempdir().unwrap());
    let file = directory.path().join("shop.db");
    let writer = Shop::start_on(Some(file.clone()), Some(&redis.url())).await;
    let reader = Shop::start_on(Some(file), Some(&redis.url())).await;
    assert_eq!(reader.database.reads(), 0, "its warm-up came from Redis");
    reader.cached_prices().await;
    writer.send(Method::PATCH, "/products/1", json!({ "price_cents": 7 })).await;
    // Less than `l1_ttl`, so that expiry cannot pass for a notice.
    let has_followed = async || reader.cached_prices().await == [7; 4];
    eventually(Duration::from_secs(3), "the reader follows", has_followed).await;
    writer.stop().await;
    reader.stop().await;
}

#[tokio::test]
async fn bad_requests_are_refused() {
    let shop = Shop::start().await;
    let too_many = format!("/products?ids={}", ["1"; 101].join(","));
    for (method, path, body, status) in [
        (Method::GET, "/products/kettle", Value::Null, 400),
        (Method::GET, "/products?ids=1,x", Value::Null, 400),
        (Method::GET, &too_many, Value::Null, 400),
        (Method::PATCH, "/products/9999", json!({ "name": "Kettle" }), 404),
        (Method::DELETE, "/products/9999", Value::Null, 404),
        (Method::PATCH, "/products/1", json!({ "slug": "product-2" }), 409),
        (Method::PATCH, "/products/1", json!({ "name": "" }), 422),
        (Method::PATCH, "/products/1", json!({ "price_cents": -1 }), 422),
        (Method::PUT, "/products/1/category", json!({ "category_id": 9999 }), 422),
        (Method::PUT, "/admin/mode", json!("fast"), 422),
        (Method::PUT, "/admin/verify", json!(2), 400),
        (Method::PUT, "/admin/switches", json!({ "pms:prodcut:<id>": {} }), 400),
    ] {
        assert_eq!(shop.status(method.clone(), path, body).await, status, "{method} {path}");
    }
}

#[tokio::test]
async fn admin_routes_are_on_loopback_only() {
    let shop = Shop::start().await;
    assert_eq!(shop.admin.ip(), Ipv4Addr::LOCALHOST);
    for route in [
        "stats",
        "hot-keys",
        "inspect",
        "invalidate",
        "mode",
        "verify",
        "outdated-hits",
        "switches",
    ] {
        let on_public = shop.client.get(format!("http://{}/admin/{route}", shop.public));
        assert_eq!(on_public.send().await.unwrap().status(), StatusCode::NOT_FOUND);
    }
}

#[tokio::test]
async fn an_operator_inspects_and_invalidates() {
    let shop = Shop::start().await;
    for target in [json!({ "key": "pms:product:1" }), json!({ "prefix": "pms:product:" })] {
        let held = shop.get("/admin/inspect?key=pms:product:1").await;
        assert!(held["l1"].is_object() && held["l2"]["entry"].is_object(), "{held}");
        assert_eq!(shop.send(Method::POST, "/admin/invalidate", target).await, "done");
        assert_eq!(shop.get("/admin/inspect?key=pms:product:1").await["l2"], "absent");
        assert_eq!(shop.queries_for("/products/1").await, 1);
    }
}

#[tokio::test]
async fn an_operator_switches_the_cache_off_and_on() {
    let shop = Shop::start().await;
    for (mode, queries) in [("off", 1), ("both", 0)] {
        shop.send(Method::PUT, "/admin/mode", json!(mode)).await;
        assert_eq!(shop.get("/admin/mode").await, mode);
        assert_eq!(shop.queries_for("/products/1").await, queries);
    }
}

#[tokio::test]
async fn an_operator_switches_one_function_and_finds_an_outdated_hit() {
    let shop = Shop::start().await;
    shop.send(Method::PUT, "/admin/switches", json!({ "pms:product:<id>": { "verify": 1 } })).await;
    assert_eq!(shop.get("/admin/switches").await["pms:product:<id>"]["verify"], 1.0);
    shop.get("/products/1").await;
    let update = sqlx::raw_sql(
        "BEGIN; UPDATE products SET price_cents = price_cents + 1 WHERE id = 1;
         DELETE FROM cached_changes WHERE id = (SELECT max(id) FROM cached_changes); COMMIT",
    );
    update.execute(shop.database.writer()).await.unwrap();
    eventually(Duration::from_secs(30), "it is found", async || {
        shop.get("/products/1").await;
        shop.get("/admin/outdated-hits").await[0]["field"] == "price_cents"
    })
    .await;
}

#[tokio::test]
async fn traffic_shows_in_hot_keys_stats_and_metrics() {
    let (shop, within) = (Shop::start().await, Duration::from_secs(30));
    eventually(within, "the key is hot", async || {
        for _ in 0..50 {
            shop.get("/products/7").await;
        }
        shop.get("/admin/hot-keys?count=1").await[0]["key"] == "pms:product:7"
    })
    .await;
    let family = shop.get("/admin/stats").await["families"][0].take();
    assert_eq!(family["template"], "pms:product:<id>");
    assert!(family["l1_hits"].as_u64() > Some(0));
    let series = format!("cache_l1_hits_total{{cache=\"{}\"", shop.database.namespace());
    eventually(within, "the hits are exported", async || {
        let response = shop.request(Method::GET, "/metrics").send().await.unwrap();
        response.text().await.unwrap().contains(&series)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_plain_update_reaches_every_reader() {
    let shop = Shop::start().await;
    assert!(shop.cached_prices().await.iter().all(|price| *price != 7));
    let update = sqlx::query("UPDATE products SET price_cents = 7 WHERE id = 1");
    update.execute(shop.database.writer()).await.unwrap();
    let is_seen = async || shop.cached_prices().await.iter().all(|price| *price == 7);
    eventually(Duration::from_secs(20), "the new price is seen", is_seen).await;
    shop.stop().await;
}
