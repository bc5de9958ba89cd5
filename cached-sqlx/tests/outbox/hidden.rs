//! No committed change stays hidden while the follower reports health.

use std::time::Duration;

use cached_runtime::Cache;
use cached_sqlx::Outbox;
use sqlx::{MySql, Postgres};
use test_servers::Engine;
use tokio::time::sleep;

use crate::stage::{EVERYTHING, Stage, connect, eventually, product, products, reloaded, warm};

on_each_database! {
    async fn a_write_between_two_deploys_is_seen(stage) {
        products().install(&stage.pool).await.unwrap();
        let (cache, follower) = stage.instance(&products()).await;
        follower.catch_up().await.unwrap();
        warm(&[&cache]).await;
        drop((cache, follower));

        stage.db.sql("UPDATE product SET price = 1 WHERE id = 1");
        let (cache, follower) = stage.instance(&products()).await;
        follower.catch_up().await.unwrap();
        assert_eq!(reloaded(&cache, 1).await, "1 one 7 all", "the same mapping keeps the rest");
        drop((cache, follower));

        stage.db.sql("UPDATE product SET price = 2 WHERE id = 2");
        let changed = products().table("product", ["price:<price>"]);
        changed.install(&stage.pool).await.unwrap();
        let (cache, _follower) = stage.instance(&changed).await;
        assert_eq!(reloaded(&cache, 2).await, EVERYTHING);
    }

    async fn a_reset_of_all_tables_is_seen(stage) {
        products().install(&stage.pool).await.unwrap();
        let (cache, follower) = stage.instance(&products().poll_every(Duration::from_secs(5))).await;
        warm(&[&cache]).await;
        let state = if stage.db.engine == Engine::Postgres { "DELETE FROM cached_changes_state;" } else { "" };
        stage.db.sql(&format!("BEGIN; DELETE FROM product; DELETE FROM cached_changes; {state} COMMIT"));
        follower.catch_up().await.unwrap();
        assert_eq!(reloaded(&cache, 1).await, EVERYTHING);
        products().install(&stage.pool).await.unwrap();
        follower.catch_up().await.unwrap();
        warm(&[&cache]).await;
        stage.db.sql("INSERT INTO product VALUES (4, 'new', 8, 0)");
        follower.catch_up().await.unwrap();
        assert_eq!(reloaded(&cache, 2).await, "4 new 8 all");
    }

    async fn a_restore_is_seen(stage) {
        products().install(&stage.pool).await.unwrap();
        let (cache, follower) = stage.instance(&products()).await;
        stage.db.back_up();
        stage.db.sql("UPDATE product SET price = 1");
        follower.catch_up().await.unwrap();
        warm(&[&cache]).await;
        stage.db.restore();
        assert_eq!(stage.db.sql("SELECT sum(price) FROM product"), "0");
        products().install(&stage.pool).await.unwrap();
        follower.catch_up().await.unwrap();
        assert_eq!(reloaded(&cache, 1).await, EVERYTHING);
    }

    async fn instances_with_no_redis_each_follow(stage) {
        products().install(&stage.pool).await.unwrap();
        let mut instances = Vec::new();
        for _ in 0..2 {
            let cache = Cache::builder().build().await.unwrap();
            instances.push((products().follow(&cache, stage.pool.clone()).await.unwrap(), cache));
        }
        warm(&[&instances[0].1, &instances[1].1]).await;
        stage.db.sql("UPDATE product SET price = 1 WHERE id = 1");
        for (_, cache) in &instances {
            eventually("it is seen", async || cache.scope(product(1, 1)).await == 1).await;
        }
    }

    async fn nothing_is_served_while_the_follower_is_dropped(stage) {
        let outbox = Outbox::new().table("product", ["product:<id>", "category:<category_id>"]);
        outbox.install(&stage.pool).await.unwrap();
        let (cache, follower) = stage.instance(&outbox).await;
        warm(&[&cache]).await;
        stage.db.sql("UPDATE product SET price = 1");
        follower.catch_up().await.unwrap();
        drop(follower);
        cache.shutdown().await.unwrap();
        for now in 1..3 {
            assert_eq!(reloaded(&cache, now).await, "1 2 3 4 7 8");
        }
        let _follower = outbox.follow(&cache, stage.pool.clone()).await.unwrap();
        warm(&[&cache]).await;
        assert_eq!(reloaded(&cache, 3).await, "");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn on_postgres_a_stuck_follower_stops_the_cache_and_a_dead_database_does_not() {
    let mut stage = Stage::<Postgres>::new(Engine::Postgres).await;
    products().install(&stage.pool).await.unwrap();
    let (cache, follower) = stage.instance(&products()).await;
    warm(&[&cache]).await;
    stage.db.sql("REVOKE SELECT ON cached_changes_state FROM app");
    eventually("it stops serving", async || cache.scope(product(1, 1)).await == 1).await;
    assert_eq!(reloaded(&cache, 2).await, EVERYTHING);
    assert!(follower.status().await.unwrap().problem.unwrap().contains("is not cached"));
    stage.db.sql("GRANT SELECT ON cached_changes_state TO app");
    follower.catch_up().await.unwrap();
    warm(&[&cache]).await;

    stage.db.kill();
    sleep(Duration::from_secs(12)).await;
    assert_eq!(reloaded(&cache, 3).await, "");
    // A crash empties the log.
    stage.db.restart();
    follower.catch_up().await.unwrap();
    assert_eq!(reloaded(&cache, 4).await, EVERYTHING);
}

#[tokio::test(flavor = "multi_thread")]
async fn on_postgres_what_fires_no_trigger_is_seen() {
    let stage = Stage::<Postgres>::new(Engine::Postgres).await;
    stage.db.sql(
        "DROP TABLE product; CREATE TYPE state AS ENUM ('open');
         CREATE TABLE product (id int, slug text, category_id int, price int, state state) PARTITION BY LIST (id);
         CREATE TABLE first PARTITION OF product FOR VALUES IN (1); INSERT INTO product VALUES (1, 'one', 7, 0)",
    );
    products().install(&stage.pool).await.unwrap();
    let (cache, follower) = stage.instance(&products()).await;
    let steps = [
        ("CREATE TABLE second PARTITION OF product FOR VALUES IN (2)", EVERYTHING),
        ("INSERT INTO second VALUES (2, 'two', 7, 0)", "2 two 7 all"),
        ("UPDATE product SET id = 2 WHERE id = 1", "1 one 2 7 all"),
        ("ALTER TABLE product DETACH PARTITION second", EVERYTHING),
        ("ALTER TABLE product ATTACH PARTITION second FOR VALUES IN (2)", EVERYTHING),
        ("ALTER TABLE product ALTER price TYPE int USING price + 1", EVERYTHING),
        ("ALTER TYPE state RENAME VALUE 'open' TO 'new'", EVERYTHING),
        ("ALTER TABLE product DROP state, ADD state state DEFAULT 'new'", EVERYTHING),
        ("TRUNCATE second", EVERYTHING),
        ("CREATE TABLE unrelated (id int)", ""),
    ];
    for (now, (step, expected)) in (1..).zip(steps) {
        warm(&[&cache]).await;
        stage.db.sql(step);
        follower.catch_up().await.unwrap();
        assert_eq!(reloaded(&cache, now).await, expected, "{step}");
    }
    stage.db.sql("ALTER TABLE second DISABLE TRIGGER USER");
    assert!(follower.catch_up().await.unwrap_err().to_string().contains("triggers are missing"));
    products().install(&stage.pool).await.unwrap();
    follower.catch_up().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn on_postgres_each_schema_has_its_own_outbox() {
    let stage = Stage::<Postgres>::new(Engine::Postgres).await;
    stage.db.sql("CREATE SCHEMA tenant; CREATE TABLE tenant.product AS SELECT * FROM product");
    let url = format!("{}?options=-csearch_path%3Dtenant,public", stage.db.url());
    let pool = sqlx::PgPool::connect(&url).await.unwrap();
    products().install(&stage.pool).await.unwrap();
    products().install(&pool).await.unwrap();
    let (public, public_follower) = stage.instance(&products()).await;
    let tenant =
        Cache::builder().redis(stage.redis.url()).namespace("tenant").build().await.unwrap();
    let tenant_follower = products().follow(&tenant, pool.clone()).await.unwrap();
    warm(&[&public, &tenant]).await;
    stage.db.sql("UPDATE product SET price = 1 WHERE id = 1; UPDATE tenant.product SET price = 1 WHERE id = 3");
    tenant_follower.catch_up().await.unwrap();
    assert_eq!(reloaded(&tenant, 1).await, "3 three 8 all");
    products().uninstall(&pool).await.unwrap();
    public_follower.catch_up().await.unwrap();
    assert_eq!(reloaded(&public, 1).await, "1 one 7 all");
}

#[tokio::test(flavor = "multi_thread")]
async fn on_mysql_cascades_are_seen() {
    let stage = Stage::<MySql>::new(Engine::MySql).await;
    stage.db.sql(
        "CREATE TABLE shop (id INTEGER PRIMARY KEY); INSERT INTO shop VALUES (1);
         CREATE TABLE category (id INTEGER PRIMARY KEY, name TEXT, shop_id INTEGER, FOREIGN KEY (shop_id) REFERENCES shop (id) ON DELETE CASCADE);
         INSERT INTO category VALUES (7, '', 1), (8, '', 1);
         ALTER TABLE product ADD FOREIGN KEY (category_id) REFERENCES category (id) ON DELETE CASCADE ON UPDATE CASCADE",
    );
    let outbox = Outbox::new().table("product", ["product:<id>", "category:<category_id>"]);
    outbox.install(&stage.pool).await.unwrap();
    let cache = connect(&stage.redis.url()).await;
    let follower = outbox.follow(&cache, stage.pool.clone()).await.unwrap();
    let steps = [
        ("UPDATE category SET name = 'new'", ""),
        ("UPDATE category SET id = 9 WHERE id = 8", "1 2 3 4 8"),
        ("DELETE FROM category WHERE id = 7", "1 2 3 4 7"),
        ("DELETE FROM shop", "1 2 3 4 7 8"),
    ];
    for (now, (step, expected)) in (1..).zip(steps) {
        warm(&[&cache]).await;
        stage.db.sql(step);
        follower.catch_up().await.unwrap();
        assert_eq!(reloaded(&cache, now).await, expected, "{step}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_follower_that_cannot_log_in_stops_the_cache() {
    let stage = Stage::<Postgres>::new(Engine::Postgres).await;
    products().install(&stage.pool).await.unwrap();
    let (cache, _follower) = stage.instance(&products()).await;
    warm(&[&cache]).await;
    stage.db.sql_as_root("ALTER USER app NOLOGIN");
    stage.db.sql_as_root(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'",
    );
    eventually("it stops serving", async || cache.scope(product(1, 1)).await == 1).await;
}
