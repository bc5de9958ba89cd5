//! Outages and crashes delay an invalidation, and never lose it.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use cached_runtime::{Cache, two_level_cached};
use cached_sqlx::Outbox;
use tokio::time::sleep;

use crate::stage::{connect, eventually, product, products, reloaded, warm};

const ROWS: i32 = 200;

fn prices() -> Outbox {
    Outbox::new().table("product", ["price:<id>"])
}

#[two_level_cached(key = "price:<id>", l1_ttl = "1h", l2_ttl = "1h", skip(query))]
async fn price(id: i32, query: impl Future<Output = sqlx::Result<i32>>) -> sqlx::Result<i32> {
    query.await
}

/// It follows and reads. For each line of input it catches up, and prints the sum of all prices.
macro_rules! worker {
    ($driver:ty, $url:expr, $cache:expr) => {{
        let pool = sqlx::pool::PoolOptions::<$driver>::new()
            .acquire_timeout(Duration::from_secs(1))
            .connect_lazy($url)
            .unwrap();
        let follower = loop {
            match prices().follow($cache, pool.clone()).await {
                Ok(follower) => break follower,
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        };
        let read = move |id: i32| {
            let (pool, sql) = (pool.clone(), format!("SELECT price FROM product WHERE id = {id}"));
            price(
                id,
                async move { sqlx::query_scalar(sqlx::AssertSqlSafe(sql)).fetch_one(&pool).await },
            )
        };
        let reader = read.clone();
        tokio::spawn(async move {
            loop {
                let _ = reader(fastrand::i32(1..=ROWS)).await;
                sleep(Duration::from_millis(1)).await;
            }
        });
        for _ in std::io::stdin().lines() {
            while follower.catch_up().await.is_err() {}
            let mut sum = 0;
            for id in 1..=ROWS {
                sum += read(id).await.unwrap();
            }
            println!("\nsum {sum}");
        }
    }};
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "the soak runs it as a process of its own"]
async fn worker() {
    let [url, redis] = ["DATABASE", "REDIS"].map(|name| std::env::var(name).unwrap());
    let cache = Cache::builder().redis(redis).build().await.unwrap();
    cache.install().unwrap();
    match url.split(':').next() {
        Some("postgres") => worker!(sqlx::Postgres, &url, &cache),
        Some("mysql") => worker!(sqlx::MySql, &url, &cache),
        _ => worker!(sqlx::Sqlite, &url, &cache),
    }
}

struct Worker(Child);

impl Worker {
    fn start(database: &str, redis: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--ignored", "--exact", "--nocapture", "faults::worker"])
            .envs([("DATABASE", database), ("REDIS", redis)]);
        Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    fn sum(&mut self) -> String {
        writeln!(self.0.stdin.as_mut().unwrap()).unwrap();
        let mut lines = BufReader::new(self.0.stdout.as_mut().unwrap()).lines();
        lines
            .find_map(|line| Some(line.unwrap().strip_prefix("sum ")?.to_owned()))
            .expect("it has died")
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

on_each_database! {
    async fn a_change_is_owed_until_redis_has_confirmed_it(stage) {
        products().install(&stage.pool).await.unwrap();
        let proxy = test_servers::Proxy::to(&stage.redis);
        let cache = connect(&proxy.url()).await;
        let follower = products().follow(&cache, stage.pool.clone()).await.unwrap();
        follower.catch_up().await.unwrap();
        warm(&[&cache]).await;
        let mut dead = test_servers::Redis::start();
        dead.kill();
        proxy.redirect(&dead);
        proxy.cut(test_servers::Traffic::Replies);
        stage.db.sql("INSERT INTO product VALUES (4, 'new', 8, 0)");
        eventually("it has tried", async || follower.status().await.unwrap().problem.is_some()).await;
        sleep(Duration::from_millis(600)).await;
        let status = follower.status().await.unwrap();
        assert!(status.backlog == 1 && (500..60_000).contains(&status.lag.as_millis()), "{status:?}");
        assert_eq!(cache.scope(product(4, 1)).await, 1, "its own memory does not wait for Redis");
        drop(follower);
        let (successor, follower) = stage.instance(&products()).await;
        follower.catch_up().await.unwrap();
        assert_eq!(reloaded(&successor, 2).await, "4 new 8 all");
        assert_eq!(follower.status().await.unwrap().backlog, 0);
    }

    async fn the_soak(stage) {
        let rows = Vec::from_iter((4..=ROWS).map(|id| format!("({id}, NULL, 7, 0)"))).join(", ");
        stage.db.sql(&format!("INSERT INTO product VALUES {rows}"));
        prices().install(&stage.pool).await.unwrap();
        let (database, redis) = (stage.db.url(), stage.redis.url());
        let mut workers = [(); 4].map(|()| Worker::start(&database, &redis));
        for round in 0..std::env::var("ROUNDS").map_or(4, |rounds| rounds.parse().unwrap()) {
            let write = |db: &test_servers::SqlServer| {
                let until = Instant::now() + Duration::from_millis(fastrand::u64(100..400));
                while Instant::now() < until {
                    db.sql(&format!("UPDATE product SET price = price + 1 WHERE id % 50 = {}", fastrand::u8(..50)));
                }
            };
            write(&stage.db);
            match round % 4 {
                0 => workers = [(); 4].map(|()| Worker::start(&database, &redis)),
                1 => {
                    stage.redis.command(&["SAVE"]);
                    write(&stage.db);
                    stage.redis.kill();
                    write(&stage.db);
                    stage.redis.restart();
                }
                2 => stage.db.restart(),
                _ => workers[fastrand::usize(..4)] = Worker::start(&database, &redis),
            }
            write(&stage.db);
            // Prices only rise, so one hidden write lowers the sum. A snapshot's keys take a replay.
            sleep(Duration::from_secs(if round % 4 == 1 { 2 } else { 0 })).await;
            let sum = stage.db.sql("SELECT sum(price) FROM product");
            assert_eq!(workers.each_mut().map(Worker::sum), [&*sum; 4], "round {round}");
        }
    }
}
