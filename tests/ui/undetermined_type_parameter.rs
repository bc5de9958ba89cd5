use cached_runtime::two_level_cached;

#[two_level_cached(key = "size", l1_ttl = "5s", l2_ttl = "30m")]
async fn size<T>() -> usize {
    size_of::<T>()
}

fn main() {}
