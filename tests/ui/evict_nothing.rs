use cached_runtime::cache_evict;

#[cache_evict()]
async fn save(id: u64) {
    let _ = id;
}

fn main() {}
