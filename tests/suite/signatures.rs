//! P1: the signature is untouched, wherever the attribute stands.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;

use async_trait::async_trait;
use cached_runtime::{Cache, cache_evict, two_level_cached};
use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use test_servers::Redis;

use crate::world::{Db, DbError, Runs, on, secs};

/// Calls twice on one instance and once on another, and expects one load.
async fn assert_cached<T: PartialEq + std::fmt::Debug>(
    expected: T,
    call: impl AsyncFn(&Runs) -> T,
) {
    let (redis, runs) = (Redis::start(), Runs::default());
    let (a, b) = (on(&redis).await, on(&redis).await);
    for cache in [&a, &a, &b] {
        assert_eq!(cache.scope(call(&runs)).await, expected);
    }
    assert_eq!(runs.get(), 1);
    assert_eq!(b.stats().families.iter().map(|f| f.l2_hits).sum::<u64>(), 1);
}

fn is_send<F: Future + Send>(future: F) -> F {
    future
}

struct Repo {
    tenant: u32,
}

trait Finder {
    async fn find(&self, runs: &Runs, id: u64) -> u64;
}

impl Finder for Repo {
    #[two_level_cached(
        key = "sig:trait:<self.tenant>:<id>",
        l1_ttl = "5s",
        l2_ttl = "1m",
        skip(runs)
    )]
    async fn find(&self, runs: &Runs, id: u64) -> u64 {
        runs.bump();
        id + u64::from(self.tenant)
    }
}

#[tokio::test]
async fn a_method_in_a_trait_impl() {
    assert_cached(8, async |runs| is_send(Repo { tenant: 7 }.find(runs, 1)).await).await;
}

#[async_trait]
trait Dynamic: Sync {
    async fn sum(
        &self,
        runs: &Runs,
        pair: (u32, u32),
        name: &str,
    ) -> Result<Option<String>, DbError>;
    async fn change(&self, a: u32) -> Result<(), DbError>;

    #[two_level_cached(
        key = "sig:async-default:<id>",
        l1_ttl = "5s",
        l2_ttl = "1m",
        skip(self, runs)
    )]
    async fn provided(&self, runs: &Runs, mut id: u32) -> u32 {
        id += runs.bump() as u32;
        id
    }
}

#[async_trait]
impl Dynamic for Repo {
    #[two_level_cached(
        key = "sig:async:<self.tenant>:<a>:<b>:<name>",
        l1_ttl = "5s",
        l2_ttl = "1m",
        skip(runs)
    )]
    async fn sum(
        &self,
        runs: &Runs,
        (a, b): (u32, u32),
        name: &str,
    ) -> Result<Option<String>, DbError> {
        runs.bump();
        Ok(Some(format!("{name}{}", a + b + self.tenant)))
    }

    #[cache_evict(prefix = "sig:async:<self.tenant>:<a>:")]
    async fn change(&self, a: u32) -> Result<(), DbError> {
        Ok(())
    }
}

#[tokio::test]
async fn methods_under_async_trait() {
    let repo: &dyn Dynamic = &Repo { tenant: 1 };
    assert_cached(Ok(Some("x6".into())), async |runs| repo.sum(runs, (2, 3), "x").await).await;
    assert_cached(5, async |runs| repo.provided(runs, 4).await).await;

    let (cache, runs) = (Cache::builder().build().await.unwrap(), Runs::default());
    cache.scope(repo.sum(&runs, (2, 3), "x")).await.unwrap();
    cache.scope(repo.change(2)).await.unwrap();
    cache.scope(repo.sum(&runs, (2, 3), "x")).await.unwrap();
    assert_eq!(runs.get(), 2);
}

mod aliases {
    use super::*;

    type Result<T> = std::result::Result<T, DbError>;
    type Found = Result<Option<u64>>;

    #[two_level_cached(
        key = "sig:alias:<id>",
        l1_ttl = "5s",
        l2_ttl = "1m",
        null_ttl = "5s",
        skip(db)
    )]
    async fn find(db: &Db, id: u64) -> Found {
        let row = db.query(id).await?;
        Ok(row)
    }

    #[tokio::test]
    async fn an_alias_is_the_type_that_it_spells() {
        let (redis, db) = (Redis::start(), Db::default());
        let cache = on(&redis).await;
        db.set_down(true);
        assert_eq!(cache.scope(find(&db, 1)).await, Err(DbError::Down));
        db.set_down(false);
        assert_eq!(cache.scope(find(&db, 1)).await, Ok(None));
        assert_eq!(cache.scope(find(&db, 1)).await, Ok(None));
        assert_eq!(db.queries(), 2);
    }
}

mod lookalikes {
    use super::{Deserialize, Runs, Serialize, assert_cached, two_level_cached};

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    enum Result<T, E> {
        Ok(T),
        Err(E),
    }

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    enum Option<T> {
        None,
        Some(T),
    }

    #[two_level_cached(key = "sig:own-result", l1_ttl = "5s", l2_ttl = "1m", skip(runs))]
    async fn result(runs: &Runs) -> Result<u8, u8> {
        Result::Err(runs.bump() as u8)
    }

    #[two_level_cached(key = "sig:own-option", l1_ttl = "5s", l2_ttl = "1m", skip(runs))]
    async fn option(runs: &Runs) -> Option<u8> {
        runs.bump();
        Option::None
    }

    #[tokio::test]
    async fn a_users_own_result_or_option_is_a_plain_value() {
        assert_cached(Result::Err(1), result).await;
        assert_cached(Option::None, option).await;
    }
}

#[two_level_cached(key = "sig:mut:<page>:<name>", l1_ttl = "5s", l2_ttl = "1m", skip(runs))]
async fn consuming(runs: &Runs, mut page: u32, name: String) -> (u32, String) {
    runs.bump();
    page += 1;
    (page, name)
}

#[tokio::test]
async fn the_key_holds_what_the_caller_passed() {
    assert_cached((2, "a".into()), async |runs| consuming(runs, 1, "a".into()).await).await;
    let redis = Redis::start();
    on(&redis).await.scope(consuming(&Runs::default(), 1, "a".into())).await;
    assert_eq!(redis.keys(), ["sig:mut:1:a"]);
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Point {
    x: i32,
    r#type: char,
}

impl Point {
    #[two_level_cached(key = "sig:assoc:<x>:<type>", l1_ttl = "5s", l2_ttl = "1m", skip(runs))]
    async fn mirrored(runs: &Runs, Point { x, r#type }: Point, _: ()) -> Option<Arc<Self>> {
        runs.bump();
        Some(Arc::new(Self { x: -x, r#type }))
    }
}

#[tokio::test]
async fn patterns_and_self_in_the_return_type() {
    let expected = Some(Arc::new(Point { x: -3, r#type: 'p' }));
    assert_cached(expected, async |runs| {
        Point::mirrored(runs, Point { x: 3, r#type: 'p' }, ()).await
    })
    .await;
}

trait Table: Clone + PartialEq + Send + Sync + Serialize + DeserializeOwned + 'static {
    fn select(id: u64) -> Self;

    #[two_level_cached(key = "sig:table:<id>", l1_ttl = "5s", l2_ttl = "1m")]
    fn read(id: u64) -> impl Future<Output = Result<Self, DbError>> + Send {
        async move { Ok(Self::select(id)) }
    }

    #[two_level_cached(key = "sig:<Self>:<id>", l1_ttl = "5s", l2_ttl = "1m")]
    fn label(id: u64) -> BoxFuture<'static, String> {
        Box::pin(async move { serde_json::to_string(&Self::select(id)).unwrap() })
    }
}

macro_rules! table {
    ($module:ident, $factor:literal) => {
        mod $module {
            #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
            pub struct Entity(pub u64);

            impl super::Table for Entity {
                fn select(id: u64) -> Self {
                    Self(id * $factor)
                }
            }
        }
    };
}

table!(users, 2);
table!(orders, 3);

struct Generic<T>(PhantomData<T>);

impl<T: Table> Generic<T> {
    /// Nothing in the signature says that this depends on `T`.
    #[two_level_cached(key = "sig:count", l1_ttl = "5s", l2_ttl = "1m")]
    async fn count() -> String {
        serde_json::to_string(&T::select(1)).unwrap()
    }
}

#[tokio::test]
async fn each_table_gets_its_own_rows() {
    let redis = Redis::start();
    for cache in [on(&redis).await, on(&redis).await] {
        for _ in 0..2 {
            assert_eq!(cache.scope(users::Entity::read(5)).await, Ok(users::Entity(10)));
            assert_eq!(cache.scope(orders::Entity::read(5)).await, Ok(orders::Entity(15)));
            assert_eq!(cache.scope(users::Entity::label(5)).await, "10");
            assert_eq!(cache.scope(orders::Entity::label(5)).await, "15");
            assert_eq!(cache.scope(Generic::<users::Entity>::count()).await, "2");
            assert_eq!(cache.scope(Generic::<orders::Entity>::count()).await, "3");
        }
        assert_eq!(cache.stats().families.iter().map(|f| f.l1_hits).sum::<u64>(), 6);
    }
    assert_eq!(redis.command(&["EXISTS", "sig:Entity:5"]), "1");
}

#[two_level_cached(key = "sig:impl:<name>", l1_ttl = "5s", l2_ttl = "1m", with(name = name.as_ref()), skip(runs, _executor))]
async fn by_name<X>(
    runs: &Runs,
    _executor: X,
    name: impl AsRef<str>,
) -> Result<usize, impl std::fmt::Debug> {
    runs.bump();
    Ok::<_, DbError>(name.as_ref().len())
}

#[two_level_cached(key = "sig:generic:<id>", l1_ttl = "5s", l2_ttl = "1m")]
async fn describe<K: Serialize + std::fmt::Debug>(id: K) -> String {
    format!("{id:?}")
}

#[two_level_cached(key = "sig:typed:<T>:<N>", l1_ttl = "5s", l2_ttl = "1m")]
async fn select<T: Table, const N: u64>() -> T {
    T::select(N)
}

#[tokio::test]
async fn generic_arguments() {
    #[derive(Debug, Serialize)]
    #[serde(transparent)]
    struct UserId(u64);
    #[derive(Debug, Serialize)]
    #[serde(transparent)]
    struct OrderId(u64);

    let (redis, runs) = (Redis::start(), Runs::default());
    let calls = async {
        assert_eq!(by_name(&runs, 1, "abc").await.unwrap(), 3);
        assert_eq!(by_name(&runs, (), String::from("abc")).await.unwrap(), 3);
        assert_eq!(describe(UserId(1)).await, "UserId(1)");
        assert_eq!(describe(OrderId(1)).await, "OrderId(1)");
        assert_eq!(describe(1).await, "1");
        assert_eq!(describe("1").await, "\"1\"");
        assert_eq!(select::<users::Entity, 2>().await, users::Entity(4));
        assert_eq!(select::<orders::Entity, 2>().await, orders::Entity(6));
    };
    on(&redis).await.scope(calls).await;
    assert_eq!(runs.get(), 1);
}

#[two_level_cached(key = "sig:boxed:<text>", l1_ttl = "5s", l2_ttl = "1m", skip(runs))]
async fn boxed_error(runs: &Runs, text: &str) -> Result<u32, Box<dyn std::error::Error>> {
    runs.bump();
    tokio::task::yield_now().await;
    Ok(text.parse::<u32>()?)
}

#[cache_evict(key = "sig:boxed:<text>")]
async fn boxed_error_writer(text: &str) -> Result<u32, Box<dyn std::error::Error>> {
    Ok(text.parse::<u32>()?)
}

#[two_level_cached(key = "sig:borrowed:<text>", l1_ttl = "5s", l2_ttl = "1m")]
async fn borrowed_error(text: &str) -> Result<u32, &str> {
    text.parse().map_err(|_| text)
}

#[two_level_cached(key = "sig:local:<id>", l1_ttl = "5s", l2_ttl = "1m", skip(runs), with(id = *id))]
async fn not_send(runs: &Runs, id: Rc<u8>) -> u8 {
    tokio::task::yield_now().await;
    *id + runs.bump() as u8
}

#[tokio::test]
async fn sendness_and_error_types_are_the_bodys_own() {
    assert_cached(7, async |runs| is_send(boxed_error(runs, "7")).await.unwrap()).await;
    assert_cached(2, async |runs| not_send(runs, Rc::new(1)).await).await;
    assert!(is_send(boxed_error_writer("x")).await.is_err());
    let cache = Cache::builder().build().await.unwrap();
    assert_eq!(cache.scope(borrowed_error(&String::from("x"))).await, Err("x"));
}

#[tracing::instrument(skip(runs))]
#[two_level_cached(key = "sig:span-above:<id>", l1_ttl = "5s", l2_ttl = "1m", skip(runs))]
async fn span_above(runs: &Runs, id: u8) -> Result<u8, DbError> {
    Ok(id + runs.bump() as u8)
}

#[two_level_cached(key = "sig:span-below:<id>", l1_ttl = "5s", l2_ttl = "1m", skip(runs))]
#[tracing::instrument(skip(runs), err)]
async fn span_below(runs: &Runs, id: u8) -> Result<u8, DbError> {
    Ok(id + runs.bump() as u8)
}

#[tokio::test]
async fn beside_instrument() {
    assert_cached(Ok(2), async |runs| span_above(runs, 1).await).await;
    assert_cached(Ok(2), async |runs| span_below(runs, 1).await).await;
}

mod renamed {
    pub use cached_runtime as runtime;
}

struct Service {
    cache: Cache,
    ttl: std::time::Duration,
}

impl Service {
    #[two_level_cached(
        key = "sig:own-cache:<page>", l1_ttl = self.ttl, l2_ttl = self.ttl * 2, skip(runs),
        when = page <= 3, cache = self.cache, crate = renamed::runtime
    )]
    async fn page(&self, runs: &Runs, page: u32) -> usize {
        runs.bump()
    }
}

#[tokio::test]
async fn own_cache_computed_ttls_and_when() {
    let (cache, runs) = (Cache::builder().build().await.unwrap(), Runs::default());
    let service = Service { cache: cache.clone(), ttl: secs(60) };
    assert_eq!([service.page(&runs, 3).await, service.page(&runs, 3).await], [1, 1]);
    assert_eq!([service.page(&runs, 4).await, service.page(&runs, 4).await], [2, 3]);
    let off = Service { cache, ttl: secs(0) };
    assert_eq!([off.page(&runs, 1).await, off.page(&runs, 1).await], [4, 5]);
    assert_eq!(cached_runtime::key!("a:<off.ttl>", crate = renamed::runtime).as_str(), "a:0,0");
}

#[two_level_cached(key = "sig:filter", l1_ttl = "5s", l2_ttl = "off", skip(runs))]
async fn word_filter(runs: &Runs) -> Result<regex::Regex, regex::Error> {
    runs.bump();
    regex::Regex::new("a+")
}

#[tokio::test]
async fn a_value_without_serde_stays_in_l1() {
    let (redis, runs) = (Redis::start(), Runs::default());
    let cache = on(&redis).await;
    for _ in 0..2 {
        assert!(cache.scope(word_filter(&runs)).await.unwrap().is_match("aa"));
    }
    assert_eq!((runs.get(), redis.keys().len()), (1, 0));
}

#[two_level_cached(key = "sig:fibonacci:<n>", l1_ttl = "5s", l2_ttl = "1m")]
async fn fibonacci(n: u64) -> u64 {
    if n < 2 { n } else { fibonacci(n - 1).await + fibonacci(n - 2).await }
}

macro_rules! chain {
    ($last:ident $key:literal) => {
        #[two_level_cached(key = $key, l1_ttl = "5s", l2_ttl = "1m")]
        async fn $last(id: u64) -> Result<u64, DbError> {
            Ok(id)
        }
    };
    ($name:ident $key:literal $next:ident $($rest:tt)*) => {
        #[two_level_cached(key = $key, l1_ttl = "5s", l2_ttl = "1m")]
        async fn $name(id: u64) -> Result<u64, DbError> {
            Ok($next(id).await? + 1)
        }
        chain!($next $($rest)*);
    };
}

chain! {
    n1 "n1:<id>" n2 "n2:<id>" n3 "n3:<id>" n4 "n4:<id>" n5 "n5:<id>" n6 "n6:<id>" n7 "n7:<id>"
    n8 "n8:<id>" n9 "n9:<id>" n10 "n10:<id>" n11 "n11:<id>" n12 "n12:<id>"
}

#[tokio::test]
async fn deep_nesting_and_recursion() {
    let cache = Cache::builder().build().await.unwrap();
    assert_eq!(cache.scope(is_send(n1(0))).await, Ok(11));
    assert_eq!(cache.scope(fibonacci(30)).await, 832_040);
    assert_eq!(cache.stats().family("sig:fibonacci:<n>").unwrap().loads, 31);
}

#[two_level_cached(key = "sig:bare:<ids>", l1_ttl = "5s", l2_ttl = "1m", each = ids, skip(runs))]
async fn bare_batch(runs: &Runs, ids: Vec<u64>) -> HashMap<u64, usize> {
    ids.into_iter().map(|id| (id, runs.bump())).collect()
}

#[tokio::test]
async fn with_no_cache_functions_just_run() {
    let runs = Runs::default();
    assert_eq!(
        [consuming(&runs, 1, "a".into()).await.0, consuming(&runs, 1, "a".into()).await.0],
        [2, 2]
    );
    assert_eq!(bare_batch(&runs, vec![1]).await, HashMap::from([(1, 3)]));
    assert!(Cache::current().is_none());
}

#[async_trait]
trait Stock: Sync {
    #[two_level_cached(key = "sig:stock:<ids>", l1_ttl = "5s", l2_ttl = "1m", each = ids, skip(self, runs))]
    async fn stock(&self, runs: &Runs, _: String, ids: &[u64]) -> HashMap<u64, usize> {
        ids.iter().map(|id| (*id, runs.bump())).collect()
    }
}

impl Stock for Repo {}

#[cache_evict(key = "sig:handler:<id>")]
async fn handler(id: u64) -> impl axum::response::IntoResponse {
    #![allow(unused_variables)]
    let unused = id;
    axum::http::StatusCode::NO_CONTENT
}

#[tokio::test]
async fn a_batch_under_async_trait_and_a_writer_that_is_a_handler() {
    assert_cached([(4, 1)].into(), async |runs| {
        Repo { tenant: 0 }.stock(runs, String::new(), &[4]).await
    })
    .await;
    assert_eq!(
        axum::response::IntoResponse::into_response(is_send(handler(1)).await).status(),
        204
    );
}

macro_rules! finder {
    ($name:ident, $writer:ident, $key:expr, $runs:ident, $word:ident, $body:block) => {
        #[two_level_cached(key = $key, l1_ttl = "5s", l2_ttl = "1m", skip($runs))]
        async fn $name($runs: &Runs, $word: &str) -> Result<usize, ()> $body
        #[cache_evict(key = $key)]
        async fn $writer($runs: &Runs, $word: &str) -> Result<usize, ()> $body
    };
}

finder!(length, touch, "sig:block:<word>", runs, word, { Ok(word.len() * runs.bump()) });

#[two_level_cached(
    key = "sig:cfg:<id>",
    l1_ttl = "5s",
    l2_ttl = "1m",
    skip(runs, label),
    stale_while_revalidate = "1m"
)]
async fn conditional(
    runs: Arc<Runs>,
    id: usize,
    #[cfg(any())] tenant: u8,
    #[cfg(any())] label: &str,
) -> usize {
    #[cfg(any())]
    println!("{label} {tenant}");
    id + runs.bump()
}

#[derive(Debug, Serialize)]
enum Shape {
    Point,
}

#[two_level_cached(key = "sig:import:<shape>", l1_ttl = "5s", l2_ttl = "1m", skip(runs))]
async fn importing(runs: &Runs, shape: Shape) -> Option<Point> {
    use Shape::*;
    matches!(shape, Point).then(|| self::Point { x: runs.bump() as i32, r#type: 'p' })
}

#[tokio::test]
async fn bodies_from_macros_conditional_arguments_and_imports() {
    assert_cached(Ok(4), async |runs| length(runs, "four").await).await;
    assert_eq!(touch(&Runs::default(), "one").await, Ok(3));
    assert_cached(Some(Point { x: 1, r#type: 'p' }), async |runs| {
        importing(runs, Shape::Point).await
    })
    .await;
    let (cache, runs) = (Cache::builder().build().await.unwrap(), Arc::new(Runs::default()));
    for _ in 0..2 {
        assert_eq!(cache.scope(conditional(runs.clone(), 1)).await, 2);
    }
}

impl Repo {
    #[two_level_cached(
        key = "sig:static:<self.tenant>:<name>",
        l1_ttl = "5s",
        l2_ttl = "1m",
        skip(db)
    )]
    fn detached(&self, db: &Db, name: &str) -> impl Future<Output = String> + Send + use<> {
        let (address, db) = (format!("/{}/{name}", self.tenant), db.clone());
        async move { format!("{address} {:?}", db.query(0).await) }
    }

    #[cache_evict(key = "sig:static:<self.tenant>:<name>", again_after = "off")]
    fn forget(&self, name: String) -> BoxFuture<'static, usize> {
        let bytes = name.into_bytes();
        Box::pin(async move { bytes.len() })
    }
}

#[tokio::test]
async fn futures_that_borrow_nothing_look_the_key_up_when_they_are_polled() {
    let (cache, db) = (Cache::builder().build().await.unwrap(), Db::with_rows(1));
    let call = |tenant| cache.scope(Repo { tenant }.detached(&db, &String::from("a")));
    for (tenant, queries) in [(1, 1), (1, 1), (2, 2)] {
        let found = tokio::spawn(call(tenant)).await.unwrap();
        assert_eq!((found, db.queries()), (format!("/{tenant}/a Ok(Some(0))"), queries));
    }
    let (made_before, forget) = (call(1), Repo { tenant: 1 }.forget("a".into()));
    db.set(0, 5);
    tokio::spawn(cache.scope(forget)).await.unwrap();
    assert_eq!(made_before.await, "/1/a Ok(Some(5))");
}

#[path = "linked_twice.rs"]
mod in_the_binary;
#[allow(clippy::duplicate_mod)]
#[path = "linked_twice.rs"]
mod in_the_library;

#[tokio::test]
async fn a_function_that_is_linked_twice_does_not_clash_with_itself() {
    let (cache, runs) = (Cache::builder().build().await.unwrap(), Runs::default());
    assert_eq!(cache.scope(in_the_binary::item(&runs)).await, 1);
    assert_eq!(cache.scope(in_the_library::item(&runs)).await, 1);
}

#[derive(Clone, Copy)]
struct Query {
    page: u32,
    size: u32,
    trace: u8,
}

#[two_level_cached(key = "sig:partly:<query.page>:<size>", l1_ttl = "5s", l2_ttl = "1m", with(size = query.size.min(50)), skip(runs, query.trace))]
async fn partly_keyed(runs: &Runs, query: &Query) -> u32 {
    let Query { page, .. } = *query;
    tracing::trace!(trace = query.trace, "{}", query.page);
    let doubled = [page].map(|query| 2 * query);
    let query = doubled[0] + query.size.min(50);
    query + runs.bump() as u32
}

#[tokio::test]
async fn a_body_may_read_the_fields_that_are_keyed_or_skipped() {
    assert_cached(8, async |runs| partly_keyed(runs, &Query { page: 2, size: 3, trace: 1 }).await)
        .await;
}

#[tokio::test]
async fn computed_parts_may_fail_and_fields_may_be_logged() {
    struct Request {
        tenant: u32,
    }
    #[two_level_cached(
        key = "signatures:fallible:<tenant>:<n>", l1_ttl = "5s", l2_ttl = "1m", stale_while_revalidate = "1m",
        with(tenant = request.tenant, n = text.parse::<u32>()?)
    )]
    async fn single(request: &Request, text: &str) -> Result<usize, std::num::ParseIntError> {
        Ok(text.len())
    }
    #[two_level_cached(key = "signatures:parsed:<ids>", l1_ttl = "5s", l2_ttl = "1m", each = ids, with(ids = ids.parse::<u32>()?))]
    async fn batch(ids: &[String]) -> Result<HashMap<String, u8>, std::num::ParseIntError> {
        Ok(ids.iter().map(|id| (id.clone(), 1)).collect())
    }
    #[two_level_cached(key = "signatures:pairs:<ids.0>:<ids.1>:<request.tenant>", l1_ttl = "5s", l2_ttl = "1m", each = ids)]
    async fn pairs(request: &Request, ids: &[(u8, u8)]) -> HashMap<(u8, u8), u8> {
        tracing::info!(request = %request.tenant, "loading");
        ids.iter().map(|id| (*id, id.0 + id.1)).collect()
    }

    let (cache, request) = (Cache::builder().build().await.unwrap(), Request { tenant: 1 });
    assert_eq!(cache.scope(single(&request, "12")).await, Ok(2));
    assert!(cache.scope(single(&request, "x")).await.is_err());
    assert_eq!(cache.scope(batch(&["1".into()])).await, Ok([("1".into(), 1)].into()));
    assert_eq!(cache.scope(pairs(&request, &[(1, 2)])).await, [((1, 2), 3)].into());
}
