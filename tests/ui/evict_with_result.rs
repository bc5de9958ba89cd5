use cached_runtime::cache_evict;

#[cache_evict(key = "product:<next>", with(next = result + 1))]
async fn insert() -> u64 {
    1
}

fn main() {}
