//! The library's base, which needs no triggers: a reader, and a writer that names its key.

use std::sync::Arc;

use cached_runtime::{cache_evict, two_level_cached};

use crate::database::{Database, PRODUCT};
use crate::model::Product;

#[derive(Clone)]
pub struct Catalogue(pub Arc<Database>);

impl cached_runtime::SingleSource for Catalogue {}

impl Catalogue {
    #[two_level_cached(key = "aside:product:<id>", l1_ttl = "5m", l2_ttl = "30m", null_ttl = "60s")]
    pub async fn product(&self, id: i64) -> sqlx::Result<Option<Arc<Product>>> {
        Ok(sqlx::query_as(PRODUCT).bind(id).fetch_optional(self.0.reader()).await?.map(Arc::new))
    }

    #[cache_evict(key = "aside:product:<id>")]
    pub async fn set_price(&self, id: i64, cents: u32) -> sqlx::Result<()> {
        let update = sqlx::query("UPDATE products SET price_cents = ? WHERE id = ?");
        update.bind(cents).bind(id).execute(self.0.writer()).await.map(drop)
    }
}
