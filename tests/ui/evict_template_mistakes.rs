use cached_runtime::cache_evict;

#[cache_evict(key = "product:<idd>", prefix = "list:{id}", again = "1s")]
async fn save(id: u64) {
    let _ = id;
}

fn main() {}
