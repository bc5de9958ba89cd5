use cached_runtime::two_level_cached;

#[two_level_cached(key = "product:<id>", l1_ttl = "5s", l2_ttl = "30m", skip(pol))]
async fn product(pool: &str, id: u64) -> u64 {
    id + pool.len() as u64
}

fn main() {}
