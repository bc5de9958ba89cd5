use cached_runtime::two_level_cached;

#[two_level_cached(key = "product:<id>", l1_ttl = "5s", l2_ttl = "off", stale_while_revalidate = "1m", stale_if_error = "1h", codec = "json")]
async fn product(id: u64) -> Result<u64, String> {
    Ok(id)
}

fn main() {}
