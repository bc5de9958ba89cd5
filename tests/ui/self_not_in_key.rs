use cached_runtime::two_level_cached;

struct Invoices {
    tenant: u32,
}

impl Invoices {
    #[two_level_cached(key = "<Self>:total:<year>", l1_ttl = "5s", l2_ttl = "30m")]
    async fn total(&self, year: u32) -> u32 {
        self.tenant + year
    }
}

fn main() {}
