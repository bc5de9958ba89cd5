//! A reader that spells a value otherwise than the database is served right, or not at all.

use cached_runtime::{depends_on, hashed, key, two_level_cached};
use cached_sqlx::Outbox;
use test_servers::Engine;
use time::macros::{date, datetime};

#[derive(Clone, Copy, Hash, serde::Serialize)]
enum State {
    InProgress,
    Done,
}

macro_rules! readers {
    ($($name:ident($type:ty) $key:literal;)*) => {$(
        #[two_level_cached(key = $key, l1_ttl = "1h", l2_ttl = "1h", skip(now))]
        async fn $name(value: $type, now: u64) -> u64 {
            now
        }
    )*};
}

readers! {
    by_day(time::Date) "day:<value>";
    by_time(time::OffsetDateTime) "at:<value>";
    by_state(State) "state:<value>";
    by_rank(State) "rank:<value>";
    by_buyer(&str) "buyer:<value>";
    by_amount(f64) "amount:<value>";
    by_number(u32) "number:<value>";
}

#[two_level_cached(key = "page", l1_ttl = "1h", l2_ttl = "1h", skip(now))]
async fn page(now: u64) -> u64 {
    let buyer = "ZOE";
    depends_on(key!("buyer:<buyer>"));
    now
}

#[two_level_cached(key = "secret:<slug>", l1_ttl = "1h", l2_ttl = "1h", with(slug = hashed(slug)))]
async fn secret(slug: &str) -> usize {
    slug.len()
}

on_each_database! {
    async fn other_spellings_are_invalidated(stage) {
        let (types, at) = match stage.db.engine {
            Engine::Postgres => {
                stage.db.sql("CREATE TYPE state AS ENUM ('in_progress', 'done')");
                ("state state, at timestamptz, number int", "SET TimeZone = 'Asia/Tokyo'; SET DateStyle = German;")
            }
            Engine::MySql => ("state ENUM('in_progress', 'done'), at TIMESTAMP NULL, number INT(5) ZEROFILL", "SET time_zone = '+09:00';"),
            Engine::Sqlite => ("state TEXT, at DATETIME, number INTEGER", ""),
        };
        stage.db.sql(&format!("CREATE TABLE sale (day DATE, buyer CHAR(10), amount DECIMAL(6, 2), place INTEGER, {types})"));
        let templates =
            ["day:<day>", "at:<at>", "state:<state>", "buyer:<buyer>", "amount:<amount>", "number:<number>", "rank:<place>"];
        let outbox = Outbox::new().table("sale", templates);
        outbox.install(&stage.pool).await.unwrap();
        let (cache, follower) = stage.instance(&outbox).await;
        cache.shutdown().await.unwrap();
        let read = async |now| {
            let written = [
                by_day(date!(2024 - 02 - 29), now).await,
                by_time(datetime!(2024-02-29 13:00 +1), now).await,
                by_state(State::InProgress, now).await,
                by_buyer("zoë", now).await,
                by_amount(1.5, now).await,
                by_number(42, now).await,
                page(now).await,
            ];
            let others = [by_day(date!(2024 - 03 - 01), now).await, by_state(State::Done, now).await, by_buyer("Ada", now).await];
            (written, others)
        };
        cache.scope(read(0)).await;
        assert_eq!(cache.scope(read(1)).await, ([0; 7], [0; 3]));
        let noon = if at.is_empty() { "2024-02-29T12:00:00+00:00" } else { "2024-02-29 21:00:00" };
        stage.db.sql(&format!("{at} INSERT INTO sale VALUES ('2024-02-29', 'Zoë', 1.50, 1, 'in_progress', '{noon}', 42)"));
        follower.catch_up().await.unwrap();
        assert_eq!(cache.scope(read(2)).await, ([2; 7], [0; 3]));

        // No integer is spelled `Done`.
        for now in 0..2 {
            assert_eq!(cache.scope(by_rank(State::Done, now)).await, now);
        }
    }

    async fn a_template_that_forgets_hashed_is_refused(stage) {
        let outbox = Outbox::new().table("product", ["secret:<slug>"]);
        outbox.install(&stage.pool).await.unwrap();
        let cache = crate::stage::connect(&stage.redis.url()).await;
        let refusal = outbox.follow(&cache, stage.pool.clone()).await.unwrap_err().to_string();
        assert!(refusal.contains("calls `hashed`") && refusal.contains("`computed`"), "{refusal}");
        assert_eq!(cache.scope(secret("one")).await, 3);
    }
}
