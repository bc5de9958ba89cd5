//! What cannot be known is returned uncached, with its cause.

use cached_runtime::two_level_cached;
use cached_sqlx::Outbox;
use test_servers::Engine;

use super::{SHOP, all_tables, has_loaded, watch};
use crate::stage::{connect, product, slug};

#[two_level_cached(key = "outer", l1_ttl = "1h", l2_ttl = "1h", skip(inner))]
async fn outer(inner: impl Future<Output = bool>) -> bool {
    inner.await
}

on_each_database! {
    async fn each_doubt_is_named(stage) {
        stage.db.sql(SHOP);
        let mut doubts = vec![
            ("SELECT * FROM stock", "\"stock\" has no triggers"),
            ("SELECT id, CURRENT_TIMESTAMP FROM product", "changes with no write"),
            ("UPDATE brand SET name = name", "writes or locks"),
            ("SELECT 1; SELECT 2", "several statements"),
        ];
        match stage.db.engine {
            Engine::Postgres => {
                stage.db.sql(
                    "ALTER TABLE review ENABLE ROW LEVEL SECURITY;
                     CREATE FUNCTION upper(product) RETURNS bigint IMMUTABLE AS 'SELECT count(*) FROM stock' LANGUAGE sql;
                     CREATE FUNCTION near(int, int) RETURNS bool AS 'SELECT count(*) > 0 FROM stock' LANGUAGE sql;
                     CREATE OPERATOR <#> (FUNCTION = near, LEFTARG = int, RIGHTARG = int)",
                );
                doubts.extend([
                    ("SELECT * FROM review", "row-level security"),
                    ("SELECT upper(p) FROM product p", "calls `upper`"),
                    ("SELECT (p).upper FROM product p", "calls `upper`"),
                    ("SELECT id <#> 2 FROM product", "calls `<#>`"),
                    ("SELECT 'today 10:00'::timestamp", "changes with no write"),
                    ("SELECT * FROM product FOR UPDATE", "writes or locks"),
                    ("WITH gone AS (DELETE FROM stock RETURNING 1) SELECT * FROM gone", "writes or locks"),
                    ("SELECT * FROM pg_class", "does not know pg_class"),
                ]);
            }
            Engine::MySql => {
                stage.db.sql("CREATE FUNCTION total() RETURNS INTEGER READS SQL DATA RETURN (SELECT count(*) FROM stock)");
                doubts.extend([
                    ("SELECT total()", "calls `total`"),
                    ("SELECT id FROM product WHERE id = @id", "changes with no write"),
                    ("SELECT id FROM product /*! JOIN stock */", "a comment that MySQL runs"),
                    ("SELECT id FROM product LOCK IN SHARE MODE", "its statement"),
                ]);
            }
            Engine::Sqlite => doubts.extend([
                ("SELECT date('now')", "changes with no write"),
                ("SELECT rowid FROM product", "no declared column"),
                ("SELECT oid FROM product", "no declared column"),
                ("SELECT unixepoch('subsec')", "changes with no write"),
                ("SELECT * FROM pragma_table_info('product')", "calls `pragma_table_info`"),
            ]),
        }
        let (cache, db) = watch(&stage, &Outbox::new().tables(["product", "brand", "review"])).await;
        let causes = || db.report().functions.remove("statement:<name>").unwrap_or_default().uncached;
        for (sql, cause) in doubts {
            let count = || causes().iter().filter(|(text, _)| text.contains(cause)).map(|(_, count)| count).sum::<u64>();
            let before = count();
            for _ in 0..2 {
                let query = async || drop(sqlx::raw_sql(sql).fetch_all(&db).await.unwrap());
                assert!(cache.scope(outer(has_loaded(&cache, sql, query))).await, "{sql}");
            }
            assert_eq!(count(), before + 2, "{sql}: {:?}", causes());
        }

        let other = connect(&stage.redis.url()).await;
        for _ in 0..2 {
            assert!(has_loaded(&cache, "begins", async || db.begin().await.unwrap().rollback().await.unwrap()).await);
            assert!(has_loaded(&other, "other", async || drop(sqlx::query("SELECT * FROM brand").fetch_all(&db).await)).await);
        }
    }

    async fn a_new_table_is_uncached_until_install_and_a_new_column_is_never_stale(stage) {
        let (cache, db) = watch(&stage, &all_tables()).await;
        let loaded = async |sql: &'static str| {
            has_loaded(&cache, sql, async || drop(sqlx::query(sql).persistent(false).fetch_all(&db).await.unwrap())).await
        };
        sqlx::raw_sql("CREATE TABLE note (id INTEGER PRIMARY KEY); ALTER TABLE product ADD colour INTEGER").execute(&db).await.unwrap();
        let [notes, colours] = ["SELECT * FROM note", "SELECT colour FROM product"];
        assert_eq!([loaded(notes).await, loaded(notes).await, loaded(colours).await], [true; 3]);
        sqlx::query("UPDATE product SET colour = 1").execute(&db).await.unwrap();
        assert!(loaded(colours).await);

        all_tables().install(&stage.pool).await.unwrap();
        db.catch_up().await.unwrap();
        assert_eq!([loaded(notes).await, loaded(notes).await], [true, false]);
        all_tables().uninstall(&stage.pool).await.unwrap();
        db.catch_up().await.unwrap();
        assert_eq!([loaded(notes).await, loaded(notes).await], [true, true]);
    }

    async fn templates_work_beside_it_and_other_readers_are_listed(stage) {
        let (cache, db) = watch(&stage, &all_tables().table("product", ["product:<id>"])).await;
        cache.scope(async { (product(1, 0).await, slug("one", 0).await) }).await;
        sqlx::query("UPDATE product SET price = 1").execute(&db).await.unwrap();
        assert_eq!(cache.scope(product(1, 1)).await, 1);
        assert_eq!(db.report().unwatched, ["slug:<slug>"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn on_postgres_a_bound_now_and_a_changed_search_path_are_not_cached() {
    let stage = crate::stage::Stage::<sqlx::Postgres>::new(Engine::Postgres).await;
    let (cache, db) = watch(&stage, &all_tables()).await;
    let is_cached = async |day: &str| {
        let query = async || {
            drop(
                sqlx::query("SELECT $1::date FROM product").bind(day).fetch_all(&db).await.unwrap(),
            )
        };
        has_loaded(&cache, day, &query).await && !has_loaded(&cache, day, &query).await
    };
    assert_eq!([is_cached("2024-02-29").await, is_cached("now").await], [true, false]);
    sqlx::raw_sql("SET search_path = tenant, public").execute(&db).await.unwrap();
    assert!(!is_cached("2024-03-01").await);
}
