use cached_runtime::two_level_cached;

#[two_level_cached(key = "product:<id>", l1_ttl = "1h", l2_ttl = "30m", null_ttl = "2h", hot_l1_ttl = "3h")]
async fn product(id: u64) -> Option<u64> {
    Some(id)
}

fn main() {}
