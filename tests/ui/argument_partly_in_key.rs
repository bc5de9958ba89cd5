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

impl Query {
    fn page(&self) -> u32 {
        self.page
    }

    fn normalized(&self) -> &Self {
        self
    }
}

#[two_level_cached(key = "bills:<page>", l1_ttl = "5s", l2_ttl = "30m", with(page = q.page()))]
async fn has_a_getter(q: &Query) -> u32 {
    q.page() + q.owner
}

#[two_level_cached(key = "mails:<q.page>", l1_ttl = "5s", l2_ttl = "30m", with(q = q.normalized()))]
async fn has_it_normalized(q: &Query) -> u32 {
    q.owner
}

struct Context {
    cache: cached_runtime::Cache,
    user: u32,
}

#[two_level_cached(key = "carts", l1_ttl = "5s", l2_ttl = "30m", cache = context.cache)]
async fn has_the_cache_in_it(context: &Context) -> u32 {
    context.user
}

fn main() {}
