//! Two functions with one template. In a binary of its own, since no cache can be built in it.

use cached_runtime::{BuildError, Cache, two_level_cached};

#[two_level_cached(key = "user:<id>", l1_ttl = "5s", l2_ttl = "1m", shared)]
async fn name(id: u64) -> String {
    format!("name {id}")
}

#[two_level_cached(key = "user:<user_id>", l1_ttl = "5s", l2_ttl = "1m")]
async fn email(user_id: u64) -> String {
    format!("email {user_id}")
}

#[tokio::test]
async fn is_refused_at_start_up_naming_both() {
    let Err(BuildError::ClashingTemplates(message)) = Cache::builder().build().await else {
        panic!("it was accepted")
    };
    for part in ["`name` (tests/clash.rs:5)", "`email` (tests/clash.rs:10)", "`shared`"] {
        assert!(message.contains(part), "{message}");
    }
    assert_ne!(name(1).await, email(1).await);
}
