use cached_runtime::cache_evict;

#[cache_evict(key = "products", each = ids)]
async fn save(ids: &[u64]) {
    let _ = ids;
}

fn main() {}
