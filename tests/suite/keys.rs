//! P5: different key parts never give one key.

use std::collections::{BTreeMap, HashMap, HashSet};

use cached_runtime::{Cache, Policy, cache_evict, depends_on, hashed, key, two_level_cached};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::Serialize;
use test_servers::Redis;

use crate::world::{Runs, World, on, secs};

#[derive(Clone, Debug, PartialEq, Serialize)]
enum Filter {
    All,
    Named(String),
    Range(i8, i8),
    Nested {
        inner: Vec<Option<Option<String>>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        limit: Option<u8>,
        tail: Vec<Vec<String>>,
    },
    Labels(BTreeMap<String, String>),
}

#[test]
fn plain_parts_look_plain() {
    #[derive(Serialize)]
    struct Id(u64);
    let (id, name, uuid) = (Id(42), "kettle", uuid::Uuid::from_u128(1));
    assert_eq!(key!("pms:product:<id>").as_str(), "pms:product:42");
    assert_eq!(key!("{shop:<name>}:x").as_str(), "{shop:kettle}:x");
    assert_eq!(key!("u:<uuid>").as_str(), "u:00000000-0000-0000-0000-000000000001");
    let (some, none, list, filter) = (Some(-3), None::<u8>, [1, 2], Filter::Range(1, 2));
    assert_eq!(key!("k:<some>:<none>:<list>:<filter>").as_str(), "k:-3:%none:1,2:Range,1,2");
    let (text, id) = ("a:b %,{c}\n中*", (7, 8));
    assert_eq!(key!("k:<text>:<id.1>").as_str(), "k:a%3Ab%20%25%2C%7Bc%7D%0A中*:8");
}

#[test]
fn equal_sets_and_maps_give_one_key() {
    let keys: HashSet<_> = (0..20)
        .map(|_| {
            let set: HashSet<u8> = (0..9).collect();
            let map: HashMap<u8, u8> = (0..9).map(|n| (n, n)).collect();
            key!("k:<set>:<map>")
        })
        .collect();
    assert_eq!(keys.len(), 1);
}

type Parts = (String, Option<Filter>, Option<Vec<Option<String>>>);

#[two_level_cached(
    key = "keys:any:<parts.0>:<parts.1>:<parts.2>",
    l1_ttl = "1m",
    l2_ttl = "off",
    skip(parts)
)]
async fn echo_from_l1(parts: &Parts) -> Parts {
    parts.clone()
}

fn parts() -> impl Strategy<Value = Parts> {
    // Few and awkward, so that near collisions are common.
    let words = [
        "",
        ":",
        ",",
        "%",
        "a",
        "a,a",
        "a:a",
        "%3A",
        "%none",
        "%empty",
        "%(a%)",
        "All",
        "aaaaaaaa",
        "aaaaaaaaa",
    ];
    let text = || proptest::sample::select(words.to_vec()).prop_map(String::from);
    let list = move || proptest::collection::vec(text(), 0..3);
    let options =
        proptest::collection::vec(proptest::option::of(proptest::option::of(text())), 0..3);
    let filter = prop_oneof![
        Just(Filter::All),
        text().prop_map(Filter::Named),
        (-1..2_i8, -1..2_i8).prop_map(|(a, b)| Filter::Range(a, b)),
        (options, proptest::option::of(0..2_u8), proptest::collection::vec(list(), 0..3))
            .prop_map(|(inner, limit, tail)| Filter::Nested { inner, limit, tail }),
        proptest::collection::btree_map(text(), text(), 0..3).prop_map(Filter::Labels),
    ];
    (
        text(),
        proptest::option::of(filter),
        proptest::option::of(proptest::collection::vec(proptest::option::of(text()), 0..2)),
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 8, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 0, ..Default::default() })]

    #[test]
    fn different_parts_never_give_one_key(all in proptest::collection::vec(parts(), 2_000)) {
        let mut seen = HashMap::new();
        for parts in &all {
            let first = seen.entry(key!("k:<parts.0>:<parts.1>:<parts.2>")).or_insert(parts);
            prop_assert_eq!(*first, parts);
        }
        // L1 has its own, packed form of the key.
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let cache = Cache::builder().build().await.unwrap();
            for parts in &all {
                assert_eq!(cache.scope(echo_from_l1(parts)).await, *parts);
            }
            assert_eq!(cache.stats().families[0].loads, seen.len() as u64);
        });
    }
}

#[two_level_cached(key = "keys:pair:<a>:<b>", l1_ttl = "1m", l2_ttl = "1m", skip(runs))]
async fn pair(runs: &Runs, a: &str, b: Option<&str>) -> (String, Option<String>) {
    runs.bump();
    (a.chars().rev().take(9).collect(), b.map(String::from))
}

#[tokio::test]
async fn awkward_strings_make_usable_keys() {
    let (redis, runs) = (Redis::start(), Runs::default());
    let (a, b) = (on(&redis).await, on(&redis).await);
    let huge = ["a", "b"].map(|end| "x".repeat(1 << 20) + end);
    let cases = [
        ("x:y", Some("z")),
        ("x", Some("y:z")),
        ("x", None),
        ("x", Some("")),
        ("x", Some("None")),
        ("{tag}", None),
        ("*", None),
        ("a\nb", None),
        ("缓存", None),
        (&huge[0], None),
        (&huge[1], None),
    ];
    for cache in [&a, &a, &b] {
        for (first, second) in cases {
            let expected = (first.chars().rev().take(9).collect(), second.map(String::from));
            assert_eq!(cache.scope(pair(&runs, first, second)).await, expected);
        }
    }
    assert_eq!(runs.get(), cases.len());
    assert_eq!(a.stats().families[0].l1_hits, cases.len() as u64);
    let keys = redis.keys().join("\n");
    assert_eq!(keys.lines().count(), cases.len());
    assert!(keys.lines().all(|key| key.len() < 100 && !key.contains('{')), "{keys}");

    let star = "*";
    a.invalidate_prefix(key!("keys:pair:<star>")).await;
    assert_eq!(redis.keys().len(), cases.len() - 1);
}

#[two_level_cached(key = "keys:user:<name>", l1_ttl = "1m", l2_ttl = "1m")]
async fn user(name: &str) -> String {
    format!("user {name}")
}

#[two_level_cached(key = "keys:user:list", l1_ttl = "1m", l2_ttl = "1m")]
async fn user_list() -> String {
    "everyone".into()
}

#[tokio::test]
async fn two_functions_that_meet_in_one_key_never_read_each_other() {
    let redis = Redis::start();
    for _ in 0..3 {
        let cache = on(&redis).await;
        for _ in 0..2 {
            assert_eq!(cache.scope(user("list")).await, "user list");
            assert_eq!(cache.scope(user_list()).await, "everyone");
        }
    }
}

#[two_level_cached(key = "keys:session:<token>", l1_ttl = "1m", l2_ttl = "1m", with(token = hashed(token)))]
async fn session(token: &str) -> usize {
    token.len()
}

#[tokio::test]
async fn a_hashed_part_is_in_no_key() {
    let redis = Redis::start();
    on(&redis).await.scope(session("secret")).await;
    let token = hashed("secret");
    assert_eq!(redis.keys(), [key!("keys:session:<token>").as_str()]);
    assert_eq!(key!("s:<token>").as_str().len(), 2 + 64);
}

#[derive(Debug)]
struct Refuses;

impl Serialize for Refuses {
    fn serialize<S: serde::Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        Err(serde::ser::Error::custom("no"))
    }
}

#[two_level_cached(key = "keys:refused:<part>", l1_ttl = "1m", l2_ttl = "1m", skip(runs))]
async fn refused(runs: &Runs, part: Refuses) -> usize {
    runs.bump()
}

#[tokio::test]
async fn a_part_that_fails_to_serialize_is_not_cached() {
    let (cache, runs) = (Cache::builder().build().await.unwrap(), Runs::default());
    assert_eq!(cache.scope(refused(&runs, Refuses)).await, 1);
    assert_eq!(cache.scope(refused(&runs, Refuses)).await, 2);
}

#[tokio::test]
async fn equal_sets_hit_l1_and_values_that_only_look_alike_share_nothing() {
    #[two_level_cached(key = "keys:set:<set>:<json>", l1_ttl = "1m", l2_ttl = "1m")]
    async fn echo(set: HashSet<u8>, json: &serde_json::Value) -> String {
        format!("{} {json}", set.len())
    }
    let cache = Cache::builder().build().await.unwrap();
    for text in [r#"["1",1]"#, r#"[1,"1"]"#, r#"{"a":"1","b":1}"#, r#"{"a":1,"b":"1"}"#] {
        for _ in 0..5 {
            assert_eq!(
                cache.scope(echo((0..9).collect(), &text.parse().unwrap())).await,
                format!("9 {text}")
            );
        }
    }
    assert_eq!((cache.stats().families[0].loads, cache.stats().families[0].l1_hits), (4, 16));
}

#[derive(Clone, Debug, PartialEq, Hash, Serialize)]
#[serde(untagged)]
enum Owner {
    User(u8),
    Team(u8),
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct Masked(String);

impl Serialize for Masked {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str("***")
    }
}

/// It cannot be `Hash`, so only `Debug` shows the skipped fields.
#[derive(Clone, Debug, PartialEq, Serialize)]
struct Search {
    weight: f32,
    #[serde(skip)]
    roles: Vec<String>,
    #[serde(skip)]
    quotas: HashMap<char, u8>,
}

type Hiding = (Owner, Masked, Search);

#[two_level_cached(
    key = "keys:hiding:<owner>:<token>:<search>",
    l1_ttl = "1m",
    l2_ttl = "1m",
    skip(answer)
)]
async fn hiding(owner: &Owner, token: &Masked, search: &Search, answer: usize) -> usize {
    answer
}

fn hiding_parts() -> impl Strategy<Value = Hiding> {
    let text = || proptest::sample::select(vec!["a", "b", "a\", \"b", "{"]).prop_map(String::from);
    let owner = prop_oneof![Just(Owner::User(1)), Just(Owner::Team(1))];
    let quotas =
        proptest::collection::hash_map(proptest::sample::select(vec!['"', 'x']), 0..2_u8, 0..3);
    let search = (proptest::collection::vec(text(), 0..3), quotas)
        .prop_map(|(roles, quotas)| Search { weight: 0.5, roles, quotas });
    (owner, text().prop_map(Masked), search)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 0, ..Default::default() })]

    #[test]
    fn arguments_share_a_value_only_if_they_are_equal(all in proptest::collection::vec(hiding_parts(), 600)) {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let (a, b) = World::Memory(Default::default()).pair().await;
            b.set_mode(cached_runtime::Mode::L2Only);
            for (at, parts @ (owner, token, search)) in all.iter().enumerate() {
                let first_equal = all.iter().position(|other| other == parts).unwrap();
                assert!(all[b.scope(hiding(owner, token, search, first_equal)).await] == *parts);
                assert_eq!(a.scope(hiding(owner, token, search, at)).await, first_equal);
            }
        });
    }
}

#[tokio::test]
async fn a_map_with_an_order_of_its_own_keeps_it() {
    #[two_level_cached(key = "keys:sort:<by>", l1_ttl = "1m", l2_ttl = "1m")]
    async fn first(by: &indexmap::IndexMap<char, bool>) -> char {
        *by.keys().next().unwrap()
    }
    let cache = Cache::builder().build().await.unwrap();
    for order in [['a', 'b'], ['b', 'a']] {
        let by = order.map(|name| (name, true)).into();
        assert_eq!(cache.scope(first(&by)).await, order[0]);
        assert_eq!(key!("keys:sort:<by>").as_str(), "keys:sort:%(a,true%),%(b,true%)");
    }
}

#[two_level_cached(key = "keys:{place}:<name>:<id>", l1_ttl = "1m", l2_ttl = "1m", skip(runs))]
async fn place(runs: &Runs, name: &str, id: uuid::Uuid) -> usize {
    runs.bump()
}

#[tokio::test]
async fn text_that_is_not_escaped_reaches_the_entry_that_it_means() {
    let (cache, runs) = (Cache::builder().namespace("app").build().await.unwrap(), Runs::default());
    let (id, long) = (uuid::Uuid::max(), "x".repeat(200));
    for name in ["New York", "a,b", "100%", "https://a/{b}", &long] {
        let text = format!("keys:{{place}}:{name}:{id}");
        let shouted = format!("keys:{{place}}:{name}:{id:X}");
        for text in [&text, &shouted, &format!("{text}\n"), &format!("app:{text}")] {
            let before = cache.scope(place(&runs, name, id)).await;
            cache.invalidate(text).await;
            assert_eq!(cache.scope(place(&runs, name, id)).await, before + 1, "{text}");
        }
    }
    let before = cache.scope(place(&runs, "New York", id)).await;
    cache.invalidate(format!("keys:{{place}}:New Yor:{id}")).await;
    assert_eq!(cache.scope(place(&runs, "New York", id)).await, before);
    for prefix in ["keys:{place}:New Y", "keys:{place}:New York:"] {
        cache.invalidate_prefix(prefix).await;
        assert_eq!(cache.scope(place(&runs, "New York", id)).await, runs.get());
        assert!(runs.get() > before);
    }
}

#[tokio::test]
async fn a_writers_template_reaches_names_that_were_made_with_format() {
    #[two_level_cached(key = "keys:mayor:<city>", l1_ttl = "1m", l2_ttl = "1m", skip(runs))]
    async fn mayor(runs: &Runs, city: &str) -> usize {
        depends_on(format!("keys:city:{city}"));
        runs.bump()
    }
    #[cache_evict(key = "keys:city:<city>", again_after = "off")]
    async fn elect(city: &str) {}
    let (cache, runs) = (Cache::builder().build().await.unwrap(), Runs::default());
    let policy = Policy::new("cities", secs(60), secs(60));
    let both = async || {
        let by_hand =
            cache.get_or_load("keys:city:New York", &policy, async || Ok::<_, ()>(runs.bump()));
        (cache.scope(mayor(&runs, "New York")).await, by_hand.await.unwrap())
    };
    assert_eq!([both().await, both().await], [(1, 2); 2]);
    cache.scope(elect("New York")).await;
    assert_eq!(both().await, (3, 4));
}

#[tokio::test]
async fn a_secret_that_both_serde_and_debug_mask_is_not_cached() {
    struct Password(&'static str);
    impl Serialize for Password {
        fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.serialize_str("***")
        }
    }
    impl std::fmt::Debug for Password {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("Password([REDACTED])")
        }
    }
    #[two_level_cached(key = "keys:masked-twice:<password>", l1_ttl = "5m", l2_ttl = "5m")]
    async fn is_right(password: Password) -> bool {
        password.0 == "right"
    }

    let cache = Cache::builder().build().await.unwrap();
    assert!(cache.scope(is_right(Password("right"))).await);
    assert!(!cache.scope(is_right(Password("wrong"))).await);
}
