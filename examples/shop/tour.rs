//! Two instances on one L2: what each kind of call costs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cached_runtime::{Breaker, Cache, MemoryStore};
use tokio::task::JoinSet;

use crate::cache_aside::Catalogue;
use crate::database::{Database, READERS};
use crate::repository::ProductRepository;

const PRODUCTS: u32 = 1_000;
const KNOWN_ID: i64 = 42;
const MISSING_ID: i64 = 999_999;
const STAMPEDED_ID: i64 = 7;
const CALLERS: usize = 1_000;
const NEW_PRICE: u32 = 1_250;

pub async fn run(redis: Option<&str>) -> Result<()> {
    let tour = Tour::new(redis).await?;
    let l2 = if redis.is_some() { "Redis" } else { "a MemoryStore (try --redis URL)" };
    println!("Instances A and B share {PRODUCTS} products in SQLite, and {l2}.\n");
    println!("{:<56}{:>10}{:>9}  answer", "", "time", "queries");
    tour.levels().await?;
    tour.remembered_null().await?;
    tour.step(&format!("Stampede: {CALLERS} callers on A and B, one key"), tour.stampede()).await?;
    tour.update().await?;
    tour.step("Verify: B catches a write that nobody invalidates", tour.forgotten_write()).await?;
    tour.learnt_dependencies().await?;
    tour.finish().await
}

struct Tour {
    database: Arc<Database>,
    catalogue: Catalogue,
    a: Cache,
    b: Cache,
}

impl Tour {
    async fn new(redis: Option<&str>) -> Result<Self> {
        let database = Database::temporary(PRODUCTS, READERS).await?;
        let builder = Cache::builder().namespace(database.namespace());
        let builder = match redis {
            Some(url) => builder.redis(url),
            None => builder.store(MemoryStore::new()),
        };
        let (a, b) = (builder.clone().build().await?, builder.build().await?);
        // A service would carry on without Redis. The tour would have nothing to show.
        ensure!(a.stats().breaker == Breaker::Closed, "Redis does not answer; is it running?");
        Ok(Self { catalogue: Catalogue(database.clone()), database, a, b })
    }

    async fn levels(&self) -> Result<()> {
        self.step("Cold load: A reads a product", self.read(&self.a, KNOWN_ID)).await?;
        self.step("L2 hit: B reads it", self.read(&self.b, KNOWN_ID)).await?;
        self.step("L1 hit: B reads it again", self.read(&self.b, KNOWN_ID)).await
    }

    async fn remembered_null(&self) -> Result<()> {
        self.step("Miss: A reads an id that does not exist", self.read(&self.a, MISSING_ID))
            .await?;
        self.step("Remembered null: B reads it", self.read(&self.b, MISSING_ID)).await
    }

    async fn stampede(&self) -> Result<String> {
        let mut callers = JoinSet::new();
        for instance in [&self.a, &self.b].into_iter().cycle().take(CALLERS) {
            let catalogue = self.catalogue.clone();
            callers.spawn(instance.scope(async move { catalogue.product(STAMPEDED_ID).await }));
        }
        let answers: sqlx::Result<Vec<_>> = callers.join_all().await.into_iter().collect();
        Ok(format!("{} got the product", answers?.iter().flatten().count()))
    }

    async fn update(&self) -> Result<()> {
        self.step("#[cache_evict]: A changes the price, and reads it", self.change_price()).await?;
        self.step(
            "Notice: B reads it once its copy is dropped",
            self.read_new_price(&self.b, KNOWN_ID),
        )
        .await
    }

    async fn change_price(&self) -> Result<String> {
        self.a.scope(self.catalogue.set_price(KNOWN_ID, NEW_PRICE)).await?;
        self.read(&self.a, KNOWN_ID).await
    }

    async fn forgotten_write(&self) -> Result<String> {
        self.b.set_verify(1.0)?;
        self.read(&self.b, STAMPEDED_ID).await?;
        let update = sqlx::query("UPDATE products SET price_cents = price_cents + 1 WHERE id = ?");
        update.bind(STAMPEDED_ID).execute(self.database.writer()).await?;
        self.read(&self.b, STAMPEDED_ID).await?;
        self.read(&self.b, STAMPEDED_ID).await?;
        // The cache first waits a moment for an invalidation.
        for _ in 0..100 {
            if let Some(hit) = self.b.outdated_hits().first() {
                return Ok(hit.to_string());
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        bail!("the write was not caught")
    }

    /// The readers of `repository.rs`, which declare nothing.
    async fn learnt_dependencies(&self) -> Result<()> {
        self.b.set_verify(0.0)?;
        let repository = ProductRepository::new(self.database.clone(), &self.b).await?;
        let read = async |id| {
            let product =
                self.b.scope(repository.product(id)).await?.context("the product is gone")?;
            Ok(format!("{} by {}, {} cents", product.name, product.brand.name, product.price_cents))
        };
        self.step("Watched: B reads a product from six tables", read(1)).await?;
        self.step("Watched: B reads another", read(2)).await?;
        sqlx::query("UPDATE products SET price_cents = 1 WHERE id = 1")
            .execute(&repository.db)
            .await?;
        self.step("Own write: B updates the first, and reads it", read(1)).await?;
        let reads = self.database.reads();
        self.step("The other is still cached", read(2)).await?;
        ensure!(self.database.reads() == reads, "the write has dropped another product");

        // As another program would.
        sqlx::query("UPDATE brands SET name = 'Acme' WHERE id = 2")
            .execute(self.database.writer())
            .await?;
        let renamed = async {
            for _ in 0..2_000 {
                let answer = read(2).await?;
                if answer.contains("Acme") {
                    return Ok(answer);
                }
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            bail!("the new name did not arrive")
        };
        self.step("Plain SQL renames a brand, and B follows", renamed).await?;
        print!("\nWhat B has learnt:\n{}", repository.db.report());
        Ok(())
    }

    /// Gives up well before `l1_ttl`, so only the notice can have brought the new price.
    async fn read_new_price(&self, instance: &Cache, id: i64) -> Result<String> {
        let started = Instant::now();
        loop {
            let product = instance.scope(self.catalogue.product(id)).await?;
            if product.context("the product is gone")?.price_cents == NEW_PRICE {
                return self.read(instance, id).await;
            }
            ensure!(started.elapsed() < Duration::from_secs(2), "the notice did not arrive");
            tokio::task::yield_now().await;
        }
    }

    /// A service has one cache, and calls `install` once. Two in one process need `scope`.
    async fn read(&self, instance: &Cache, id: i64) -> Result<String> {
        Ok(match instance.scope(self.catalogue.product(id)).await? {
            Some(product) => format!("{}, {} cents", product.name, product.price_cents),
            None => "no such product".into(),
        })
    }

    async fn step(&self, title: &str, action: impl Future<Output = Result<String>>) -> Result<()> {
        let (reads_before, started) = (self.database.reads(), Instant::now());
        let answer = action.await?;
        let (time, queries) = (started.elapsed(), self.database.reads() - reads_before);
        println!("{title:<56}{time:>10.1?}{queries:>9}  {answer}");
        Ok(())
    }

    async fn finish(self) -> Result<()> {
        self.a.shutdown().await?;
        self.b.shutdown().await?;
        self.database.close().await;
        Ok(())
    }
}
