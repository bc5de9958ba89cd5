use cached_runtime::cache_evict;

#[cache_evict(key = "pair:<ids>:<result>", each = ids)]
async fn save(ids: &[u64]) -> usize {
    ids.len()
}

fn main() {}
