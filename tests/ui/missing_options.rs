use cached_runtime::two_level_cached;

#[two_level_cached(key = "product:<id>")]
async fn product(id: u64) -> Option<u64> {
    Some(id)
}

fn main() {}
