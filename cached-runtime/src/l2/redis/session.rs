//! The store's operations, on Redis.

use std::slice::from_ref;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all, select_all, try_join_all};
use parking_lot::Mutex;

use super::RedisStore;
use super::command::{Command, array, number, operation, pair, replies, text};
use super::discover::Discovery;
use super::error::accepted;
use super::listen::{self, Tasks};
use super::node::Node;
use super::topology::Topology;
use crate::key::Name;
use crate::l2::{
    Answered, Cursor, Event, Listener, Op, PROBE, Page, Pong, Reply, Session, StoreError,
};

const CANARY: &str = "%canary";

pub(super) struct RedisSession {
    topology: Arc<Topology>,
    subscribers: Arc<[Node]>,
    prefix: String,
    channel: String,
    /// A key on each primary, for the heartbeat to write to.
    probes: Vec<Name>,
    /// With key tracking: a marker on each primary, and the tokens last seen in them. fred drops
    /// Redis's message about a `FLUSHALL`, so a changed token has to tell of it.
    canaries: Option<(Vec<Name>, Mutex<Vec<Bytes>>)>,
    listener: Listener,
    _tasks: Tasks,
}

impl RedisSession {
    pub async fn connect(
        store: &RedisStore,
        prefix: &str,
        listener: Listener,
    ) -> Result<Self, StoreError> {
        let (config, mut discovery, mut tasks) =
            (&store.target.config, Discovery::default(), Tasks::new());
        let topology = Arc::new(Topology::connect(store.target.clone(), &mut discovery).await?);
        // Pub/sub ignores the database number, and a Cluster passes it on to every node.
        let channel = format!("cached:{prefix}{}", config.database.unwrap_or(0));
        let mut subscribers = vec![listen::connect(config, &topology.nodes[0]).await?];
        listen::notices(&subscribers[0], &channel, &listener, &mut tasks).await?;
        for primary in topology.nodes.iter().filter(|_| store.tracking) {
            let node = listen::connect(config, primary).await?;
            listen::track(&node, primary, prefix, &listener, &mut tasks).await?;
            subscribers.push(node);
        }
        let subscribers: Arc<[Node]> = subscribers.into();
        tasks.spawn(report_end(topology.clone(), subscribers.clone(), discovery, listener.clone()));
        let probes = topology.key_on_each(prefix, PROBE);
        let canaries =
            store.tracking.then(|| (topology.key_on_each(prefix, CANARY), Mutex::default()));
        Ok(Self {
            topology,
            subscribers,
            prefix: prefix.into(),
            channel,
            probes,
            canaries,
            listener,
            _tasks: tasks,
        })
    }

    fn share_a_command(&self, a: &Op, b: &Op) -> bool {
        !self.topology.is_cluster() && operation(a) == operation(b)
    }

    /// Sorts the operations into as few commands as can be, and the replies back.
    async fn run_mixed(&self, ops: Vec<Op>) -> Vec<Reply> {
        let mut placed = Vec::from_iter(ops.into_iter().enumerate());
        placed.sort_by_key(|(_, op)| operation(op));
        let (places, ops): (Vec<usize>, Vec<Op>) = placed.into_iter().unzip();
        let groups = ops.chunk_by(|a, b| self.share_a_command(a, b));
        let answers = join_all(groups.map(|group| self.run_alike(group))).await;
        let mut replies = vec![Reply::Absent; places.len()];
        for (place, reply) in places.into_iter().zip(answers.into_iter().flatten()) {
            replies[place] = reply;
        }
        replies
    }

    async fn run_alike(&self, ops: &[Op]) -> Vec<Reply> {
        let or_failed = |answer: Result<_, StoreError>, count| {
            answer.unwrap_or_else(|error| vec![Reply::Failed(error.into()); count])
        };
        match self.run_together(ops).await {
            // One key that the ACL forbids must not fail the others.
            Err(error) if forbids_a_key(&error) => {
                let answers = join_all(ops.chunks(1).map(|op| self.run_together(op))).await;
                answers.into_iter().flat_map(|answer| or_failed(answer, 1)).collect()
            }
            answer => or_failed(answer, ops.len()),
        }
    }

    async fn run_together(&self, ops: &[Op]) -> Result<Vec<Reply>, StoreError> {
        let command = Command::for_ops(&self.prefix, ops);
        replies(
            accepted(self.topology.route(&self.prefix, ops[0].key(), command).await?)?,
            ops.len(),
        )
    }

    async fn delete_one(&self, key: &Name) -> Result<(), StoreError> {
        let command = Command::delete(&self.prefix, from_ref(key), &[], None);
        accepted(self.topology.route(&self.prefix, key, command).await?).map(drop)
    }

    /// Writes to a probe on every primary. `PING` alone passes while writes are paused.
    async fn probe(&self) -> Result<(), StoreError> {
        try_join_all(self.probes.iter().map(|key| self.delete_one(key))).await?;
        let Some((canaries, seen)) = &self.canaries else { return Ok(()) };
        let marks: Vec<Op> =
            canaries.iter().map(|key| Op::mark(key.clone(), Duration::from_secs(60))).collect();
        let replies = self.run(marks).await;
        let token = |reply| if let Reply::Marked(token, _) = reply { token } else { Bytes::new() };
        let tokens: Vec<Bytes> = replies.into_iter().map(token).collect();
        let before = std::mem::replace(&mut *seen.lock(), tokens.clone());
        if !before.is_empty() && before != tokens {
            (self.listener)(Event::Gap);
        }
        Ok(())
    }

    /// Every primary's replication id, which a restart or a failover changes.
    async fn replication_id(&self) -> Option<String> {
        let id = async |node: &Node| {
            let info = text(&node.call(Command::new("INFO", ["replication"])).await.ok()?).ok()?;
            Some(info.lines().find_map(|line| line.strip_prefix("master_replid:"))?.to_owned())
        };
        join_all(self.topology.nodes.iter().map(id)).await.into_iter().collect()
    }
}

fn forbids_a_key(error: &StoreError) -> bool {
    error.summary.ends_with("NOPERM") && error.detail.contains("key")
}

async fn report_end(
    topology: Arc<Topology>,
    subscribers: Arc<[Node]>,
    discovery: Discovery,
    listener: Listener,
) {
    let nodes = topology.nodes.iter().chain(subscribers.iter());
    let cause = tokio::select! {
        (cause, ..) = select_all(nodes.map(|node| Box::pin(node.ended()))) => cause,
        cause = topology.watch(discovery) => cause,
    };
    listener(Event::Lost(cause));
}

impl Session for RedisSession {
    fn run(&self, ops: Vec<Op>) -> BoxFuture<'_, Vec<Reply>> {
        if ops.chunk_by(|a, b| self.share_a_command(a, b)).count() == 1 {
            Box::pin(async move { self.run_alike(&ops).await })
        } else {
            Box::pin(self.run_mixed(ops))
        }
    }

    fn delete<'a>(
        &'a self,
        keys: &'a [Name],
        markers: &'a [Name],
        notice: Option<Bytes>,
    ) -> Answered<'a, ()> {
        Box::pin(async move {
            let (first, notice) =
                (&self.topology.nodes[0], notice.map(|notice| (&*self.channel, notice)));
            if !self.topology.is_cluster() {
                match first.call(Command::delete(&self.prefix, keys, markers, notice.clone())).await
                {
                    Err(error) if forbids_a_key(&error) => {}
                    answer => return answer.map(drop),
                }
            }
            for step in [keys, markers] {
                let results = join_all(step.iter().map(|key| self.delete_one(key))).await;
                // A key that this user may not touch holds no entry of this user's.
                results
                    .into_iter()
                    .filter_map(Result::err)
                    .find(|e| !forbids_a_key(e))
                    .map_or(Ok(()), Err)?;
            }
            if notice.is_some() {
                first.call(Command::delete(&self.prefix, &[], &[], notice)).await?;
            }
            Ok(())
        })
    }

    fn scan<'a>(&'a self, prefix: &'a str, suffix: &'a str, from: Cursor) -> Answered<'a, Page> {
        Box::pin(async move {
            let nodes = &self.topology.nodes;
            // A key that moves to a node already scanned is missed once, so a Cluster gets two rounds.
            let stops = nodes.len() * if self.topology.is_cluster() { 2 } else { 1 };
            let command = Command::scan(from.at, &[&self.prefix, prefix].concat(), suffix);
            let [cursor, keys] = pair(nodes[from.node % nodes.len()].call(command).await?)?;
            let next = match number(&cursor)? {
                0 => Some(Cursor { node: from.node + 1, at: 0 }).filter(|next| next.node < stops),
                at => Some(Cursor { at, ..from }),
            };
            let name = |key| Some(text(&key).ok()?.strip_prefix(&self.prefix)?.into());
            Ok(Page { keys: array(keys)?.into_iter().filter_map(name).collect(), next })
        })
    }

    fn ping(&self) -> Answered<'_, Pong> {
        Box::pin(async move {
            let alive = try_join_all(self.subscribers.iter().map(listen::confirm));
            let time = self.topology.nodes[0].call(Command::new("TIME", []));
            let (written, alive, time, replication_id) =
                tokio::join!(self.probe(), alive, time, self.replication_id());
            written.and(alive)?;
            let [seconds, micros] = pair(time?)?;
            Ok(Pong {
                now: number::<u64>(&seconds)? * 1_000 + number::<u64>(&micros)? / 1_000,
                replication_id,
            })
        })
    }
}
