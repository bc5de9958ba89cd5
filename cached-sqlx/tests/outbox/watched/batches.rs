//! Each entry of a batch depends on its own id, where that is certain.

use std::collections::BTreeMap;

use cached_runtime::{Cache, two_level_cached};
use futures_util::TryStreamExt;
use sqlx::QueryBuilder;

use super::{all_tables, watch};

#[two_level_cached(key = "batch:<name>:<ids>", each = ids, l1_ttl = "1h", l2_ttl = "1h", cache = cache, skip(query))]
async fn batch(
    cache: &Cache,
    name: &str,
    ids: &[i32],
    query: impl AsyncFnOnce(&[i32]) -> BTreeMap<i32, i32>,
) -> BTreeMap<i32, i32> {
    query(ids).await
}

on_each_database! {
    async fn a_write_reloads_only_its_own_id(stage) {
        let (cache, db) = watch(&stage, &all_tables()).await;
        let select = async |column: &str, ids: &[i32]| -> BTreeMap<i32, i32> {
            let mut query = QueryBuilder::new(format!("SELECT id, {column} FROM product WHERE id IN ("));
            let mut list = query.separated(", ");
            ids.iter().for_each(|id| _ = list.push_bind(*id));
            query.push(")").build_query_as::<(i32, i32)>().fetch(&db).try_collect::<Vec<_>>().await.unwrap().into_iter().collect()
        };
        let asked_for = async || {
            let mut asked = Vec::new();
            let query = async |ids: &[i32]| {
                asked.extend(ids.iter().copied());
                select("price", ids).await
            };
            batch(&cache, "prices", &[1, 2, 3], query).await;
            asked
        };
        assert_eq!(asked_for().await, [1, 2, 3]);
        sqlx::query("UPDATE product SET price = 1 WHERE id = 2").execute(&db).await.unwrap();
        assert_eq!(asked_for().await, [2]);

        // The second statement is given the batch's ids by coincidence.
        sqlx::query("UPDATE product SET category_id = 3 - id WHERE id < 3").execute(&db).await.unwrap();
        let partners_prices = async |ids: &[i32]| {
            let partners = select("category_id", ids).await;
            let mut wanted = Vec::from_iter(partners.values().copied());
            wanted.sort();
            let prices = select("price", &wanted).await;
            partners.into_iter().map(|(id, partner)| (id, prices[&partner])).collect()
        };
        assert_eq!(batch(&cache, "partners", &[1, 2], &partners_prices).await[&1], 1);
        sqlx::query("UPDATE product SET price = 5 WHERE id = 2").execute(&db).await.unwrap();
        assert_eq!(batch(&cache, "partners", &[1, 2], &partners_prices).await[&1], 5);
    }
}
