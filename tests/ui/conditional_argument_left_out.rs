use cached_runtime::two_level_cached;

#[two_level_cached(key = "total:<year>", l1_ttl = "5s", l2_ttl = "30m")]
async fn total(year: u32, #[cfg(all())] tenant: u32) -> u32 {
    year + tenant
}

fn main() {}
