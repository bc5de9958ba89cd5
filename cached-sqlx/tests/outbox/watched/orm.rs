//! SeaORM's queries, unchanged.

use cached_runtime::{Cache, two_level_cached};
use futures_util::TryStreamExt;
use sea_orm::{
    ActiveModelTrait, ColumnTrait, ConnectionTrait, DbErr, EntityTrait, QueryFilter, Set,
    TransactionTrait,
};

use super::{all_tables, has_loaded};
use crate::stage::connect;

mod product {
    use sea_orm::entity::prelude::*;

    #[derive(Clone, Debug, PartialEq, DeriveEntityModel)]
    #[sea_orm(table_name = "product")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub id: i32,
        pub price: i32,
    }

    #[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
    pub enum Relation {}

    impl ActiveModelBehavior for ActiveModel {}
}

#[two_level_cached(key = "orm-price:<id>", l1_ttl = "1h", l2_ttl = "1h", cache = cache, skip(db))]
async fn price(cache: &Cache, db: &impl ConnectionTrait, id: i32) -> i32 {
    product::Entity::find_by_id(id).one(db).await.unwrap().unwrap().price
}

async fn set_price(db: &impl ConnectionTrait, id: i32, price: i32) -> Result<(), DbErr> {
    product::ActiveModel { id: Set(id), price: Set(price) }.update(db).await.map(drop)
}

on_each_database! {
    async fn readers_learn_and_writers_read_their_writes(stage) {
        let outbox = all_tables().poll_every(std::time::Duration::from_secs(5));
        outbox.install(&stage.pool).await.unwrap();
        let cache = connect(&stage.redis.url()).await;
        let db = outbox.watch_orm(&cache, sea_orm::Database::connect(stage.db.url()).await.unwrap()).await.unwrap();
        db.catch_up().await.unwrap();
        let others = async || {
            let query = product::Entity::find().filter(product::Column::Id.is_in([2, 3]));
            assert_eq!(query.stream(&db).await.unwrap().try_collect::<Vec<_>>().await.unwrap().len(), 2);
        };
        assert!(has_loaded(&cache, "others", &others).await);
        assert_eq!(price(&cache, &db, 1).await, 0);

        set_price(&db, 1, 5).await.unwrap();
        assert_eq!(price(&cache, &db, 1).await, 5);
        let transaction = db.begin().await.unwrap();
        set_price(&transaction, 1, 6).await.unwrap();
        assert_eq!([price(&cache, &transaction, 1).await, price(&cache, &db, 1).await], [6, 5]);
        transaction.commit().await.unwrap();
        assert_eq!(price(&cache, &db, 1).await, 6);
        db.transaction(|transaction| Box::pin(set_price(transaction, 1, 7))).await.unwrap();
        assert_eq!(price(&cache, &db, 1).await, 7);

        assert!(!has_loaded(&cache, "others", &others).await);
        stage.db.sql("UPDATE product SET price = 1 WHERE id = 3");
        db.catch_up().await.unwrap();
        assert!(has_loaded(&cache, "others", &others).await);
    }
}
