use cached_runtime::cache_evict;

struct Name;

#[cache_evict(key = "user:<name>", key = "friends:<name>")]
async fn rename(name: &Name) {}

#[cache_evict(key = "user:<id>", matches_reader(token))]
async fn log_out(id: u64) {}

fn main() {}
