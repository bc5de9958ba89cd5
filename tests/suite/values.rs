//! P5 and P9: a hit equals what was loaded, and other programs' values are left alone.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use cached_runtime::{Mode, two_level_cached};
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;
use test_servers::Redis;

use crate::world::{Db, Runs, World, eventually, on, settle, spawn_on};

#[two_level_cached(key = "values:text", l1_ttl = "1m", l2_ttl = "1m", skip(load))]
async fn text_from(load: impl Fn() -> String) -> String {
    load()
}

#[two_level_cached(key = "values:lists", l1_ttl = "1m", l2_ttl = "1m")]
async fn lists() -> Vec<Vec<u8>> {
    vec![vec![1, 2, 3], vec![4, 5]]
}

/// Says whether a second instance got `value` from L2, and fails if it got anything else.
macro_rules! travels {
    ($key:literal, $type:ty, $value:expr, $view:expr) => {{
        #[two_level_cached(key = $key, l1_ttl = "1m", l2_ttl = "1m")]
        async fn load() -> $type {
            $value
        }
        let (redis, view): (_, fn(&$type) -> _) = (Redis::start(), $view);
        let (a, b) = (on(&redis).await, on(&redis).await);
        let loaded = a.scope(load()).await;
        assert_eq!(view(&b.scope(load()).await), view(&loaded));
        b.stats().families[0].l2_hits == 1
    }};
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Loose {
    Number(u32),
    Text(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
enum Tagged {
    Circle { radius: f64, id: uuid::Uuid },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Awkward {
    #[serde(flatten)]
    rest: HashMap<String, u32>,
    loose: Vec<Loose>,
    tagged: Tagged,
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<String>,
    json: serde_json::Value,
    price: rust_decimal::Decimal,
    at: chrono::DateTime<chrono::Utc>,
}

fn awkward() -> Awkward {
    Awkward {
        rest: (0..9).map(|n| (n.to_string(), n)).collect(),
        loose: vec![Loose::Number(1), Loose::Text("1".into())],
        tagged: Tagged::Circle { radius: 0.1 + 0.2, id: uuid::Uuid::from_u128(7) },
        note: None,
        json: json!({"a": [1, -2, 0.5, null, {"b": "c"}]}),
        price: "19.990".parse().unwrap(),
        at: chrono::DateTime::from_timestamp(1_700_000_000, 123_456_789).unwrap(),
    }
}

#[tokio::test]
async fn serde_attributes_that_bincode_cannot_read() {
    assert!(travels!("values:awkward", Awkward, awkward(), Awkward::clone));
    assert!(travels!("values:json", serde_json::Value, awkward().json, |v| v.clone()));
    assert!(travels!("values:decimal", rust_decimal::Decimal, awkward().price, |v| v.to_string()));
    assert!(
        travels!("values:options", Vec<Option<Option<u8>>>, vec![None, Some(None)], |v| v.clone())
    );
}

fn raw(text: &str) -> Box<RawValue> {
    RawValue::from_string(text.into()).unwrap()
}

#[tokio::test]
async fn raw_json_is_stored() {
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Unit;
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Column(Box<RawValue>);
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Row {
        column: Column,
        optional: Option<Box<RawValue>>,
        by_pair: HashMap<(u8, u8), Box<RawValue>>,
        ratio: f32,
        unit: Unit,
        tagged: Tagged,
    }
    // JSON itself could hold none of `Some(null)`, a pair as a key, and an infinity.
    fn row() -> Row {
        Row {
            column: Column(raw(r#"{"b": 1.50,  "a": []}"#)),
            optional: Some(raw("null")),
            by_pair: [((1, 2), raw("1e400"))].into(),
            ratio: f32::INFINITY,
            unit: Unit,
            tagged: awkward().tagged,
        }
    }
    assert!(travels!("values:raw", Box<RawValue>, raw("[1]"), |v| v.to_string()));
    assert!(travels!("values:raw-row", Row, row(), |v| format!("{v:?}")));
    assert!(travels!("values:raw-list", Vec<Row>, vec![row(); 200], |v| format!("{v:?}")));
}

#[tokio::test]
async fn a_skipped_field_is_found_beside_raw_json_or_a_unit_struct() {
    #[derive(Clone, Serialize, Deserialize)]
    struct Row<T>(T, #[serde(skip)] u64);
    impl<T> std::fmt::Debug for Row<T> {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("***")
        }
    }
    type Raw = Row<Box<RawValue>>;
    type Marked = Row<std::marker::PhantomData<u8>>;

    assert!(!travels!("values:raw-skip", Raw, Row(raw("[1]"), 2), |v| v.1));
    assert!(!travels!("values:unit-skip", Marked, Row(Default::default(), 2), |v| v.1));
}

#[tokio::test]
async fn a_skipped_field_that_holds_something_keeps_the_value_out_of_l2() {
    #[derive(Clone, PartialEq, Serialize, Deserialize)]
    struct Compared(u8, #[serde(skip)] u8);
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Printed {
        #[serde(skip_serializing, default)]
        hash: String,
    }
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct WithNan(f64, #[serde(skip)] u8);

    assert!(!travels!("values:skip", Compared, Compared(1, 2), |v| v.1));
    assert!(travels!("values:skip-empty", Compared, Compared(1, 0), |v| v.1));
    assert!(!travels!("values:skip-debug", Printed, Printed { hash: "x".into() }, |v| v
        .hash
        .clone()));
    assert!(!travels!("values:skip-nan", WithNan, WithNan(f64::NAN, 2), |v| v.1));
}

#[tokio::test]
async fn a_skipped_field_is_found_where_debug_masks_it() {
    #[derive(Clone, Default)]
    struct Secret(String);
    impl std::fmt::Debug for Secret {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("***")
        }
    }
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Account {
        id: u32,
        #[serde(skip)]
        hash: Secret,
    }
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Pair(u64, #[serde(skip)] Secret);
    #[derive(Clone, Debug, Serialize, Deserialize)]
    enum Owner {
        Nobody,
        Team { name: char, members: Vec<Option<Arc<Account>>> },
    }
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Page {
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<String>,
        padded: (u64, u8),
        took: Duration,
        awkward: Awkward,
        owner: Owner,
    }
    fn account() -> Account {
        Account { id: 1, hash: Secret("x".into()) }
    }
    fn page(owner: Owner) -> Page {
        Page { note: None, padded: (1, 2), took: Duration::MAX, awkward: awkward(), owner }
    }
    let hashes = |page: &Page| match &page.owner {
        Owner::Team { members, .. } => members.iter().flatten().map(|a| a.hash.0.clone()).collect(),
        Owner::Nobody => Vec::new(),
    };

    assert!(!travels!("values:blind", Account, account(), |v| v.hash.0.clone()));
    assert!(!travels!("values:blind-pair", Pair, Pair(1, Secret("x".into())), |v| v.1.0.clone()));
    assert!(travels!("values:blind-whole", Page, page(Owner::Nobody), hashes));
    assert!(!travels!(
        "values:blind-deep",
        Page,
        page(Owner::Team { name: 'a', members: vec![None, Some(account().into())] }),
        hashes
    ));
}

#[tokio::test]
async fn unordered_and_irreflexive_values_are_stored() {
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Tags(HashSet<u32>, HashMap<u32, u32>);

    let tags =
        travels!("values:set", Tags, Tags((0..20).collect(), (0..20).zip(1..).collect()), |v| (
            v.0.clone(),
            v.1.clone()
        ));
    assert!(tags);
    assert!(travels!("values:nan", (f64, u8), (f64::NAN, 1), |v| (v.0.is_nan(), v.1)));
}

#[tokio::test]
async fn large_values_are_compressed_and_huge_ones_only_returned() {
    let redis = Redis::start();
    let (a, b) = (on(&redis).await, on(&redis).await);
    let text = "kettle ".repeat(300_000);
    a.scope(text_from(|| text.clone())).await;
    settle(&a).await;
    assert!(redis.command(&["STRLEN", "values:text"]).parse::<usize>().unwrap() < text.len() / 10);
    assert_eq!(b.scope(text_from(String::new)).await, text);
    assert_eq!(b.stats().families[0].entries, 0, "it is above l1_max_entry");

    a.invalidate("values:text").await;
    assert_eq!(a.scope(text_from(|| "x".repeat(9 << 20))).await.len(), 9 << 20);
    assert_eq!(a.stats().families[0].unstorable, 1);
    assert_eq!(b.scope(text_from(String::new)).await, "");
}

/// Two releases of one function. `shared` lets both be in this program.
macro_rules! releases {
    ($test:ident, $key:literal, { $($old:tt)* } $old_value:expr, { $($new:tt)* } $new_value:expr) => {
        mod $test {
            use super::*;
            releases!(@one old, $key, { $($old)* } $old_value);
            releases!(@one new, $key, { $($new)* } $new_value);

            #[tokio::test]
            async fn each_sees_only_right_values() {
                let redis = Redis::start();
                let (a, b) = (on(&redis).await, on(&redis).await);
                [&a, &b].into_iter().for_each(|cache| cache.set_mode(Mode::L2Only));
                for _ in 0..2 {
                    assert_eq!(a.scope(old::read()).await, old::value());
                    settle(&a).await;
                    assert_eq!(b.scope(new::read()).await, new::value());
                    settle(&b).await;
                }
                assert_eq!(b.stats().families[0].mismatches, 2);
                a.invalidate($key).await;
                assert_eq!(redis.keys().len(), 0);
            }
        }
    };
    (@one $module:ident, $key:literal, { $($type:tt)* } $value:expr) => {
        mod $module {
            use super::*;

            #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
            pub $($type)*

            pub fn value() -> Row {
                $value
            }

            #[two_level_cached(key = $key, l1_ttl = "1m", l2_ttl = "1m", shared)]
            pub async fn read() -> Row {
                value()
            }
        }
    };
}

releases!(swapped_fields, "values:swap",
    { struct Row { price: u64, stock: u64 } } Row { price: 1, stock: 2 },
    { struct Row { stock: u64, price: u64 } } Row { price: 1, stock: 2 });
releases!(inserted_variant, "values:variant",
    { enum Row { Draft, Paid } } Row::Paid,
    { enum Row { Draft, Sent, Paid } } Row::Paid);
releases!(renamed_option, "values:rename",
    { struct Row { name: Option<u8>, json: serde_json::Value } } Row { name: Some(1), json: json!(1) },
    { struct Row { title: Option<u8>, json: serde_json::Value } } Row { title: Some(1), json: json!(1) });
releases!(added_option, "values:add",
    { struct Row { json: serde_json::Value } } Row { json: json!(1) },
    { struct Row { json: serde_json::Value, #[serde(skip_serializing_if = "Option::is_none")] note: Option<u8> } } Row { json: json!(1), note: Some(1) });

#[two_level_cached(key = "values:cents", l1_ttl = "1m", l2_ttl = "1m", shared)]
async fn in_euros() -> u64 {
    5
}

#[two_level_cached(key = "values:cents", l1_ttl = "1m", l2_ttl = "1m", shared, version = 2)]
async fn in_cents() -> u64 {
    500
}

#[tokio::test]
async fn another_version_is_a_miss() {
    let redis = Redis::start();
    assert_eq!(on(&redis).await.scope(in_euros()).await, 5);
    assert_eq!(on(&redis).await.scope(in_cents()).await, 500);
}

#[two_level_cached(key = "values:readable", l1_ttl = "1m", l2_ttl = "1m", codec = "json")]
async fn readable() -> Awkward {
    awkward()
}

#[tokio::test]
async fn json_entries_can_be_read_by_people() {
    let redis = Redis::start();
    let (a, b) = (on(&redis).await, on(&redis).await);
    a.scope(readable()).await;
    settle(&a).await;
    assert!(redis.command(&["GET", "values:readable"]).contains(r#""price":"19.990""#));
    assert_eq!(b.scope(readable()).await, awkward());
    assert_eq!(b.stats().families[0].l2_hits, 1);
}

#[tokio::test]
async fn foreign_keys_are_never_touched() {
    let (redis, db) = (Redis::start(), Db::with_rows(4));
    let cache = on(&redis).await;
    redis.command(&["SET", "row:0", "message"]);
    redis.command(&["SET", "row:1", ""]);
    redis.command(&["HSET", "row:2", "field", "value"]);
    redis.command(&["SET", "row:3%dep", "mine"]);
    let dump = || {
        ["row:0", "row:1", "row:2", "row:3%dep"]
            .map(|key| (redis.bytes(&["DUMP", key]), redis.command(&["TTL", key])))
    };
    let before = dump();
    // Three at once make the very array that a client could take for a pub/sub message.
    assert_eq!(
        tokio::join!(db.read(&cache, 0), db.read(&cache, 1), db.read(&cache, 2)),
        (Some(0), Some(10), Some(20))
    );
    cache.invalidate_many(["row:0", "row:1", "row:2", "row:3"]).await;
    cache.invalidate_prefix("").await;
    assert_eq!(dump(), before);
    assert_eq!(cache.stats().families[0].l2_errors, 0);
}

#[tokio::test]
async fn damaged_entries_are_misses_and_get_repaired() {
    let redis = Redis::start();
    let cache = on(&redis).await;
    cache.set_mode(Mode::L2Only);
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..400 {
        assert_eq!(cache.scope(lists()).await, [&[1, 2, 3][..], &[4, 5]]);
        settle(&cache).await;
        let mut entry = redis.bytes(&["GET", "values:lists"]);
        assert!(entry.len() > 60, "round {round} left no entry");
        let (here, there) = (random.usize(4..entry.len()), random.usize(4..entry.len()));
        match round % 4 {
            0 => entry.truncate(here),
            1 => entry[here] ^= 1 << random.u8(..8),
            2 => entry.swap(here, there),
            _ => entry[here..].fill_with(|| random.u8(..)),
        }
        redis.command(&[b"SET".as_slice(), b"values:lists", &entry]);
    }
    assert!(cache.stats().families[0].mismatches > 200);
}

#[tokio::test]
async fn a_skipped_field_that_eq_ignores_is_found_by_debug() {
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Entity(u8, #[serde(skip)] [u8; 2]);
    impl PartialEq for Entity {
        fn eq(&self, other: &Self) -> bool {
            self.0 == other.0
        }
    }
    assert!(!travels!("values:by-id", Entity, Entity(1, [2, 3]), |v| v.1));
    assert!(travels!("values:by-id-empty", Entity, Entity(1, [0, 0]), |v| v.1));
}

/// Says whether a second call was answered by the cache.
macro_rules! is_kept {
    ($key:literal, $l2_ttl:literal, $type:ty, $value:expr) => {{
        #[two_level_cached(key = $key, l1_ttl = "1m", l2_ttl = $l2_ttl, skip(runs))]
        async fn load(runs: &Runs) -> $type {
            runs.bump();
            $value
        }
        let (cache, runs) = (World::Memory(Default::default()).instance().await, Runs::default());
        for _ in 0..2 {
            // Dropping a very deep value would overflow the stack, with or without a cache.
            std::mem::forget(cache.scope(load(&runs)).await);
        }
        runs.get() == 1
    }};
}

#[tokio::test]
async fn an_error_inside_a_wrapper_is_not_stored() {
    type Quote = Result<u8, String>;
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Job(Quote);
    assert!(is_kept!("values:ok-ok", "1m", Result<Quote, ()>, Ok(Ok(1))));
    assert!(is_kept!("values:recorded", "1m", Job, Job(Err("failed".into()))));
    assert!(!is_kept!("values:ok-err", "1m", Result<Quote, ()>, Ok(Err("busy".into()))));
    assert!(!is_kept!("values:some-err", "1m", Option<Quote>, Some(Err("busy".into()))));
    assert!(!is_kept!(
        "values:list-err",
        "1m",
        Arc<Vec<Quote>>,
        vec![Ok(1), Err("busy".into())].into()
    ));
    type Shared = Arc<Result<u8, std::io::Error>>;
    assert!(is_kept!("values:arc-ok", "off", Shared, Ok(1).into()));
    assert!(!is_kept!("values:arc-err", "off", Shared, Err(std::io::Error::other("busy")).into()));
}

#[tokio::test]
async fn an_error_inside_a_wrapper_is_not_shared_with_those_who_wait() {
    #[two_level_cached(key = "values:crowd", l1_ttl = "1m", l2_ttl = "1m", skip(db))]
    async fn quote(db: Db) -> Option<Result<u64, ()>> {
        Some(db.query(0).await.unwrap().ok_or(()))
    }
    let (cache, db) = (World::Memory(Default::default()).instance().await, Db::default());
    let (gate, first) = (db.hold_next_query(), spawn_on(&cache, quote(db.clone())));
    db.reached(1).await;
    db.set(0, 5);
    let second = spawn_on(&cache, quote(db.clone()));
    eventually("it waits", async || cache.stats().families[0].waits == 1).await;
    drop(gate);
    assert_eq!((first.await.unwrap(), second.await.unwrap()), (Some(Err(())), Some(Ok(5))));
}

#[tokio::test]
async fn deep_cyclic_and_heavily_shared_values_are_only_returned() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Chain(Option<Box<Chain>>);
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Graph(Vec<Arc<Graph>>);
    #[derive(Debug, Default)]
    struct Ring(std::sync::OnceLock<Arc<Ring>>);
    fn chain(links: usize) -> Chain {
        (0..links).fold(Chain(None), |rest, _| Chain(Some(rest.into())))
    }
    fn graph(layers: usize) -> Arc<Graph> {
        (0..layers).fold(Graph(vec![]).into(), |below, _| Graph(vec![below; 2]).into())
    }
    fn ring() -> Arc<Ring> {
        let ring = Arc::<Ring>::default();
        ring.0.set(ring.clone()).unwrap();
        ring
    }
    assert!(is_kept!("values:chain", "1m", Chain, chain(120)));
    assert!(!is_kept!("values:long-chain", "1m", Chain, chain(1_000_000)));
    assert!(is_kept!("values:graph", "1m", Arc<Graph>, graph(8)));
    assert!(!is_kept!("values:vast-graph", "off", Arc<Graph>, graph(60)));
    assert!(!is_kept!("values:ring", "off", Arc<Ring>, ring()));
}

#[tokio::test]
async fn a_cycle_through_a_lock_is_returned() {
    use std::sync::{Arc, Mutex};

    #[derive(Serialize)]
    struct Node(Mutex<Option<Arc<Node>>>);
    #[cached_runtime::two_level_cached(key = "values:locked-cycle", l1_ttl = "5m", l2_ttl = "off")]
    async fn ring() -> Arc<Node> {
        let node = Arc::new(Node(Mutex::new(None)));
        *node.0.lock().unwrap() = Some(node.clone());
        node
    }

    let cache = cached_runtime::Cache::builder().build().await.unwrap();
    assert!(cache.scope(ring()).await.0.lock().unwrap().take().is_some());
    assert_eq!(cache.stats().families[0].entries, 0);
}
