//! Finds out which confirmed invalidations L2 has lost, and replays them.
//!
//! After deliveries, an instance writes a checkpoint to each shard: the number of its last
//! confirmed name. A replica that has a checkpoint has all that came before it.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::join_all;

use super::{Invalidator, Target, items};
use crate::codec::marker_of;
use crate::key::Name;
use crate::l2::{L2Client, Op, PROBE, Reply};

/// Without one, the whole history is replayed.
const CHECKPOINT_LIFE: Duration = Duration::from_secs(7 * 86_400);

/// By their keys.
pub(super) type Checkpoints = HashMap<Name, Checkpoint>;

#[derive(Clone, Default)]
pub(super) struct Checkpoint {
    /// The last number that its shard surely had.
    number: u64,
    /// The shard's, at that time.
    replication_id: Option<String>,
}

impl Invalidator {
    /// Its key on `shard`, and what this instance knows of it.
    fn checkpoint(&self, client: &L2Client, shard: usize) -> Option<(Name, Checkpoint)> {
        let key = client.session.key_on(shard, &format!("{PROBE}:sent:{:x}", self.id))?;
        let known = self.checkpoints.lock().get(&key).cloned().unwrap_or_default();
        Some((key, known))
    }

    /// For a new session. A shard that is away has its turn when it is back, in a later one.
    pub(super) async fn replay_what_is_lost(&self, client: &L2Client, was_cut: bool) {
        let mut kept = vec![None; client.shards.len()];
        let reads = client.usable_shards().map(async |shard| {
            let (key, known) = self.checkpoint(client, shard)?;
            let replication_id = client.shards[shard].replication_id.clone();
            let hides_shards = hides_shards(client, shard);
            let id_is_proof = if hides_shards {
                !was_cut && client.shards.len() == 1
            } else {
                replication_id.is_some()
            };
            if id_is_proof && replication_id == known.replication_id {
                return None;
            }
            let mut number = 0;
            if known.number > 0 && !hides_shards {
                let stored = number_in(&client.run_one(Op::Get(key.clone())).await);
                number = known.number.min(stored.unwrap_or(0));
            }
            Some((shard, key, Checkpoint { number, replication_id }))
        });
        for (shard, key, checkpoint) in join_all(reads).await.into_iter().flatten() {
            kept[shard] = Some(checkpoint.number);
            self.checkpoints.lock().insert(key, checkpoint);
        }
        self.replay(client, &kept);
    }

    /// `kept` has, for each shard that may have lost something, the last number that it has not lost.
    fn replay(&self, client: &L2Client, kept: &[Option<u64>]) {
        let Some(least) = kept.iter().flatten().min() else { return };
        let is_lost = |number: u64, target: &Target| {
            let lacks =
                |key: &str| kept[client.session.shard_of(key)].is_some_and(|kept| number > kept);
            match target {
                Target::Key(key) if number > *least => lacks(key) || lacks(&marker_of(key)),
                _ => number > *least,
            }
        };
        let lost = self.change(|ledger| {
            let lost = ledger.history.take(is_lost);
            ledger.replay(&lost);
            lost
        });
        // L1 may have read what came back.
        self.apply_locally(&lost);
    }

    pub(super) async fn write_checkpoints(&self, client: &L2Client) {
        let shards = client.usable_shards().filter(|shard| !hides_shards(client, *shard));
        join_all(shards.map(|shard| self.write_checkpoint(client, shard))).await;
    }

    async fn write_checkpoint(&self, client: &L2Client, shard: usize) {
        let number = self.confirmed_count();
        let Some((key, known)) = self.checkpoint(client, shard) else { return };
        // The operations of one request run in any order, so the read has a request of its own.
        if number <= known.number
            || self.replay_if_behind(client, shard, &key, known.number).await.is_failure()
        {
            return;
        }
        if client
            .run_one(items::set(key.clone(), self.id, Some(number), CHECKPOINT_LIFE))
            .await
            .is_failure()
        {
            return;
        }
        // If it was written after a failover that we have yet to notice, it would vouch for too much.
        let replication_id = client.shards[shard].replication_id.clone();
        let pong = client.request(shard, client.session.ping(shard)).await;
        if pong.is_some_and(|pong| pong.replication_id == replication_id) {
            self.checkpoints.lock().insert(key, Checkpoint { number, replication_id });
        }
    }

    /// For an instance that has stopped writing. A Cluster's listing shows its failovers.
    pub(super) async fn look_for_loss(&self, client: &L2Client) {
        if !client.session.has_slots()
            && let Some((key, known)) = self.checkpoint(client, 0)
            && known.number > 0
        {
            self.replay_if_behind(client, 0, &key, known.number).await;
        }
    }

    /// Reads the checkpoint. A proxy can fail over, and neither close a connection nor show a
    /// replication id.
    async fn replay_if_behind(
        &self,
        client: &L2Client,
        shard: usize,
        key: &Name,
        known: u64,
    ) -> Reply {
        let reply = client.run_one(Op::Get(key.clone())).await;
        if let Some(stored) = number_in(&reply)
            && stored < known
        {
            let mut kept = vec![None; client.shards.len()];
            kept[shard] = Some(stored);
            self.replay(client, &kept);
        }
        reply
    }
}

fn number_in(checkpoint: &Reply) -> Option<u64> {
    items::read(checkpoint).next().map(|(_, number)| number)
}

/// Whether several servers may be behind it, of which a checkpoint would speak for only one.
fn hides_shards(client: &L2Client, shard: usize) -> bool {
    client.session.has_slots()
        && (client.shards.len() == 1 || client.shards[shard].replication_id.is_none())
}
