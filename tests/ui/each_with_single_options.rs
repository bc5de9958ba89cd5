use cached_runtime::two_level_cached;

#[two_level_cached(key = "product:<ids>", l1_ttl = "5s", l2_ttl = "30m", each = ids, stale_while_revalidate = "1m", stale_if_error = "1h", not_found(0))]
async fn products(ids: &[u64]) -> Vec<(u64, u64)> {
    ids.iter().map(|id| (*id, 1)).collect()
}

fn main() {}
