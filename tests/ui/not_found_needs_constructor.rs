use cached_runtime::two_level_cached;

#[two_level_cached(key = "product:<id>", l1_ttl = "5s", l2_ttl = "30m", not_found(Error::Missing(_)))]
async fn product(id: u64) -> Result<u64, String> {
    Ok(id)
}

fn main() {}
