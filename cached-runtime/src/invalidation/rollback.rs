//! Finds out that L2 has gone back in time, as it does when it restarts from a snapshot.
//!
//! The instances whose invalidations it has lost may be gone, so nobody can replay those. Instead
//! every instance keeps a beat on each primary up to date: the time, and the server's id. A beat
//! that is older than its server, or than one seen earlier, has everything invalidated.

use std::collections::HashMap;

use bytes::Bytes;
use futures_util::future::join_all;

use super::{Invalidator, Owed, Targets, items};
use crate::clock::millis;
use crate::codec::CLOCK_ERROR;
use crate::function::FOREVER;
use crate::key::Name;
use crate::l2::{L2Client, Op, PROBE};

const BEAT_EVERY_MS: u64 = 1_000;
/// An ordinary failover loses less than this, and each instance replays its own part.
const ORDINARY_LOSS_MS: u64 = 3_000;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Beat {
    /// The id of the server's process, or zero if that is unknown.
    server: u128,
    time: u64,
}

/// By its key: the beat that this instance last saw or wrote, and has dealt with.
pub(super) type Beats = HashMap<Name, Beat>;

#[derive(Clone, Copy)]
pub(super) enum Look {
    /// Before a session is used. `was_cut` says that no earlier session has lasted until now.
    First {
        was_cut: bool,
    },
    Later,
}

impl Invalidator {
    pub(super) async fn look_for_rollbacks(&self, client: &L2Client, look: Look) {
        join_all(client.usable_shards().map(|shard| self.check_beat(client, shard, look))).await;
    }

    async fn check_beat(&self, client: &L2Client, shard: usize, look: Look) {
        let Some(key) = client.session.key_on(shard, &format!("{PROBE}:beat")) else { return };
        let reply = client.run_one(Op::Get(key.clone())).await;
        if reply.is_failure() {
            return;
        }
        let process = client.shards[shard].process;
        let now =
            Beat { server: process.map_or(0, |process| process.id), time: client.clock.now() };
        let stored = items::read(&reply).next().map(|(server, time)| Beat { server, time });
        let seen = self.beats.lock().get(&key).copied();
        let has_gone_back = match (stored, seen, look) {
            (Some(stored), Some(seen), _) if stored.time + ORDINARY_LOSS_MS < seen.time => true,
            (Some(stored), ..) if stored.server == now.server => false,
            (Some(stored), Some(seen), Look::Later) if stored == seen => false,
            // With no earlier beat to compare, a silence could hide any loss.
            (Some(stored), None, _) if stored.time + ORDINARY_LOSS_MS < now.time => true,
            // A replica was running when it got the beat. A server that was not has read it from a disk.
            (Some(stored), ..) => process.is_some_and(|process| {
                stored.time + millis(process.started.elapsed()) <= now.time + CLOCK_ERROR
            }),
            (None, Some(seen), Look::First { was_cut }) => {
                seen.server != now.server || (process.is_none() && was_cut)
            }
            // It was evicted, or never written.
            (None, ..) => false,
        };
        if has_gone_back {
            tracing::warn!("Redis has come back with older data, so all entries are invalidated");
            self.submit(&Targets::everything(), Owed::default());
        }
        self.beats.lock().insert(key.clone(), stored.unwrap_or(now));

        let is_due = stored.is_none_or(|stored| {
            let is_old = now.time.abs_diff(stored.time) >= BEAT_EVERY_MS;
            stored.server != now.server || (is_old && !self.l2.activity.is_idle())
        });
        // Until the old entries are gone, the old beat has to warn the other instances.
        if is_due && !self.is_pending(&"".into()) {
            let value = items::item(now.server, now.time);
            let write = Op::SetItem { key: key.clone(), expect: Bytes::new(), value, ttl: FOREVER };
            if !client.run_one(write).await.is_failure() {
                self.beats.lock().insert(key, now);
            }
        }
    }
}
