use cached_runtime::two_level_cached;

#[derive(Clone, serde::Serialize, serde::Deserialize)]
struct Product(u64);

#[two_level_cached(key = "product:<id>", l1_ttl = "5s", l2_ttl = "30m")]
async fn product(id: u64) -> Option<Product> {
    Some(Product(id))
}

fn main() {}
