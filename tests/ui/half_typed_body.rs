use cached_runtime::two_level_cached;

#[two_level_cached(key = "product:<id>", l1_ttl = "5s", l2_ttl = "30m")]
async fn product(id: u64) -> Option<u64> {
    id.
}

fn main() {
    let _call = product(1);
}
