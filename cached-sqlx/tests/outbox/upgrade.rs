//! Upgrades a database that release 0.2.0 is following. `tests/compatibility/run` builds that
//! release's program, and names it in `RELEASED_FOLLOWER`.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use crate::stage::{eventually, product, products};

struct Released(Child);

impl Released {
    fn start(database: &str, redis: &str) -> Self {
        let mut command = Command::new(std::env::var("RELEASED_FOLLOWER").unwrap());
        Self(
            command
                .args([database, redis])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    /// It catches up first.
    fn product(&mut self, id: i64, now: u64) -> u64 {
        writeln!(self.0.stdin.as_mut().unwrap(), "{id} {now}").unwrap();
        BufReader::new(self.0.stdout.as_mut().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap()
            .parse()
            .unwrap()
    }
}

impl Drop for Released {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

on_each_database! {
    #[ignore = "it needs the repository's history"]
    async fn no_invalidation_is_lost(stage) {
        let start = || Released::start(&stage.db.url(), &stage.redis.url());
        let write = |id| stage.db.sql(&format!("UPDATE product SET price = price + 1 WHERE id = {id}"));
        let waiting = || stage.db.sql("SELECT count(*) FROM cached_outbox");
        assert_eq!([1, 2].map(|id| start().product(id, 0)), [0, 0]);
        write(1);
        assert_ne!(waiting(), "0");

        let outbox = products().retire_after(Duration::from_secs(5));
        outbox.install(&stage.pool).await.unwrap();
        let (cache, follower) = stage.instance(&outbox).await;
        assert_eq!(cache.scope(product(1, 1)).await, 1, "a row was waiting");

        let mut old = start();
        old.product(2, 1);
        products().install(&stage.pool).await.unwrap();
        write(2);
        assert_eq!(old.product(2, 2), 2, "the old release goes on following");
        write(2);
        follower.catch_up().await.unwrap();
        assert_eq!(cache.scope(product(2, 3)).await, 3, "and so does the new one");

        drop(old);
        eventually("the old triggers are gone", async || {
            outbox.install(&stage.pool).await.unwrap();
            write(3);
            waiting() == "0"
        })
        .await;

        // A rollback of the deploy, with a write in between.
        follower.catch_up().await.unwrap();
        cache.shutdown().await.unwrap();
        assert!(cache.scope(product(1, 4)).await <= 4);
        cache.shutdown().await.unwrap();
        drop(follower);
        write(1);
        assert_eq!(start().product(1, 5), 5);
    }
}
