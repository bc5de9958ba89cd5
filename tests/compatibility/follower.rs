//! Installs and follows an outbox. For each line `id now` it catches up, and prints the cached product.

use cached_runtime::{Cache, two_level_cached};
use cached_sqlx::{Database, Outbox};

#[two_level_cached(key = "product:<id>", l1_ttl = "1h", l2_ttl = "1h", skip(now))]
async fn product(id: i64, now: u64) -> u64 {
    now
}

async fn follow<DB: Database>(database: &str, cache: &Cache) {
    let pool = sqlx::Pool::<DB>::connect(database).await.unwrap();
    let outbox = Outbox::new().table("product", ["product:<id>"]);
    outbox.install(&pool).await.unwrap();
    let follower = outbox.follow(cache, pool).await.unwrap();
    for line in std::io::stdin().lines() {
        let line = line.unwrap();
        let (id, now) = line.split_once(' ').unwrap();
        follower.catch_up().await.unwrap();
        let answer = cache.scope(product(id.parse().unwrap(), now.parse().unwrap())).await;
        cache.shutdown().await.unwrap();
        println!("{answer}");
    }
}

#[tokio::main]
async fn main() {
    let arguments = Vec::from_iter(std::env::args());
    let cache = Cache::builder().redis(&arguments[2]).build().await.unwrap();
    match arguments[1].split(':').next() {
        Some("postgres") => follow::<sqlx::Postgres>(&arguments[1], &cache).await,
        Some("mysql") => follow::<sqlx::MySql>(&arguments[1], &cache).await,
        _ => follow::<sqlx::Sqlite>(&arguments[1], &cache).await,
    }
}
