use cached_runtime::two_level_cached;

#[two_level_cached(key = "list:<shop>", l1_ttl = "5s", l2_ttl = "30m")]
async fn list(shop: u64, page: u64) -> u64 {
    shop + page
}

fn main() {}
