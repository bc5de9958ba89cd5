//! What invalidates nothing, and what keeps the log small.

use std::time::Duration;

use sqlx::{MySql, Postgres};
use test_servers::Engine;
use tokio::time::sleep;

use crate::stage::{EVERYTHING, Stage, eventually, product, products, reloaded, warm};

/// Inserts a thousand products from this id on.
fn thousand(first: u32) -> String {
    format!(
        "INSERT INTO product (id) WITH RECURSIVE d (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM d WHERE n < 999) \
         SELECT {first} + n FROM d"
    )
}

/// Makes it as if all that is in the log had been written an hour ago.
fn age<DB: cached_sqlx::Database>(stage: &Stage<DB>) {
    stage.db.sql(match stage.db.engine {
        Engine::Postgres => "UPDATE cached_changes_state SET next = pg_current_snapshot(), due = now() - interval '1 hour'",
        _ => "UPDATE cached_changes SET made = made - 3600000 WHERE id > 1",
    });
}

on_each_database! {
    async fn an_update_of_nothing_or_of_an_ignored_column_invalidates_nothing(stage) {
        stage.db.sql("ALTER TABLE product ADD downloads INTEGER; ALTER TABLE product ADD name VARCHAR(9) DEFAULT 'a'");
        let outbox = products().ignore("product", ["downloads"]);
        outbox.install(&stage.pool).await.unwrap();
        let (cache, follower) = stage.instance(&outbox).await;
        let steps = [
            ("UPDATE product SET price = price", ""),
            ("UPDATE product SET downloads = 1", ""),
            ("UPDATE product SET downloads = 2, price = 1 WHERE id = 3", "3 three 8 all"),
            ("UPDATE product SET name = 'A' WHERE id = 1", "1 one 7 all"),
        ];
        for (now, (step, expected)) in (1..).zip(steps) {
            warm(&[&cache]).await;
            stage.db.sql(step);
            follower.catch_up().await.unwrap();
            assert_eq!(reloaded(&cache, now).await, expected, "{step}");
        }
    }

    async fn with_no_follower_the_log_is_pruned_and_a_late_one_starts_afresh(stage) {
        products().install(&stage.pool).await.unwrap();
        if stage.db.engine != Engine::Postgres {
            stage.db.sql("UPDATE cached_changes SET made = made - 3600000");
        }
        let (cache, follower) = stage.instance(&products()).await;
        follower.catch_up().await.unwrap();
        warm(&[&cache]).await;
        drop((cache, follower));
        for round in 1..=12 {
            stage.db.sql(&thousand(1_000 * round));
            age(&stage);
        }
        if stage.db.engine == Engine::MySql {
            stage.db.sql_as_root("SET GLOBAL event_scheduler = ON; ALTER EVENT app.cached_changes_prune ON SCHEDULE EVERY 1 SECOND");
        }
        eventually("half of the rows are gone", async || stage.logged() < 6_000).await;
        let (cache, _follower) = stage.instance(&products()).await;
        assert_eq!(reloaded(&cache, 1).await, EVERYTHING);
    }

    async fn a_bulk_write_invalidates_only_its_own_rows(stage) {
        let outbox = cached_sqlx::Outbox::new().table("product", ["product:<id>"]);
        outbox.install(&stage.pool).await.unwrap();
        let (cache, follower) = stage.instance(&outbox).await;
        warm(&[&cache]).await;
        let ids = [1_000, 6_500, 12_999];
        for id in ids {
            cache.scope(product(id, 0)).await;
        }
        let inserts = Vec::from_iter((1..=12).map(|round| thousand(1_000 * round)));
        stage.db.sql(&format!("BEGIN; {}; COMMIT", inserts.join("; ")));
        follower.catch_up().await.unwrap();
        for id in ids {
            assert_eq!(cache.scope(product(id, 1)).await, 1);
        }
        assert_eq!(reloaded(&cache, 1).await, "");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn on_postgres_an_idle_follower_writes_nothing_and_rereads_nothing() {
    let stage = Stage::<Postgres>::new(Engine::Postgres).await;
    stage.db.sql_as_root("ALTER SYSTEM SET autovacuum = off");
    stage.db.sql_as_root("SELECT pg_reload_conf()");
    products().install(&stage.pool).await.unwrap();
    let (cache, follower) = stage.instance(&products()).await;
    let mut backup = stage.pool.begin().await.unwrap();
    sqlx::raw_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()")
        .execute(&mut *backup)
        .await
        .unwrap();
    stage.db.sql(&thousand(1_000));
    follower.catch_up().await.unwrap();
    warm(&[&cache]).await;
    sleep(Duration::from_secs(3)).await;
    let counts = "SELECT pg_snapshot_xmax(pg_current_snapshot()), seq_tup_read + idx_tup_fetch \
                  FROM pg_stat_user_tables WHERE relname = 'cached_changes'";
    let before = stage.db.sql(counts);
    sleep(Duration::from_secs(9)).await;
    assert_eq!(stage.db.sql(counts), before);

    backup.commit().await.unwrap();
    follower.catch_up().await.unwrap();
    stage.db.sql("UPDATE cached_changes_state SET next = pruned, due = now()");
    let snapshot = stage.db.sql("SELECT pg_current_snapshot()");
    follower.catch_up().await.unwrap();
    stage.db.sql(&format!("UPDATE cached_changes_state SET next = '{snapshot}', due = now()"));
    eventually("it has pruned", async || stage.logged() == 0).await;
    follower.catch_up().await.unwrap();
    assert_eq!(reloaded(&cache, 1).await, "", "pruning what it has read costs nothing");
}

#[tokio::test(flavor = "multi_thread")]
async fn on_mysql_a_gap_stays_open_while_its_transaction_does() {
    let stage = Stage::<MySql>::new(Engine::MySql).await;
    products().install(&stage.pool).await.unwrap();
    let mut slow = stage.pool.begin().await.unwrap();
    sqlx::raw_sql("UPDATE product SET price = 1 WHERE id = 1").execute(&mut *slow).await.unwrap();
    stage.db.sql("UPDATE product SET price = 1 WHERE id = 3; BEGIN; DELETE FROM product WHERE id = 2; ROLLBACK");
    stage.db.sql(&thousand(1_000));
    stage.db.sql("UPDATE cached_changes SET made = made - 400000 WHERE id = 1; UPDATE cached_changes SET made = made - 400000 WHERE id > 4");
    let (cache, follower) = stage.instance(&products()).await;
    warm(&[&cache]).await;
    sleep(Duration::from_secs(7)).await;
    slow.commit().await.unwrap();
    follower.catch_up().await.unwrap();
    assert_eq!(reloaded(&cache, 1).await, "1 one 7 all");

    stage.db.sql("UPDATE cached_changes SET made = made - 400000 WHERE id < 4");
    warm(&[&cache]).await;
    eventually("it has pruned", async || stage.logged() < 300).await;
    follower.catch_up().await.unwrap();
    assert_eq!(reloaded(&cache, 2).await, "", "pruning what it has read costs nothing");
}

#[tokio::test(flavor = "multi_thread")]
async fn on_mysql_a_late_commit_that_is_pruned_unread_is_noticed() {
    let stage = Stage::<MySql>::new(Engine::MySql).await;
    products().install(&stage.pool).await.unwrap();
    let mut slow = stage.pool.begin().await.unwrap();
    sqlx::raw_sql("UPDATE product SET price = 1 WHERE id = 1").execute(&mut *slow).await.unwrap();
    stage.db.sql(&thousand(1_000));
    let (cache, follower) = stage.instance(&products()).await;
    follower.catch_up().await.unwrap();
    warm(&[&cache]).await;
    drop((cache, follower));
    slow.commit().await.unwrap();
    stage.db.sql(
        "UPDATE cached_changes SET made = 0 WHERE id < 100; CALL cached_changes_prune(1, @more)",
    );
    let (cache, _follower) = stage.instance(&products()).await;
    assert_eq!(reloaded(&cache, 1).await, EVERYTHING);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_repeat_can_be_turned_off() {
    let stage = Stage::<sqlx::Sqlite>::new(Engine::Sqlite).await;
    products().install(&stage.pool).await.unwrap();
    for (now, again_after, expected) in [(1, 0, ""), (3, 700, "1 one 7 all")] {
        let (cache, follower) =
            stage.instance(&products().again_after(Duration::from_millis(again_after))).await;
        warm(&[&cache]).await;
        stage.db.sql("UPDATE product SET price = price + 1 WHERE id = 1");
        follower.catch_up().await.unwrap();
        reloaded(&cache, now).await;
        cache.shutdown().await.unwrap();
        assert_eq!(reloaded(&cache, now + 1).await, expected);
    }
}
