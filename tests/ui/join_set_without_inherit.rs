use cached_runtime::two_level_cached;

#[two_level_cached(key = "sum", l1_ttl = "5s", l2_ttl = "30m")]
async fn sum() -> u64 {
    let tasks: tokio::task::JoinSet<u64> = (0..3).map(|n| async move { n }).collect();
    tasks.join_all().await.iter().sum()
}

fn main() {}
