//! Installing, changing and removing a mapping.

use cached_runtime::Cache;
use cached_sqlx::Outbox;
use futures_util::future::try_join_all;
use test_servers::Engine;

use crate::stage::{EVERYTHING, Stage, connect, eventually, product, products, reloaded, warm};

#[tokio::test(flavor = "multi_thread")]
async fn mysql_is_refused_where_a_truncation_would_go_unseen() {
    let stage = Stage::<sqlx::MySql>::new(Engine::MySql).await;
    stage.db.sql("CREATE TABLE old (id INTEGER) ENGINE = MyISAM; CREATE TABLE `pièce-s` (id INTEGER) PARTITION BY HASH (id) PARTITIONS 2");
    let error =
        products().table("old", ["all"]).install(&stage.pool).await.unwrap_err().to_string();
    assert!(error.contains("\"old\" must use InnoDB"), "{error}");

    // With nobody to call `catch_up`.
    let outbox = Outbox::new().table("pièce-s", ["product:<id>"]);
    outbox.install(&stage.pool).await.unwrap();
    let (cache, _follower) = stage.instance(&outbox).await;
    warm(&[&cache]).await;
    stage.db.sql("ALTER TABLE `pièce-s` TRUNCATE PARTITION p1");
    eventually("it is seen", async || cache.scope(product(1, 1)).await == 1).await;

    stage.db.sql_as_root("REVOKE PROCESS ON *.* FROM app");
    let pool = sqlx::MySqlPool::connect(&stage.db.url()).await.unwrap();
    assert!(products().install(&pool).await.unwrap_err().to_string().contains("GRANT PROCESS"));
    products().never_truncated().install(&pool).await.unwrap();
}

on_each_database! {
    async fn a_table_that_is_swapped_is_noticed_and_followed_again(stage) {
        products().install(&stage.pool).await.unwrap();
        let (cache, follower) = stage.instance(&products()).await;
        warm(&[&cache]).await;
        stage.db.sql("CREATE TABLE fresh AS SELECT * FROM product; ALTER TABLE product RENAME TO old; ALTER TABLE fresh RENAME TO product");
        assert!(follower.catch_up().await.unwrap_err().to_string().contains("triggers are missing"));
        products().install(&stage.pool).await.unwrap();
        follower.catch_up().await.unwrap();
        assert_eq!(reloaded(&cache, 1).await, EVERYTHING);
    }

    async fn it_is_installed_many_times_at_once_or_by_a_migration(stage) {
        let (outbox, cache) = (products(), connect(&stage.redis.url()).await);
        let refusal = async || outbox.follow(&cache, stage.pool.clone()).await.unwrap_err().to_string();
        outbox.uninstall(&stage.pool).await.unwrap();
        assert!(refusal().await.contains("triggers are missing"));
        try_join_all((0..8).map(|_| outbox.install(&stage.pool))).await.unwrap();
        stage.db.sql("UPDATE product SET price = 1 WHERE id = 1");
        assert_eq!(stage.logged(), 1);
        assert!(products().table("product", ["more:<price>"]).follow(&cache, stage.pool.clone()).await.is_err());

        outbox.uninstall(&stage.pool).await.unwrap();
        warm(&[&cache]).await;
        stage.db.sql("UPDATE product SET price = 2 WHERE id = 1");
        assert_eq!((stage.logged(), refusal().await.contains("triggers are missing")), (1, true));
        stage.db.script(&outbox.sql(&stage.pool).await.unwrap());
        let follower = outbox.follow(&cache, stage.pool.clone()).await.unwrap();
        assert_eq!(reloaded(&cache, 1).await, EVERYTHING, "a write in the gap is not lost");

        // As a migration tool runs it, and over what is there.
        let script = sqlx::AssertSqlSafe(outbox.sql(&stage.pool).await.unwrap());
        sqlx::raw_sql(script).execute(&stage.pool).await.unwrap();
        follower.catch_up().await.unwrap();
        warm(&[&cache]).await;
        outbox.install(&stage.pool).await.unwrap();
        stage.db.sql("UPDATE product SET price = price");
        follower.catch_up().await.unwrap();
        assert_eq!(reloaded(&cache, 2).await, "", "`install` finds nothing to change");
    }

    async fn a_mistake_is_named_and_changes_nothing(stage) {
        stage.db.sql(
            "CREATE TABLE scale (weight REAL); CREATE VIEW cheap AS SELECT * FROM product",
        );
        let mut mistakes = vec![
            ("prodcut", "p:<id>", "no table \"prodcut\"; the nearest is \"product\""),
            ("product", "p:<slgu>", "no column \"slgu\"; the nearest is \"slug\""),
            ("product", "p:<id", "is not a template"),
            ("scale", "p:<weight>", "cannot go into a key"),
            ("cheap", "p:<id>", "it is a view"),
        ];
        if stage.db.engine == Engine::Postgres {
            stage.db.sql("ALTER TABLE scale ADD marks integer[]");
            mistakes.push(("scale", "p:<marks>", "of type \"integer[]\", which cannot go into a key"));
        }
        for (table, template, cause) in mistakes {
            let error = products().table(table, [template]).install(&stage.pool).await.unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        assert!(sqlx::query("SELECT * FROM cached_changes").fetch_all(&stage.pool).await.is_err());

        let outbox = products().table("product", ["prodcut:<id>"]);
        outbox.install(&stage.pool).await.unwrap();
        let reports = stage.instance(&outbox).await.1.unmatched_templates();
        assert!(reports.len() == 1 && reports[0].contains("did you mean \"product:<id>\""), "{reports:?}");
    }

    async fn two_mappings_share_the_triggers_and_lose_nothing(stage) {
        let [old, new] = ["slug:<slug>", "product:<id>"].map(|template| Outbox::new().table("product", [template]));
        old.install(&stage.pool).await.unwrap();
        let (cache, old_follower) = stage.instance(&old).await;
        new.install(&stage.pool).await.unwrap();
        let (other, follower) = stage.instance(&new).await;
        old_follower.catch_up().await.unwrap();
        warm(&[&cache, &other]).await;
        old.install(&stage.pool).await.unwrap();
        stage.db.sql("UPDATE product SET price = 1 WHERE id = 1");
        follower.catch_up().await.unwrap();
        old_follower.catch_up().await.unwrap();
        eventually("its notice is here", async || cache.scope(product(1, 1)).await == 1).await;
        assert_eq!((reloaded(&cache, 1).await, stage.logged()), ("1 one".into(), 1));
    }
}

#[tokio::test]
async fn a_sqlite_database_in_memory_can_be_followed() {
    let options = sqlx::sqlite::SqliteConnectOptions::new().filename(":memory:");
    let pool = sqlx::pool::PoolOptions::<sqlx::Sqlite>::new()
        .max_connections(1)
        .connect_with(options)
        .await
        .unwrap();
    sqlx::raw_sql("CREATE TABLE product (id INTEGER PRIMARY KEY) WITHOUT ROWID")
        .execute(&pool)
        .await
        .unwrap();
    let outbox = Outbox::new().table("product", ["product:<id>"]);
    outbox.install(&pool).await.unwrap();
    let cache = Cache::builder().build().await.unwrap();
    let follower = outbox.follow(&cache, pool.clone()).await.unwrap();
    warm(&[&cache]).await;
    sqlx::raw_sql("INSERT INTO product VALUES (2); UPDATE product SET id = 3")
        .execute(&pool)
        .await
        .unwrap();
    follower.catch_up().await.unwrap();
    assert_eq!(reloaded(&cache, 1).await, "2 3");
}
