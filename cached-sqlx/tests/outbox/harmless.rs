//! A statement that works without the outbox works with it, and nobody gains a right.

use std::time::{Duration, Instant};

use cached_sqlx::Outbox;
use sqlx::{MySql, Postgres, Sqlite};
use test_servers::Engine;
use tokio::time::sleep;

use crate::stage::{EVERYTHING, Stage, eventually, products, reloaded, warm};

on_each_database! {
    async fn a_writer_reads_its_own_new_id(stage) {
        let (key, last) = match stage.db.engine {
            Engine::Postgres => ("SERIAL PRIMARY KEY", "lastval()"),
            Engine::MySql => ("INTEGER AUTO_INCREMENT PRIMARY KEY", "LAST_INSERT_ID()"),
            Engine::Sqlite => ("INTEGER PRIMARY KEY", "last_insert_rowid()"),
        };
        stage.db.sql(&format!("CREATE TABLE item (id {key}, n INTEGER)"));
        products().table("item", ["item:<id>"]).install(&stage.pool).await.unwrap();
        stage.db.sql("UPDATE product SET price = 1");
        assert_eq!(stage.db.sql(&format!("INSERT INTO item (n) VALUES (5); SELECT {last}")), "1");
    }

    async fn writes_outlive_changes_of_their_columns(stage) {
        products().install(&stage.pool).await.unwrap();
        let (cache, follower) = stage.instance(&products()).await;
        // It has run the trigger before each change.
        let mut open = stage.pool.acquire().await.unwrap();
        let mut write = async || {
            sqlx::raw_sql("UPDATE product SET price = price + 1 WHERE id = 1").execute(&mut *open).await.unwrap();
        };
        write().await;
        match stage.db.engine {
            Engine::Postgres => stage.db.sql("ALTER TABLE product ALTER id TYPE bigint, ADD note TEXT, ADD spare TEXT"),
            Engine::MySql => stage.db.sql("ALTER TABLE product MODIFY id BIGINT, ADD note TEXT, ADD spare TEXT"),
            Engine::Sqlite => stage.db.sql("ALTER TABLE product ADD note TEXT; ALTER TABLE product ADD spare TEXT"),
        };
        write().await;
        follower.catch_up().await.unwrap();
        warm(&[&cache]).await;
        stage.db.sql("UPDATE product SET note = 'unknown to the trigger' WHERE id = 2");
        follower.catch_up().await.unwrap();
        assert_eq!(reloaded(&cache, 1).await, "2 two 7 all");

        products().install(&stage.pool).await.unwrap();
        stage.db.sql("ALTER TABLE product DROP COLUMN spare");
        write().await;
        follower.catch_up().await.unwrap();
        warm(&[&cache]).await;
        stage.db.sql("UPDATE product SET price = 9 WHERE id = 3");
        follower.catch_up().await.unwrap();
        assert!(reloaded(&cache, 2).await.contains("3 three"));

        stage.db.sql("ALTER TABLE product RENAME COLUMN slug TO handle; ALTER TABLE product DROP COLUMN category_id");
        write().await;
        stage.db.sql("INSERT INTO product (id, handle) VALUES (4, 'new'); DELETE FROM product WHERE id = 4");
        assert!(follower.status().await.unwrap().problem.unwrap().contains("no column \"slug\""));
        assert!(follower.catch_up().await.is_err());
        assert_eq!(reloaded(&cache, 3).await, EVERYTHING);
        assert_eq!(reloaded(&cache, 4).await, EVERYTHING);
    }

    async fn install_mends_a_log_that_was_dropped(stage) {
        products().install(&stage.pool).await.unwrap();
        let (cache, follower) = stage.instance(&products()).await;
        warm(&[&cache]).await;
        stage.db.sql("DROP TABLE cached_changes");
        let write = sqlx::raw_sql("UPDATE product SET price = 1").execute(&stage.pool).await;
        // A trigger on SQLite can neither catch an error nor skip a table.
        assert_eq!(write.is_ok(), stage.db.engine != Engine::Sqlite, "{write:?}");
        assert!(follower.status().await.unwrap().problem.unwrap().contains("\"cached_changes\" is missing"));
        products().install(&stage.pool).await.unwrap();
        follower.catch_up().await.unwrap();
        assert_eq!(reloaded(&cache, 1).await, EVERYTHING);
        warm(&[&cache]).await;
        stage.db.sql("UPDATE product SET price = 2 WHERE id = 1");
        follower.catch_up().await.unwrap();
        assert_eq!(reloaded(&cache, 2).await, "1 one 7 all");
    }

    async fn install_gives_way_to_an_open_transaction(stage) {
        stage.db.sql("CREATE TABLE item (id INTEGER PRIMARY KEY)");
        let outbox = products().table("item", ["item:<id>"]);
        let mut order = stage.pool.begin().await.unwrap();
        sqlx::raw_sql("UPDATE product SET price = 1 WHERE id = 1").execute(&mut *order).await.unwrap();
        let others = async {
            let started = Instant::now();
            let mut slowest = Duration::ZERO;
            while started.elapsed() < Duration::from_secs(3) {
                let asked = Instant::now();
                sqlx::raw_sql("SELECT * FROM product").fetch_all(&stage.pool).await.unwrap();
                if stage.db.engine != Engine::Sqlite {
                    sqlx::raw_sql("UPDATE product SET price = price WHERE id = 0").execute(&stage.pool).await.unwrap();
                }
                slowest = slowest.max(asked.elapsed());
                sleep(Duration::from_millis(20)).await;
            }
            sqlx::raw_sql("INSERT INTO item VALUES (1)").execute(&mut *order).await.unwrap();
            order.commit().await.unwrap();
            slowest
        };
        let both = async { tokio::join!(outbox.install(&stage.pool), others) };
        let (installed, slowest) = tokio::time::timeout(Duration::from_secs(40), both).await.expect("they wait for each other");
        installed.unwrap();
        // Half a second, and room for a busy machine.
        assert!(slowest < Duration::from_millis(950), "{slowest:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn on_sqlite_a_follower_fails_no_transaction() {
    let stage = Stage::<Sqlite>::new(Engine::Sqlite).await;
    products().install(&stage.pool).await.unwrap();
    let _instance = stage.instance(&products()).await;
    for _ in 0..200 {
        let mut transaction = stage.pool.begin().await.unwrap();
        sqlx::raw_sql("SELECT * FROM product").fetch_all(&mut *transaction).await.unwrap();
        sleep(Duration::from_millis(3)).await;
        sqlx::raw_sql("UPDATE product SET price = price + 1")
            .execute(&mut *transaction)
            .await
            .unwrap();
        transaction.commit().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn on_mysql_a_dropped_installer_is_named_and_replaced() {
    let stage = Stage::<MySql>::new(Engine::MySql).await;
    stage
        .db
        .sql_as_root("CREATE USER gone; GRANT ALL ON app.* TO gone; GRANT PROCESS ON *.* TO gone");
    let gone = sqlx::MySqlPool::connect(&stage.db.url().replace("app@", "gone@")).await.unwrap();
    products().install(&gone).await.unwrap();
    gone.close().await;
    let (_cache, follower) = stage.instance(&products()).await;
    stage.db.sql_as_root("DROP USER gone");
    assert!(follower.status().await.unwrap().problem.unwrap().contains("has been dropped"));
    products().install(&stage.pool).await.unwrap();
    stage.db.sql("UPDATE product SET price = 1");
    follower.catch_up().await.unwrap();
    assert_eq!(follower.status().await.unwrap().problem, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn postgres_can_still_be_replicated_whole() {
    let stage = Stage::<Postgres>::new(Engine::Postgres).await;
    products().install(&stage.pool).await.unwrap();
    stage.db.sql_as_root("ALTER USER app SUPERUSER");
    stage.db.sql("CREATE PUBLICATION everything FOR ALL TABLES");
    assert_eq!(stage.db.sql("SELECT tablename FROM pg_publication_tables"), "product");
    stage.db.sql("UPDATE product SET price = 1");
    stage.db.sql("SELECT cached_changes_prune('0', 1); SELECT cached_changes_prune('-1 hour', 1)");
}

#[tokio::test(flavor = "multi_thread")]
async fn postgres_grants_nothing_and_a_writer_needs_nothing() {
    let stage = Stage::<Postgres>::new(Engine::Postgres).await;
    stage.db.sql_as_root("CREATE USER visitor; GRANT visitor TO app");
    stage.db.sql(
        "GRANT ALL ON product TO visitor;
         ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO visitor; ALTER DEFAULT PRIVILEGES GRANT ALL ON FUNCTIONS TO visitor",
    );
    products().install(&stage.pool).await.unwrap();
    let open = "SELECT proname::text FROM pg_proc WHERE proname LIKE 'cached%' AND (has_function_privilege('visitor', oid, 'execute') \
                OR NOT 'search_path=pg_catalog, pg_temp' = ANY (proconfig)) UNION ALL SELECT relname FROM pg_class \
                WHERE relname LIKE 'cached%' AND relkind = 'r' AND has_table_privilege('visitor', oid, 'select, insert, delete')";
    assert_eq!(stage.db.sql(open), "");
    stage.db.sql("SET ROLE visitor; UPDATE product SET price = 1");
    assert_eq!(stage.logged(), 3);
    // As after a restore without privileges.
    stage.db.sql("GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA public TO PUBLIC");
    products().install(&stage.pool).await.unwrap();
    assert_eq!(stage.db.sql(open), "");
}

/// With the grants that the manual lists, and no others.
macro_rules! follows_with_least_rights {
    ($name:ident, $engine:ident, $as_root:literal, $as_owner:literal) => {
        #[tokio::test(flavor = "multi_thread")]
        async fn $name() {
            let mut stage = Stage::<$engine>::new(Engine::$engine).await;
            products().install(&stage.pool).await.unwrap();
            stage.db.sql_as_root($as_root);
            stage.db.sql($as_owner);
            stage.pool =
                sqlx::Pool::connect(&stage.db.url().replace("app@", "follower@")).await.unwrap();
            products().install(&stage.pool).await.unwrap();
            let (cache, follower) =
                stage.instance(&Outbox::new().table("product", ["product:<id>"])).await;
            warm(&[&cache]).await;
            stage.db.sql("UPDATE product SET price = 1 WHERE id = 1");
            eventually("it is seen", async || reloaded(&cache, 1).await == "1").await;
            assert_eq!(follower.status().await.unwrap().problem, None);
        }
    };
}

follows_with_least_rights!(
    postgres_is_followed_with_the_listed_grants,
    Postgres,
    "CREATE USER follower",
    "GRANT SELECT ON cached_changes, cached_changes_state TO follower; GRANT EXECUTE ON FUNCTION cached_changes_prune TO follower"
);
follows_with_least_rights!(
    mysql_is_followed_with_the_listed_grants,
    MySql,
    "CREATE USER follower; GRANT SELECT, TRIGGER ON app.* TO follower; GRANT PROCESS ON *.* TO follower;
     GRANT EXECUTE ON PROCEDURE app.cached_changes_prune TO follower",
    "DO 0"
);

#[tokio::test(flavor = "multi_thread")]
async fn on_mysql_a_long_bulk_write_holds_up_no_other_table() {
    let stage = Stage::<MySql>::new(Engine::MySql).await;
    let rows = "WITH RECURSIVE d (id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM d WHERE id < 600) SELECT id, 0 AS n FROM d";
    stage.db.sql(&format!("CREATE TABLE a AS {rows}; CREATE TABLE b AS {rows}"));
    Outbox::new().table("a", ["a:<id>"]).table("b", ["b:<id>"]).install(&stage.pool).await.unwrap();
    let mut open = stage.pool.begin().await.unwrap();
    sqlx::raw_sql("UPDATE a SET n = 1").execute(&mut *open).await.unwrap();
    stage.db.sql("SET innodb_lock_wait_timeout = 1; UPDATE b SET n = 1");
    assert_eq!(stage.logged(), 600);
}

#[tokio::test(flavor = "multi_thread")]
async fn on_mysql_a_table_that_is_never_idle_gets_its_triggers() {
    let stage = Stage::<MySql>::new(Engine::MySql).await;
    let write = async |id: u64| {
        sleep(Duration::from_millis(20 * id)).await;
        let sql = format!(
            "BEGIN; UPDATE product SET price = price + 1 WHERE id = {id}; DO SLEEP(0.06); COMMIT"
        );
        loop {
            sqlx::raw_sql(sqlx::AssertSqlSafe(&*sql)).execute(&stage.pool).await.unwrap();
        }
    };
    let installing = async {
        sleep(Duration::from_millis(300)).await;
        products().install(&stage.pool).await.unwrap();
    };
    tokio::select! {
        () = installing => {}
        _ = futures_util::future::join_all([1, 2, 3].map(write)) => {}
    }
    eventually("writes are logged", async || {
        stage.db.sql("UPDATE product SET price = 0 WHERE id = 1");
        stage.logged() > 0
    })
    .await;
}
