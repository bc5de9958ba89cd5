//! What a task keeps of the context that it was started in.

use cached_runtime::{Cache, cache_evict, inherit, spawn, two_level_cached, write_scope};
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::world::{Db, Row, secs};

tokio::task_local!(static TENANT: &'static str);

fn tenant() -> &'static str {
    TENANT.try_with(|tenant| *tenant).unwrap_or("public")
}

#[tokio::test(start_paused = true)]
async fn a_reload_stores_nothing_from_another_context() {
    #[two_level_cached(key = "tasks:plan:<tenant>", with(tenant = tenant()), l1_ttl = "1s", l2_ttl = "1s", stale_while_revalidate = "1h", skip(n))]
    async fn plan(n: u8) -> (String, u8) {
        (tenant().into(), n)
    }
    #[two_level_cached(key = "tasks:strict:<owner>", with(owner = TENANT.get()), l1_ttl = "1s", l2_ttl = "1s", stale_while_revalidate = "1h", skip(n))]
    async fn strict(n: u8) -> (String, u8) {
        (tenant().into(), n)
    }
    let cache = Cache::builder().build().await.unwrap();
    for (n, expected) in [(1, 1), (2, 1), (3, 3), (4, 4)] {
        let both =
            cache.scope(TENANT.scope("north", async { [plan(n).await, strict(n).await] })).await;
        assert_eq!(both, [(); 2].map(|()| ("north".into(), expected)));
        sleep(secs(2)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_computed_from_arguments_still_reloads_in_the_background() {
    #[two_level_cached(key = "tasks:mail:<mail>", with(mail = mail.to_lowercase()), l1_ttl = "1s", l2_ttl = "1s", stale_while_revalidate = "1h", skip(n))]
    async fn by_mail(mail: &str, n: u8) -> u8 {
        n
    }
    let cache = Cache::builder().build().await.unwrap();
    for (n, expected) in [(1, 1), (2, 1), (3, 2), (4, 3)] {
        assert_eq!(cache.scope(by_mail(&String::from("A"), n)).await, expected);
        sleep(secs(2)).await;
    }
}

#[tokio::test]
async fn a_load_depends_on_what_its_tasks_read() {
    #[two_level_cached(key = "tasks:sum", l1_ttl = "1m", l2_ttl = "1m", skip(db))]
    async fn sum(db: &Db) -> u64 {
        let mut set = tokio::task::JoinSet::new();
        set.spawn(inherit(db.clone().row(1)));
        let rows: [Row; 2] =
            [spawn(db.clone().row(2)).await.unwrap(), set.join_all().await.remove(0)];
        rows.into_iter().flatten().flatten().sum()
    }
    let (cache, db) = (Cache::builder().build().await.unwrap(), Db::with_rows(3));
    assert_eq!(
        [cache.scope(sum(&db)).await, cache.scope(sum(&db)).await, db.queries() as u64],
        [30, 30, 2]
    );
    for (id, expected) in [(1, 20), (2, 0)] {
        db.set(id, 0);
        cache.invalidate(format!("row:{id}")).await;
        assert_eq!(cache.scope(sum(&db)).await, expected);
    }
}

#[cache_evict(key = "row:<id>", again_after = "off")]
async fn write_when_told(db: Db, id: u64, told: oneshot::Receiver<()>) {
    let _ = told.await;
    db.set(id, 1);
}

#[tokio::test]
async fn a_task_is_inside_the_write_scope_only_while_that_is_open() {
    let (cache, db) = (Cache::builder().build().await.unwrap(), Db::with_rows(3));
    let ((tell, told), (_, told_at_once)) = (oneshot::channel(), oneshot::channel());
    db.read(&cache, 1).await;
    let transaction = write_scope(async {
        let late = spawn(write_when_told(db.clone(), 2, told));
        spawn(write_when_told(db.clone(), 1, told_at_once)).await.unwrap();
        assert_eq!(spawn(db.clone().row(1)).await.unwrap(), Ok(Some(1)));
        assert!(cache.inspect("row:1").await.l1.is_some(), "the invalidation waits");
        [late]
    });
    let [late] = cache.scope(transaction).await;
    assert_eq!((db.read(&cache, 1).await, db.read(&cache, 2).await), (Some(1), Some(20)));
    drop(tell);
    late.await.unwrap();
    assert_eq!(db.read(&cache, 2).await, Some(1));
}

#[tokio::test]
async fn an_evict_that_leaves_its_scope_unfinished_invalidates_after_its_write() {
    let (cache, db, (tell, told)) =
        (Cache::builder().build().await.unwrap(), Db::with_rows(2), oneshot::channel());
    let mut write = Box::pin(cache.scope(write_when_told(db.clone(), 1, told)));
    assert!(write_scope(async { futures_util::poll!(&mut write) }).await.is_pending());
    assert_eq!(db.read(&cache, 1).await, Some(10));
    drop(tell);
    write.await;
    assert_eq!(db.read(&cache, 1).await, Some(1));
}

#[tokio::test]
async fn with_no_cache_installed_a_plain_tasks_eviction_is_not_lost() {
    let (cache, db) = (Cache::builder().build().await.unwrap(), Db::with_rows(2));
    db.read(&cache, 1).await;
    let write = write_when_told(db.clone(), 1, oneshot::channel().1);
    cache.scope(async { tokio::spawn(write).await.unwrap() }).await;
    assert_eq!(db.read(&cache, 1).await, Some(1));
}

#[tokio::test]
async fn a_plain_spawn_in_a_loader_is_part_of_its_load() {
    #[two_level_cached(key = "tasks:plain", l1_ttl = "1m", l2_ttl = "1m", skip(db))]
    async fn sum(db: &Db) -> u64 {
        struct Jobs;
        impl Jobs {
            fn spawn(&self, name: &str) {
                assert_eq!(name, "1");
            }
        }
        Jobs.spawn(1.to_string().as_str());
        let mut set = tokio::task::JoinSet::new();
        set.spawn(db.clone().row(1));
        let (second,) = tokio::join!(tokio::spawn::<_>(db.clone().row(2)));
        let third = [db.clone().row(3)].map(tokio::spawn).into_iter().next().unwrap();
        let zero = std::thread::scope(|threads| threads.spawn(|| 0).join().unwrap());
        let rows = [set.join_all().await.remove(0), second.unwrap(), third.await.unwrap()];
        zero + rows.into_iter().flatten().flatten().sum::<u64>()
    }
    let (cache, db) = (Cache::builder().build().await.unwrap(), Db::with_rows(4));
    assert_eq!(cache.scope(sum(&db)).await, 60);
    for (id, expected) in [(1, 50), (2, 30), (3, 0)] {
        db.set(id, 0);
        cache.invalidate(format!("row:{id}")).await;
        assert_eq!(cache.scope(sum(&db)).await, expected);
    }
}
