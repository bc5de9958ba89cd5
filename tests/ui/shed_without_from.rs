use cached_runtime::two_level_cached;

struct Error;

#[two_level_cached(key = "product:<id>", l1_ttl = "5s", l2_ttl = "30m", max_loads = 4, shed_after = "200ms")]
async fn product(id: u64) -> Result<u64, Error> {
    Ok(id)
}

fn main() {}
