use cached_runtime::two_level_cached;

struct Db(u64);

#[two_level_cached(key = "product:<id>", l1_ttl = "5s", l2_ttl = "30m", skip(db), stale_while_revalidate = "1m")]
async fn product(db: &Db, id: u64) -> u64 {
    db.0 + id
}

fn main() {}
