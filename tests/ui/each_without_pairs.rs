use cached_runtime::two_level_cached;

#[two_level_cached(key = "product:<ids>", l1_ttl = "5s", l2_ttl = "30m", each = ids)]
async fn products(ids: &[u64]) -> Vec<(u64, u64)> {
    ids.iter().map(|id| (*id, 1)).collect()
}

fn main() {}
