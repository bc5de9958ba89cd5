use cached_runtime::two_level_cached;

#[derive(Debug)]
struct Query {
    page: u32,
    owner: u32,
}

#[two_level_cached(key = "invoices:<q.page>", l1_ttl = "5s", l2_ttl = "30m")]
async fn reads_a_field(q: &Query) -> u32 {
    q.page + q.owner
}

#[two_level_cached(key = "orders:<page>", l1_ttl = "5s", l2_ttl = "30m", with(page = q.page.min(9)))]
async fn passes_it_on(q: &Query) -> u32 {
    reads_a_field(q).await
}

#[two_level_cached(key = "notes:<q.page>", l1_ttl = "5s", l2_ttl = "30m")]
async fn formats_it(q: Query) -> String {
    format!("{q:?}")
}

#[two_level_cached(key = "tasks:<q.page>", l1_ttl = "5s", l2_ttl = "30m")]
async fn takes_it_apart(q: Query) -> u32 {
    let Query { page, owner } = q;
    page + owner
}

fn main() {}
