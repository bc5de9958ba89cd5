//! What each kind of write invalidates.

use cached_runtime::{hashed, key, two_level_cached};
use cached_sqlx::Outbox;
use test_servers::{Engine, Proxy, Traffic};
use uuid::Uuid;

use crate::stage::{EVERYTHING, Stage, connect, product, products, reloaded, warm};

#[two_level_cached(key = "k:<n>:<text>:<id>:<flag>:<day>", l1_ttl = "1h", l2_ttl = "1h", skip(now))]
async fn typed(n: i64, text: Option<&str>, id: Uuid, flag: bool, day: &str, now: u64) -> u64 {
    now
}

#[two_level_cached(key = "session:<token>", l1_ttl = "1h", l2_ttl = "1h", with(token = hashed(token)), skip(now))]
async fn session(token: &str, now: u64) -> u64 {
    now
}

#[tokio::test(flavor = "multi_thread")]
async fn sqlite_sees_what_replace_deletes_and_survives_bytes_that_are_not_text() {
    let stage = Stage::<sqlx::Sqlite>::new(Engine::Sqlite).await;
    stage.db.sql(
        "CREATE TABLE t (id INTEGER, slug TEXT NOT NULL DEFAULT 'one' UNIQUE); INSERT INTO t VALUES (1, 'one'), (2, 'two');
         CREATE TABLE u (id INTEGER); CREATE UNIQUE INDEX live ON u (id) WHERE id > 0",
    );
    let partial = Outbox::new().table("u", ["all"]);
    assert!(partial.install(&stage.pool).await.unwrap_err().to_string().contains("is partial"));
    stage.db.sql("CREATE INDEX whole ON u (id)");
    let outbox = partial.table("t", ["product:<id>", "slug:<slug>"]);
    outbox.install(&stage.pool).await.unwrap();
    let (cache, follower) = stage.instance(&outbox).await;
    warm(&[&cache]).await;
    stage.db.sql(
        "INSERT INTO t VALUES (3, CAST(x'e9' AS TEXT)); REPLACE INTO t VALUES (9, NULL);
         REPLACE INTO t (rowid, id, slug) VALUES (2, 9, 'x'); INSERT INTO u VALUES (1)",
    );
    follower.catch_up().await.unwrap();
    assert_eq!(reloaded(&cache, 1).await, "1 one 2 two 3 all");
}

#[tokio::test(flavor = "multi_thread")]
async fn on_mysql_a_bulk_update_that_waits_does_not_lock_the_outbox() {
    let stage = Stage::<sqlx::MySql>::new(Engine::MySql).await;
    products().install(&stage.pool).await.unwrap();
    let (mut first, update) =
        (stage.pool.begin().await.unwrap(), "UPDATE product SET price = price + 1 WHERE id = 3");
    sqlx::query(update).execute(&mut *first).await.unwrap();
    let again = async {
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
        sqlx::query(update).execute(&mut *first).await?;
        first.commit().await
    };
    tokio::try_join!(sqlx::query("UPDATE product SET price = 5").execute(&stage.pool), again)
        .unwrap();
}

on_each_database! {
    async fn writes_from_the_command_line_reach_every_instance(stage) {
        let engine = stage.db.engine;
        if engine != Engine::MySql {
            stage.db.sql(
                "DROP TABLE product; CREATE TABLE category (id INTEGER PRIMARY KEY); INSERT INTO category VALUES (7), (8);
                 CREATE TABLE product (id INTEGER PRIMARY KEY, slug TEXT UNIQUE, category_id INTEGER REFERENCES category ON DELETE CASCADE, price INTEGER);
                 INSERT INTO product VALUES (1, 'one', 7, 0), (2, 'two', 7, 0), (3, 'three', 8, 0)",
            );
        }
        products().install(&stage.pool).await.unwrap();
        let instances = [stage.instance(&products()).await, stage.instance(&products()).await];
        let upsert = match engine {
            Engine::MySql => "INSERT INTO product VALUES (1, 'x', 8, 0) ON DUPLICATE KEY UPDATE price = 5",
            _ => "INSERT INTO product VALUES (1, 'x', 8, 0) ON CONFLICT (id) DO UPDATE SET price = 5",
        };
        let mut writes = vec![
            ("BEGIN; DELETE FROM product; ROLLBACK", ""),
            ("INSERT INTO product VALUES (4, 'new', 8, 0)", "4 new 8 all"),
            ("DELETE FROM product WHERE id = 4", "4 new 8 all"),
            ("UPDATE product SET slug = 'new', category_id = 7 WHERE id = 3", "3 three new 7 8 all"),
            ("UPDATE product SET price = 1 WHERE id < 3", "1 one 2 two 7 all"),
            (upsert, "1 one 7 all"),
        ];
        let replace = ("REPLACE INTO product VALUES (4, 'two', 8, 0)", "2 two 4 7 8 all");
        let cascade = "DELETE FROM category WHERE id = 7";
        writes.extend(match engine {
            Engine::Postgres => vec![(cascade, "1 one 2 two 3 new 7 all"), ("TRUNCATE product", EVERYTHING)],
            Engine::MySql => vec![
replace,
("TRUNCATE product; INSERT INTO product VALUES (1, 'one', 7, 0)", EVERYTHING),
("TRUNCATE product", EVERYTHING),
],
            Engine::Sqlite => vec![replace, (cascade, "1 one 3 new 7 all"), ("DELETE FROM product", "two 4 8 all")],
        });
        for (now, (write, expected)) in (1..).zip(writes) {
            warm(&instances.each_ref().map(|instance| &instance.0)).await;
            stage.db.sql(write);
            for (cache, follower) in &instances {
                follower.catch_up().await.unwrap();
                assert_eq!(reloaded(cache, now).await, expected, "{write}");
            }
        }
        assert_eq!(instances[1].1.status().await.unwrap().backlog, 0);
    }

    async fn keys_are_rendered_as_readers_render_them(stage) {
        let (id, text) = (Uuid::from_u128(0xabcd << 100 | 7), format!("a:b 100%,{{é}}'😀\" {}", "x".repeat(40)));
        let (id_type, id_value) = match stage.db.engine {
            Engine::Postgres => ("UUID", format!("'{id}'")),
            Engine::MySql => ("BINARY(16)", format!("x'{}'", id.simple())),
            Engine::Sqlite => ("BLOB", format!("x'{}'", id.simple())),
        };
        stage.db.sql(&format!(r#"CREATE TABLE "odd ""name`; --" ("select" BIGINT, "a b?" TEXT, id {id_type}, flag BOOLEAN, day DATE)"#));
        let outbox = Outbox::new().table("odd \"name`; --", ["k:<select>:<a b?>:<id>:<flag>:<day>"]).computed(
            "odd \"name`; --",
            "session:<a b?>",
            |row| {
                let token = hashed(row.get("a b?").unwrap_or_default());
                key!("session:<token>")
            },
        );
        outbox.install(&stage.pool).await.unwrap();
        let (cache, follower) = stage.instance(&outbox).await;
        cache.shutdown().await.unwrap();
        let long = text.repeat(3);
        let rows = [(i64::MIN, Some(&*text), true), (i64::MAX, Some(&*long), false), (0, None, true), (1, Some("[1]"), false)];
        let read = async |now| {
            let mut seen = vec![session(&text, now).await, session("untouched", now).await + 1];
            for (n, text, flag) in rows {
                seen.push(typed(n, text, id, flag, "2024-02-29", now).await);
            }
            seen
        };
        cache.scope(read(0)).await;
        for (n, text, flag) in rows {
            let text = text.map_or("NULL".into(), |text| format!("'{}'", text.replace('\'', "''")));
            stage.db.sql(&format!(r#"INSERT INTO "odd ""name`; --" VALUES ({n}, {text}, {id_value}, {flag}, '2024-02-29')"#));
        }
        follower.catch_up().await.unwrap();
        assert_eq!(cache.scope(read(1)).await, [1; 6]);
    }

    async fn a_late_commit_is_not_skipped(stage) {
        products().install(&stage.pool).await.unwrap();
        let (cache, follower) = stage.instance(&products()).await;
        warm(&[&cache]).await;
        let mut slow = stage.pool.begin().await.unwrap();
        sqlx::query("UPDATE product SET price = 1 WHERE id = 1").execute(&mut *slow).await.unwrap();
        // SQLite has one writer at a time.
        if stage.db.engine != Engine::Sqlite {
            stage.db.sql("UPDATE product SET price = 1 WHERE id = 3");
            follower.catch_up().await.unwrap();
            assert_eq!(reloaded(&cache, 1).await, "3 three 8 all");
        }
        assert_eq!(cache.scope(product(1, 1)).await, 0);
        slow.commit().await.unwrap();
        follower.catch_up().await.unwrap();
        assert_eq!(cache.scope(product(1, 2)).await, 2);
    }

    async fn catching_up_needs_no_notice_of_what_another_has_delivered(stage) {
        products().install(&stage.pool).await.unwrap();
        let (first, holder) = stage.instance(&products().again_after(std::time::Duration::ZERO)).await;
        let proxy = Proxy::to(&stage.redis);
        let cache = connect(&proxy.url()).await;
        let follower = products().poll_every(std::time::Duration::from_secs(5)).follow(&cache, stage.pool.clone()).await.unwrap();
        warm(&[&first, &cache]).await;
        proxy.hold(Traffic::Notices);
        stage.db.sql("UPDATE product SET price = 1 WHERE id = 1");
        holder.catch_up().await.unwrap();
        assert_eq!(first.scope(product(1, 1)).await, 1);
        first.inspect("waits for the fill").await;
        follower.catch_up().await.unwrap();
        assert_eq!(cache.scope(product(1, 2)).await, 1, "it drops its own copy, and leaves the new one in Redis");
    }
}
