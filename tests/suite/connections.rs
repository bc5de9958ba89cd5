//! Readers that are given a connection, which may be inside a transaction.

use cached_runtime::{Cache, two_level_cached};
use test_servers::{Engine, SqlServer};

use crate::world::Runs;

fn figures(cache: &Cache, template: &str) -> [u64; 2] {
    let stats = cache.stats();
    let family = stats.family(template).unwrap();
    [family.l1_hits, family.in_transaction]
}

macro_rules! on_a_database {
    ($($name:ident: $engine:ident, $database:ty, $connection:ty, $keys:tt;)*) => {$(
        on_a_database!($name: $engine, $database, $connection, $keys);
    )*};
    ($name:ident: $engine:ident, $database:ty, $connection:ty, [$by_connection:tt $by_transaction:tt $by_executor:tt $by_field:tt $page:tt]) => {
        #[tokio::test]
        async fn $name() {
            const PRICE: &str = "SELECT price FROM product";

            #[two_level_cached(key = $by_connection, l1_ttl = "5m", l2_ttl = "30m", skip(db))]
            async fn by_connection(db: &mut $connection) -> i32 {
                sqlx::query_scalar(PRICE).fetch_one(db).await.unwrap()
            }

            #[two_level_cached(key = $by_transaction, l1_ttl = "5m", l2_ttl = "30m", skip(db))]
            async fn by_transaction(db: &mut sqlx::Transaction<'_, $database>) -> i32 {
                sqlx::query_scalar(PRICE).fetch_one(&mut **db).await.unwrap()
            }

            #[two_level_cached(key = $by_executor, l1_ttl = "5m", l2_ttl = "30m", skip(db))]
            async fn by_executor<'e>(db: impl sqlx::Executor<'e, Database = $database>) -> i32 {
                sqlx::query_scalar(PRICE).fetch_one(db).await.unwrap()
            }

            struct Work(sqlx::Transaction<'static, $database>);

            #[async_trait::async_trait]
            trait Prices {
                async fn by_field(&mut self) -> i32;
            }

            #[async_trait::async_trait]
            impl Prices for Work {
                #[two_level_cached(key = $by_field, l1_ttl = "5m", l2_ttl = "30m", skip(self))]
                async fn by_field(&mut self) -> i32 {
                    sqlx::query_scalar(PRICE).fetch_one(&mut *self.0).await.unwrap()
                }
            }

            impl Work {
                fn connection(&mut self) -> &mut $connection {
                    &mut self.0
                }
            }

            /// Nothing shows its transaction, until it hands that to another reader.
            #[two_level_cached(key = $page, l1_ttl = "5m", l2_ttl = "30m", skip(work))]
            async fn page(work: &mut Work) -> i32 {
                by_connection(work.connection()).await
            }

            async fn all(work: &mut Work) -> [i32; 5] {
                let direct = (by_connection(&mut work.0).await, by_transaction(&mut work.0).await);
                [direct.0, direct.1, by_executor(&mut *work.0).await, work.by_field().await, page(work).await]
            }

            let server = SqlServer::start(Engine::$engine);
            server.sql("CREATE TABLE product (price INTEGER); INSERT INTO product VALUES (10)");
            let pool = sqlx::Pool::<$database>::connect(&server.url()).await.unwrap();
            let cache = Cache::builder().build().await.unwrap();
            cache.scope(async {
                let mut idle = pool.acquire().await.unwrap();
                for _ in 0..2 {
                    let mut work = Work(pool.begin().await.unwrap());
                    sqlx::query("UPDATE product SET price = 7").execute(&mut *work.0).await.unwrap();
                    assert_eq!(all(&mut work).await, [7; 5], "it sees its own write");
                    work.0.rollback().await.unwrap();
                    assert_eq!((by_connection(&mut idle).await, by_executor(&pool).await), (10, 10));
                }
                assert_eq!(all(&mut Work(pool.begin().await.unwrap())).await, [10; 5]);
                by_executor(&mut *idle).await;
            }).await;
            assert_eq!(figures(&cache, $by_connection), [1, 6], "an idle connection is cached");
            assert_eq!(figures(&cache, $by_executor), [1, 4], "and so is a pool");
            assert_eq!(figures(&cache, $by_transaction), [0, 3]);
        }
    };
}

on_a_database! {
    a_transaction_neither_reads_nor_fills_on_sqlite: Sqlite, sqlx::Sqlite, sqlx::SqliteConnection,
        ["lite:connection" "lite:transaction" "lite:executor" "lite:field" "lite:page"];
    a_transaction_neither_reads_nor_fills_on_postgres: Postgres, sqlx::Postgres, sqlx::PgConnection,
        ["pg:connection" "pg:transaction" "pg:executor" "pg:field" "pg:page"];
}

#[tokio::test]
async fn only_what_may_be_a_connection_goes_uncached() {
    struct Connection;
    struct Repository;
    #[derive(serde::Serialize)]
    struct Transaction {
        id: u64,
    }
    #[two_level_cached(key = "own:unknown", l1_ttl = "5m", l2_ttl = "30m", skip(_db, runs))]
    async fn unknown(_db: &Connection, runs: &Runs) -> usize {
        runs.bump()
    }
    #[two_level_cached(
        key = "own:said",
        l1_ttl = "5m",
        l2_ttl = "30m",
        skip(_db, runs),
        outside_transaction
    )]
    async fn said(_db: &mut Connection, runs: &Runs) -> usize {
        runs.bump()
    }
    #[two_level_cached(
        key = "own:data:<payment.id>",
        l1_ttl = "5m",
        l2_ttl = "30m",
        skip(_db, runs)
    )]
    async fn data(_db: &mut Repository, payment: &Transaction, runs: &Runs) -> usize {
        runs.bump() + payment.id as usize
    }
    let (cache, runs) = (Cache::builder().build().await.unwrap(), <[Runs; 3]>::default());
    for _ in 0..2 {
        cache.scope(unknown(&Connection, &runs[0])).await;
        cache.scope(said(&mut Connection, &runs[1])).await;
        cache.scope(data(&mut Repository, &Transaction { id: 1 }, &runs[2])).await;
    }
    assert_eq!(runs.map(|runs| runs.get()), [2, 1, 1]);
}

#[tokio::test]
async fn a_connection_in_a_field_is_found_however_the_body_names_it() {
    struct Transaction(Runs);
    struct Work {
        tx: Transaction,
        cfg: usize,
    }
    impl cached_runtime::SingleSource for Work {}
    impl Work {
        #[two_level_cached(key = "own:beside-cfg", l1_ttl = "5m", l2_ttl = "30m")]
        async fn beside_cfg(&self) -> usize {
            struct Row(usize);
            impl Row {
                fn get(&self) -> usize {
                    self.0
                }
            }
            #[cfg(any())]
            self.absent.bump();
            let runs = &self.tx;
            Row(runs.0.bump()).get() * self.cfg
        }

        #[two_level_cached(key = "own:in-a-macro", l1_ttl = "5m", l2_ttl = "30m")]
        async fn in_a_macro(&self) -> usize {
            tokio::select! { runs = async { self.tx.0.bump() } => runs }
        }

        #[two_level_cached(key = "own:in-a-pattern", l1_ttl = "5m", l2_ttl = "30m")]
        async fn in_a_pattern(&self) -> usize {
            let Self { tx, .. } = self;
            tx.0.bump()
        }
    }
    let (cache, work) = (
        Cache::builder().build().await.unwrap(),
        Work { tx: Transaction(Runs::default()), cfg: 1 },
    );
    for _ in 0..2 {
        cache
            .scope(async {
                (work.beside_cfg().await, work.in_a_macro().await, work.in_a_pattern().await)
            })
            .await;
    }
    assert_eq!(work.tx.0.get(), 6);
}
