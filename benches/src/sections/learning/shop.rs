//! The shop's queries, counted under three ways of invalidating.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use cached_runtime::{SingleSource, depends_on, key, two_level_cached};
use cached_sqlx::{Outbox, Watched};
use sqlx::sqlite::SqliteRow;
use sqlx::{Row, Sqlite, SqlitePool};
use test_servers::{Engine, SqlServer};

use crate::bench::Bench;
use crate::data::Spread;
use crate::measure::isolated;
use crate::peers::ours;
use crate::report::{Table, Target, figure, times};

const PRODUCTS: u32 = 1_000;
const PARTS: [&str; 3] = ["variants", "specifications", "images"];
const TABLES: [&str; 6] = ["products", "brands", "categories", PARTS[0], PARTS[1], PARTS[2]];

const PRODUCT: &str = include_str!("../../../../examples/shop/database/product.sql");
const PAGE: &str =
    "SELECT id, price_cents FROM products WHERE category_id = ? ORDER BY id LIMIT 20";
const PRICES: &str =
    "SELECT id, price_cents FROM products WHERE id IN (SELECT value FROM json_each(?))";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Learnt,
    HandWritten,
    ByTable,
}

impl Way {
    fn outbox(self) -> Outbox {
        match self {
            Self::Learnt => Outbox::new().all_tables(),
            Self::HandWritten => {
                let outbox = Outbox::new()
                    .table("products", ["shop:product:<id>", "shop:page:<category_id>"])
                    .table("brands", ["shop:brand:<id>"])
                    .table("categories", ["shop:category:<id>"]);
                PARTS
                    .into_iter()
                    .fold(outbox, |all, part| all.table(part, ["shop:product:<product_id>"]))
            }
            Self::ByTable => {
                TABLES.into_iter().fold(Outbox::new(), |all, table| all.table(table, [table]))
            }
        }
    }
}

struct Shop {
    way: Way,
    db: Watched<Sqlite>,
    queries: AtomicU64,
}

impl SingleSource for Shop {}

impl Shop {
    async fn rows(
        &self,
        sql: &'static str,
        argument: String,
        tables: &[&str],
    ) -> sqlx::Result<Vec<SqliteRow>> {
        self.queries.fetch_add(1, Relaxed);
        if self.way == Way::ByTable {
            tables.iter().for_each(depends_on);
        }
        let query = sqlx::query(sql).bind(argument);
        if self.way == Way::Learnt {
            query.fetch_all(&self.db).await
        } else {
            query.fetch_all(self.db.pool()).await
        }
    }

    #[two_level_cached(key = "shop:product:<id>", l1_ttl = "30m", l2_ttl = "30m")]
    async fn product(&self, id: i64) -> sqlx::Result<i64> {
        let row = self.rows(PRODUCT, id.to_string(), &TABLES).await?.remove(0);
        if self.way == Way::HandWritten {
            let [brand, category]: [i64; 2] =
                ["brand_id", "category_id"].map(|column| row.get(column));
            depends_on(key!("shop:brand:<brand>"));
            depends_on(key!("shop:category:<category>"));
        }
        Ok(row.get("price_cents"))
    }

    #[two_level_cached(key = "shop:page:<category>", l1_ttl = "30m", l2_ttl = "30m")]
    async fn page(&self, category: i64) -> sqlx::Result<BTreeMap<i64, i64>> {
        Ok(prices(self.rows(PAGE, category.to_string(), &["products"]).await?))
    }

    /// In every way each entry depends on its product's key, which only the hand-written mapping names.
    #[two_level_cached(key = "shop:price:<ids>", each = ids, l1_ttl = "30m", l2_ttl = "30m", depends_on("shop:product:<ids>"))]
    async fn prices(&self, ids: &[i64]) -> sqlx::Result<BTreeMap<i64, i64>> {
        Ok(prices(self.rows(PRICES, format!("{ids:?}"), &["products"]).await?))
    }
}

fn prices(rows: Vec<SqliteRow>) -> BTreeMap<i64, i64> {
    rows.iter().map(|row| (row.get(0), row.get(1))).collect()
}

/// Queries for each thousand calls, after as many calls again to warm up.
async fn queries(bench: &Bench, way: Way) -> Result<f64> {
    bench.redis.flush()?;
    let server = SqlServer::start(Engine::Sqlite);
    let pool = SqlitePool::connect(&server.url()).await?;
    sqlx::raw_sql(include_str!("../../../../examples/shop/database/schema.sql"))
        .execute(&pool)
        .await?;
    let seed = include_str!("../../../../examples/shop/database/seed.sql");
    sqlx::query(seed).bind(PRODUCTS).execute(&pool).await?;
    // Every way writes through `Watched`, so that each reads its own writes. A repeat would make the count depend on the speed.
    let outbox = way.outbox().tables(["identity"]).again_after(std::time::Duration::ZERO);
    outbox.install(&pool).await?;
    let cache = ours::connect(&bench.redis.url()).await?;
    let shop = Shop { way, db: outbox.watch(&cache, pool).await?, queries: 0.into() };
    shop.db.catch_up().await?;

    let calls = bench.scaled(30_000);
    let mut ids = Spread::Zipf.draws(PRODUCTS, 1).map(|id| i64::from(id) + 1);
    let mut next = || ids.next().unwrap_or(1);
    for call in 0..2 * calls {
        if call == calls {
            shop.queries.store(0, Relaxed);
        }
        match call % 100 {
            0 => {
                let update =
                    sqlx::query("UPDATE products SET price_cents = price_cents + 1 WHERE id = ?");
                update.bind(next()).execute(&shop.db).await?;
            }
            kind if kind % 10 == 1 => _ = cache.scope(shop.page(next() % 20 + 1)).await?,
            kind if kind % 10 == 2 => {
                _ = cache.scope(shop.prices(&[(); 10].map(|()| next()))).await?
            }
            _ => _ = cache.scope(shop.product(next())).await?,
        }
    }
    Ok(1e3 * shop.queries.load(Relaxed) as f64 / calls as f64)
}

pub fn run(bench: &Bench) -> Result<()> {
    let mut table = Table::new(
        "Learnt dependencies, on the shop",
        "Zipf over 1,000 products. Of 100 calls, one changes a price, ten read a category's page, ten a \
         batch of ten prices, and the rest a product from six tables.",
        &["Invalidation", "Queries for 1,000 calls", "Learnt / this", "Target"],
    );
    let learnt = isolated(queries(bench, Way::Learnt))?;
    table.row(["Learnt".into(), figure(learnt)]);
    for (way, most) in [(Way::HandWritten, 1.2), (Way::ByTable, 0.1)] {
        let own = isolated(queries(bench, way))?;
        table.row([
            format!("{way:?}"),
            figure(own),
            times(learnt / own),
            bench.judge(learnt / own, Target::AtMost(most)),
        ]);
    }
    bench.print(&table);
    Ok(())
}
