use cached_runtime::two_level_cached;

struct Name(String);

#[two_level_cached(key = "user:<name>", l1_ttl = "5s", l2_ttl = "30m")]
async fn user(name: &Name) -> usize {
    name.0.len()
}

fn main() {}
