//! The loop that checks a session: its shards, its subscriptions and the list of primaries.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::SetOnce;
use tokio::time::Instant;

use super::supervisor::{Connection, Supervisor, back_off, silence};
use super::{Pong, StoreError};
use crate::jobs::{Jobs, TICK};

const HEARTBEAT: Duration = Duration::from_millis(500);

impl Supervisor {
    /// It never returns. What it finds goes to the connection's signals.
    pub(super) async fn check_health<T>(&self, connection: &Connection) -> T {
        let Connection { client, failures, .. } = connection;
        let activity = &self.slot.activity;
        let mut jobs = Jobs::default();
        loop {
            for (shard, failure) in failures.iter().enumerate() {
                if failure.initialized() {
                    jobs.start_for(
                        "return",
                        shard,
                        back_off(),
                        self.look_for_return(connection, shard),
                    );
                    continue;
                }
                let ending = async move {
                    self.give_up(connection, shard, client.session.ended(shard).await)
                };
                jobs.start_for("end", shard, Duration::MAX, ending);
                if !client.shards[shard].is_usable() {
                    jobs.start_for("ping", shard, Duration::ZERO, self.ping(connection, shard));
                } else if !activity.is_idle() {
                    jobs.start_for("ping", shard, HEARTBEAT, self.ping(connection, shard));
                }
            }
            jobs.start(
                "subscriptions",
                activity.interval(HEARTBEAT),
                self.check_subscriptions(connection),
            );
            let listing = async { self.with_timeout(client.session.check_primaries()).await };
            jobs.start("primaries", activity.interval(2 * HEARTBEAT), listing);
            jobs.work_for(TICK).await;
        }
    }

    /// Only a ping that is answered in time closes the breaker: no caller is used as a probe.
    async fn ping(&self, connection: &Connection, place: usize) {
        let Connection { client, failures, signals, .. } = connection;
        let shard = &client.shards[place];
        let asked = Instant::now();
        let mut ping = client.session.ping(place);
        match shard.watchdog.watch(None, &mut ping).await {
            Ok(Ok(pong)) if pong.replication_id != shard.replication_id => {
                // The shard may have lost writes, and only a new session replays them.
                shard.open_breaker();
                let _ = signals.outdated.set(());
            }
            Ok(Ok(Pong { now, .. })) if !failures[place].initialized() => {
                shard.close_breaker();
                if client.usable_shards().next() == Some(place) {
                    client.clock.correct(now, asked);
                }
                if client.is_whole() {
                    self.report(None);
                }
            }
            Ok(Ok(_)) => {}
            Ok(Err(cause)) => self.give_up(connection, place, cause),
            Err(_) => {
                self.report(Some(silence()));
                if let Err(cause) = self.with_timeout(ping).await {
                    self.give_up(connection, place, cause);
                }
            }
        }
    }

    /// This session will not use `shard` again.
    fn give_up(
        &self,
        Connection { client, failures, signals, .. }: &Connection,
        shard: usize,
        cause: StoreError,
    ) {
        client.shards[shard].open_breaker();
        let _ = failures[shard].set(cause.clone());
        if failures.iter().all(SetOnce::initialized) {
            let _ = signals.lost.set(cause);
        } else {
            self.report(Some(cause));
        }
    }

    async fn look_for_return(&self, Connection { client, signals, .. }: &Connection, shard: usize) {
        if !signals.outdated.initialized()
            && self.with_timeout(client.session.try_anew(shard)).await.is_ok()
        {
            let _ = signals.outdated.set(());
        }
    }

    async fn check_subscriptions(&self, Connection { client, signals, .. }: &Connection) {
        let checks = client.session.check_subscriptions();
        let answers = join_all(checks.into_iter().map(|check| self.with_timeout(check))).await;
        let has_one = answers.iter().any(Result::is_ok);
        match answers.into_iter().find_map(Result::err) {
            Some(_) if has_one => _ = signals.outdated.set(()),
            Some(cause) => _ = signals.lost.set(cause),
            None => {}
        }
    }
}
