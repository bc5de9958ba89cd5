use cached_runtime::two_level_cached;

#[two_level_cached(key = "product:<id>", l1_ttl = "5 sek", l2_ttl = 30)]
async fn product(id: u64) -> Option<u64> {
    Some(id)
}

fn main() {}
