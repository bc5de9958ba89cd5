use cached_runtime::two_level_cached;

#[derive(serde::Serialize)]
struct Search(u32, #[serde(skip)] u32);

#[two_level_cached(key = "search:<search>", l1_ttl = "5s", l2_ttl = "30m", depends_on("all:<search>"))]
async fn search(search: &Search) -> u32 {
    search.1
}

fn main() {}
