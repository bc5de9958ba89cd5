//! The queries. The attribute is all that the cache needs: each reader depends on what its SQL
//! reads, and the database reports every write.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cached_runtime::{Cache, SingleSource, two_level_cached};
use cached_sqlx::{Outbox, Watched};
use sqlx::{Result, Sqlite};

use crate::database::{Database, PRODUCT};
use crate::model::{Changes, NewProduct, Product, Summary};

const PAGE_SIZE: u32 = 20;

#[derive(Clone)]
pub struct ProductRepository {
    pub db: Watched<Sqlite>,
    database: Arc<Database>,
}

/// Every repository reads the same database, so no key needs to say which.
impl SingleSource for ProductRepository {}

impl ProductRepository {
    pub async fn new(database: Arc<Database>, cache: &Cache) -> anyhow::Result<Self> {
        // There is no replica that could lag, so no invalidation needs a repeat.
        let outbox = Outbox::new().all_tables().again_after(Duration::ZERO);
        outbox.install(database.pool()).await?;
        let db = outbox.watch(cache, database.pool().clone()).await?;
        // A first start invalidates all that the outbox covers. If Redis is away, that can wait.
        let _ = tokio::time::timeout(Duration::from_secs(1), db.catch_up()).await;
        Ok(Self { db, database })
    }

    /// The pool for one read query, which is counted.
    fn reader(&self) -> &Watched<Sqlite> {
        self.database.count_read();
        &self.db
    }

    /// The `Arc` spares each hit a copy of the product.
    #[two_level_cached(key = "pms:product:<id>", l1_ttl = "5s", l2_ttl = "30m", null_ttl = "60s")]
    pub async fn product(&self, id: i64) -> Result<Option<Arc<Product>>> {
        Ok(sqlx::query_as(PRODUCT).bind(id).fetch_optional(self.reader()).await?.map(Arc::new))
    }

    /// It calls `product`, and so depends on all that that reads.
    #[two_level_cached(key = "pms:slug:<slug>", l1_ttl = "5s", l2_ttl = "30m", null_ttl = "60s")]
    pub async fn product_by_slug(&self, slug: &str) -> Result<Option<Arc<Product>>> {
        let id = sqlx::query_scalar("SELECT id FROM products WHERE slug = ?")
            .bind(slug)
            .fetch_optional(self.reader())
            .await?;
        let Some(id) = id else { return Ok(None) };
        self.product(id).await
    }

    /// A write drops the pages of its product's category.
    #[two_level_cached(
        key = "pms:category:<category_id>:after:<after>",
        l1_ttl = "5s",
        l2_ttl = "30m",
        null_ttl = "60s"
    )]
    pub async fn category_page(&self, category_id: i64, after: i64) -> Result<Vec<Summary>> {
        sqlx::query_as(
            "SELECT id, slug, name, price_cents FROM products
             WHERE category_id = ? AND id > ? ORDER BY id LIMIT ?",
        )
        .bind(category_id)
        .bind(after)
        .bind(PAGE_SIZE)
        .fetch_all(self.reader())
        .await
    }

    /// One entry for each id. The query gets only the ids that neither level has.
    #[two_level_cached(
        key = "pms:summary:<ids>",
        each = ids,
        l1_ttl = "5s",
        l2_ttl = "30m",
        null_ttl = "60s"
    )]
    pub async fn summaries(&self, ids: &[i64]) -> Result<BTreeMap<i64, Summary>> {
        let rows: Vec<Summary> = sqlx::query_as(
            "SELECT id, slug, name, price_cents FROM products
             WHERE id IN (SELECT value FROM json_each(?))",
        )
        .bind(serde_json::Value::from(ids).to_string())
        .fetch_all(self.reader())
        .await?;
        Ok(rows.into_iter().map(|row| (row.id, row)).collect())
    }

    /// Gives the new id.
    pub async fn create(&self, product: &NewProduct) -> Result<i64> {
        let done = sqlx::query(
            "INSERT INTO products (slug, name, description, price_cents, brand_id, category_id)
             VALUES (?, ?, ?, ?, ?, ?)",
        )
        .bind(&product.slug)
        .bind(&product.name)
        .bind(&product.description)
        .bind(product.price_cents)
        .bind(product.brand_id)
        .bind(product.category_id)
        .execute(&self.db)
        .await?;
        Ok(done.last_insert_rowid())
    }

    /// False if there is no such product, as in the two below.
    pub async fn update(&self, id: i64, changes: &Changes) -> Result<bool> {
        let done = sqlx::query(
            "UPDATE products SET slug = coalesce(?, slug), name = coalesce(?, name),
                 price_cents = coalesce(?, price_cents)
             WHERE id = ?",
        )
        .bind(&changes.slug)
        .bind(&changes.name)
        .bind(changes.price_cents)
        .bind(id)
        .execute(&self.db)
        .await?;
        Ok(done.rows_affected() > 0)
    }

    pub async fn move_to_category(&self, id: i64, category_id: i64) -> Result<bool> {
        let done = sqlx::query("UPDATE products SET category_id = ? WHERE id = ?")
            .bind(category_id)
            .bind(id)
            .execute(&self.db)
            .await?;
        Ok(done.rows_affected() > 0)
    }

    pub async fn delete(&self, id: i64) -> Result<bool> {
        let done =
            sqlx::query("DELETE FROM products WHERE id = ?").bind(id).execute(&self.db).await?;
        Ok(done.rows_affected() > 0)
    }
}
