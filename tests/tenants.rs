//! An installed cache beside tenants' scopes. Each test runs in a process of its own, since
//! `install` holds for all of it.

use cached_runtime::{Cache, cache_evict, spawn, two_level_cached};

#[two_level_cached(key = "row:<id>", l1_ttl = "1m", l2_ttl = "1m", skip(database))]
async fn row(database: &'static str, id: u8) -> String {
    database.into()
}

#[cache_evict(key = "row:<id>", again_after = "off")]
async fn write(id: u8) {}

async fn cache() -> Cache {
    Cache::builder().build().await.unwrap()
}

/// False in the parent, once the child has passed.
fn is_own_process() -> bool {
    if std::env::var_os("OWN_PROCESS").is_some() {
        return true;
    }
    let (program, test) = (std::env::current_exe().unwrap(), std::thread::current());
    let mut child = std::process::Command::new(program);
    let output =
        child.args(["--exact", test.name().unwrap()]).env("OWN_PROCESS", "1").output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(printed.contains("1 passed"), "{printed}");
    false
}

#[tokio::test]
async fn a_plain_task_reads_no_other_tenants_row_and_loses_no_eviction() {
    if !is_own_process() {
        return;
    }
    let (installed, north, south) = (cache().await, cache().await, cache().await);
    installed.install().unwrap();
    installed.scope(row("shared", 1)).await;
    assert_eq!(row("other", 1).await, "shared", "its own scope changes nothing");
    for (tenant, name) in [(&north, "north"), (&south, "south")] {
        assert_eq!(tenant.scope(async { tokio::spawn(row(name, 1)).await.unwrap() }).await, name);
        tenant.scope(async { spawn(row(name, 1)).await.unwrap() }).await;
        assert_eq!(tenant.scope(row("other", 1)).await, name);
    }
    north.scope(async { tokio::spawn(write(1)).await.unwrap() }).await;
    for cache in [north, installed] {
        assert_eq!(cache.scope(row("written", 1)).await, "written");
    }
}

#[tokio::test]
async fn a_fallback_is_used_beside_scopes() {
    if !is_own_process() {
        return;
    }
    let other = cache().await;
    other.scope(row("scoped", 1)).await;
    cache().await.install_as_fallback().unwrap();
    assert_eq!([row("first", 1).await, row("second", 1).await], ["first"; 2]);
}
