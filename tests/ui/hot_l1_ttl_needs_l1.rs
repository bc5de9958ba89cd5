use cached_runtime::two_level_cached;

#[two_level_cached(key = "product:<id>", l1_ttl = "off", l2_ttl = "30m", hot_l1_ttl = "1m")]
async fn product(id: u64) -> Option<u64> {
    Some(id)
}

fn main() {}
