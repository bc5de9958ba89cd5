//! A module that is declared twice, as by a crate's `main.rs` and its `lib.rs`.

#[cached_runtime::two_level_cached(key = "sig:twice", l1_ttl = "5s", l2_ttl = "1m", skip(runs))]
pub async fn item(runs: &crate::world::Runs) -> usize {
    runs.bump()
}
