//! Writers that would evict nothing. In a binary of its own, since no cache can be built in it.

#![allow(dead_code)]

use cached_runtime::{BuildError, Cache, cache_evict, hashed, two_level_cached};

struct User {
    email: String,
}

impl User {
    fn id(&self) -> u64 {
        1
    }
}

#[two_level_cached(key = "login:<token>:<n>", l1_ttl = "5s", l2_ttl = "1m", with(token = hashed(token)))]
async fn login(token: &str, n: u8) {}

#[two_level_cached(
    key = "user:<id>", l1_ttl = "5s", l2_ttl = "1m", depends_on("mail:<email>"),
    with(id = user.id(), email = user.email.to_lowercase())
)]
async fn user(user: &User) {}

#[cache_evict(key = "login:<token>:1", key = "login:<token>:<n>")]
async fn wrong_without_hash(token: &str, n: u8) {}

#[cache_evict(prefix = "login:<token>:")]
async fn wrong_prefix(token: &str) {}

#[cache_evict(key = "mail:<email>")]
async fn wrong_case(email: &str) {}

#[cache_evict(key = "user:<id>", with(id = id.trim()))]
async fn wrong_with_trim(id: &str) {}

#[cache_evict(key = "user:<ids>")]
async fn wrong_without_each(ids: &[u64]) {}

#[cache_evict(key = "user:<result>")]
async fn wrong_result() -> Result<Vec<u64>, ()> {
    Ok(Vec::new())
}

#[cache_evict(key = "user:<ids>", key = "mail:<to>", each = ids, with(to = address.to_lowercase().to_owned()))]
async fn right(ids: Vec<u64>, address: &str) {}

#[cache_evict(prefix = "login:<hash>:", matches_reader(hash))]
async fn right_as_meant(hash: &str) {}

#[derive(Clone, Copy, Hash, serde::Serialize)]
enum Status {
    Open,
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("open")
    }
}

trait Normalize {
    fn normalized(&self) -> String;
}

impl Normalize for str {
    fn normalized(&self) -> String {
        self.to_lowercase()
    }
}

struct Search {
    tags: Vec<String>,
    user: User,
}

#[two_level_cached(
    key = "status:<status>", l1_ttl = "5s", l2_ttl = "1m", depends_on("city:<c>", "tags:<search.tags>", "owner:<id>"),
    with(status = status.to_string(), c = city.normalized(), id = search.user.id()), skip(city, search)
)]
async fn tickets(status: Status, city: &str, search: &Search) {}

#[cache_evict(key = "status:<status>")]
async fn wrong_without_display(status: Status) {}

#[cache_evict(key = "city:<city>")]
async fn wrong_without_method(city: &str) {}

#[cache_evict(key = "status:<status>", key = "tags:<tags>", key = "owner:<id>")]
async fn right_with_plain_values(status: &str, tags: &[String], id: u64) {}

#[tokio::test]
async fn are_refused_at_start_up_naming_both_places() {
    let Err(BuildError::MismatchedWriter(message)) = Cache::builder().build().await else {
        panic!("they were accepted")
    };
    let expected = [
        ("wrong_case", "`user` (", "only the reader calls `to_lowercase`"),
        ("wrong_prefix", "`login` (", "only the reader calls `hashed`"),
        ("wrong_result", "`user` (", "`each = result`"),
        ("wrong_with_trim", "`user` (", "only the writer calls `trim`"),
        ("wrong_without_display", "`tickets` (", "only the reader calls `to_string`"),
        ("wrong_without_each", "`user` (", "`each = ids`"),
        ("wrong_without_hash", "`login` (", "`matches_reader(token)`"),
        ("wrong_without_method", "`tickets` (", "only the reader calls `normalized`"),
    ];
    assert_eq!(message.lines().count(), expected.len(), "{message}");
    for (line, (writer, reader, advice)) in message.lines().zip(expected) {
        assert!([writer, reader, advice].iter().all(|part| line.contains(part)), "{line}");
        assert_eq!(line.matches("tests/mismatched_writers.rs:").count(), 2);
    }
}
