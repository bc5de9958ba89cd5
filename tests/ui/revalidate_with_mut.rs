use cached_runtime::two_level_cached;

#[two_level_cached(key = "product:<id>", l1_ttl = "5s", l2_ttl = "30m", skip(log), stale_while_revalidate = "1m")]
async fn product(log: &mut Vec<u64>, id: u64) -> u64 {
    log.push(id);
    id
}

fn main() {}
