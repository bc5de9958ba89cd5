use cached_runtime::two_level_cached;

#[two_level_cached(key = "product:<id>", l1_ttl = "off", l2_ttl = "off")]
async fn product(id: u64) -> Option<u64> {
    Some(id)
}

fn main() {}
