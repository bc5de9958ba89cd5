use cached_runtime::two_level_cached;

#[two_level_cached(key = "product:<id>", l1_ttl = "5s", l2_ttl = "30m")]
async fn product(id: u64) -> impl std::fmt::Display {
    id
}

fn main() {}
