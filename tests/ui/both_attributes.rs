use cached_runtime::{cache_evict, two_level_cached};

#[two_level_cached(key = "product:<id>", l1_ttl = "5s", l2_ttl = "30m")]
#[cache_evict(key = "list:<id>")]
async fn product(id: u64) -> u64 {
    id
}

fn main() {}
