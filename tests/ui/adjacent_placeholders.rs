use cached_runtime::two_level_cached;

#[two_level_cached(key = "pair:<a>-<b>", l1_ttl = "5s", l2_ttl = "30m")]
async fn pair(a: u64, b: u64) -> u64 {
    a + b
}

fn main() {}
