//! Finds out which confirmed invalidations L2 has lost.
//!
//! After deliveries, an instance writes a checkpoint to each shard: the number of its last
//! confirmed name. A replica or a snapshot that has a checkpoint has all that came before it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use super::{Invalidator, items};
use crate::codec::marker_of;
use crate::key::Name;
use crate::l2::{L2Client, Op, PROBE, Reply};

const CHECKPOINT_EVERY: Duration = Duration::from_millis(100);
/// Without one, all that the journal has is replayed.
const CHECKPOINT_LIFE: Duration = Duration::from_secs(7 * 86_400);

/// By each checkpoint's key: the last number that it surely had, and its shard's replication id then.
pub(super) type Checkpoints = HashMap<Name, (u64, Option<String>)>;

impl Invalidator {
    fn checkpoint_key(&self, client: &L2Client, shard: usize) -> Option<Name> {
        client.session.key_on(shard, &format!("{PROBE}:sent:{:x}", self.id))
    }

    /// For a new session. A shard that is away has its turn when it is back, in a later one.
    pub(super) async fn replay_what_is_lost(&self, client: &L2Client, was_cut: bool) {
        let kept = async |shard: usize| {
            let key =
                self.checkpoint_key(client, shard).filter(|_| client.shards[shard].is_usable())?;
            let id = client.shards[shard].replication_id.clone();
            let (known, id_then) = self.checkpoints.lock().get(&key).cloned().unwrap_or_default();
            let hides_shards = hides_shards(client, shard);
            let is_proof =
                if hides_shards { !was_cut && client.shards.len() == 1 } else { id.is_some() };
            if is_proof && id == id_then {
                return None;
            }
            let mut kept = 0;
            if known > 0 && !hides_shards {
                let reply = client.run_one(Op::Get(key.clone())).await;
                kept = items::read(&reply).next().map_or(0, |(_, stored)| stored.min(known));
            }
            Some((key, (kept, id)))
        };
        let found = join_all((0..client.shards.len()).map(kept)).await;
        self.replay(client, &Vec::from_iter(found.iter().map(|shard| Some(shard.as_ref()?.1.0))));
        self.checkpoints.lock().extend(found.into_iter().flatten());
    }

    /// `kept` has, for each shard that may have lost something, the last number that it has not.
    fn replay(&self, client: &L2Client, kept: &[Option<u64>]) {
        let Some(least) = kept.iter().flatten().min() else { return };
        let lost = self.journal.lock().replay(|number, key| {
            let is_lost =
                |key: &str| kept[client.session.shard_of(key)].is_some_and(|kept| number > kept);
            number > *least && key.is_none_or(|key| is_lost(key) || is_lost(&marker_of(key)))
        });
        // L1 may have read what came back.
        self.apply_locally(&lost);
        self.has_keys.notify_one();
        self.has_prefixes.notify_one();
    }

    pub(super) async fn write_checkpoints(self: Arc<Self>, client: Arc<L2Client>) {
        loop {
            join_all(client.usable_shards().map(|shard| self.write_checkpoint(&client, shard)))
                .await;
            sleep(CHECKPOINT_EVERY).await;
            self.has_delivered.notified().await;
        }
    }

    async fn write_checkpoint(&self, client: &L2Client, shard: usize) -> Option<()> {
        let ((key, known), number) =
            (self.checkpoint(client, shard)?, self.journal.lock().confirmed);
        (number > known).then_some(())?;
        // The operations of one request run in any order, so the read has a request of its own.
        let stored = client.run_one(Op::Get(key.clone())).await;
        if stored.is_failure() {
            return None;
        }
        self.replay_if_behind(client, shard, &stored, known);
        let write = items::set(key.clone(), self.id, Some(number), CHECKPOINT_LIFE);
        if client.run_one(write).await.is_failure() {
            return None;
        }
        // Written after a failover that we have yet to notice, it would vouch for too much.
        let id = client.request(shard, client.session.ping(shard)).await?.replication_id;
        (id == client.shards[shard].replication_id)
            .then(|| _ = self.checkpoints.lock().insert(key, (number, id)))
    }

    /// For an instance that has stopped writing. A Cluster's listing shows its failovers.
    pub(super) async fn look_for_loss(&self, client: &L2Client) -> Option<()> {
        let (key, known) = self.checkpoint(client, 0).filter(|_| client.shards.len() == 1)?;
        (known > 0).then_some(())?;
        self.replay_if_behind(client, 0, &client.run_one(Op::Get(key)).await, known);
        Some(())
    }

    /// Its key, and the number that it is known to have had.
    fn checkpoint(&self, client: &L2Client, shard: usize) -> Option<(Name, u64)> {
        let key = self.checkpoint_key(client, shard).filter(|_| !hides_shards(client, shard))?;
        let known = self.checkpoints.lock().get(&key).map_or(0, |known| known.0);
        Some((key, known))
    }

    /// A proxy can fail over, and neither close a connection nor show a replication id.
    fn replay_if_behind(&self, client: &L2Client, shard: usize, checkpoint: &Reply, known: u64) {
        if let Some((_, stored)) =
            items::read(checkpoint).next().filter(|(_, stored)| *stored < known)
        {
            let kept = (0..client.shards.len()).map(|at| (at == shard).then_some(stored));
            self.replay(client, &Vec::from_iter(kept));
        }
    }
}

/// Whether several servers may be behind it, of which a checkpoint would speak for only one.
fn hides_shards(client: &L2Client, shard: usize) -> bool {
    client.session.has_slots()
        && (client.shards.len() == 1 || client.shards[shard].replication_id.is_none())
}
