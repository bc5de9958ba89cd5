use cached_runtime::two_level_cached;

#[two_level_cached(key = "list:<shopp>", l1_ttl = "soon", l2_ttl = "30m", versoin = 2)]
async fn list(shop: u64, page: u64) -> u64 {
    shop + page
}

fn main() {}
