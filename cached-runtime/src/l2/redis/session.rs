//! The store's operations, on Redis.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all, select_all, try_join_all};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use xxhash_rust::xxh3::xxh3_128;

use super::RedisStore;
use super::command::{Command, array, number, operation, pair, replies, text};
use super::discover::AcrossSlots;
use super::listen::{self, Tasks};
use super::node::Node;
use super::topology::Topology;
use crate::key::Name;
use crate::l2::{Answered, Event, Listener, Op, PROBE, Pong, Process, Reply, Session, StoreError};

const CANARY: &str = "%canary";
/// On a Cluster, so that the loss of a primary loses no notices.
const SUBSCRIPTIONS: usize = 2;

/// The connections that messages come on.
struct Subscribers {
    /// Each of these brings every notice.
    notices: Vec<Node>,
    /// With key tracking, one for each primary.
    tracking: Vec<Node>,
}

pub(super) struct RedisSession {
    topology: Topology,
    subscribers: Arc<Subscribers>,
    prefix: String,
    channel: String,
    /// With key tracking: the token last seen in a marker on each primary. fred drops Redis's
    /// message about a `FLUSHALL`, so a changed token has to tell of it.
    canaries: Vec<Mutex<Option<Bytes>>>,
    listener: Listener,
    _tasks: Tasks,
}

impl RedisSession {
    pub async fn connect(
        store: &RedisStore,
        prefix: &str,
        listener: Listener,
    ) -> Result<Self, StoreError> {
        let login = &store.target.login;
        let mut tasks = Tasks::new();
        let topology = Topology::connect(store.target.clone(), prefix).await?;
        // Pub/sub ignores the database number, and a Cluster passes it on to every node.
        let channel = format!("cached:{prefix}{}", login.config.database.unwrap_or(0));
        let chosen = fastrand::choose_multiple(topology.connected(), SUBSCRIPTIONS);
        let tracked = if store.tracking { topology.connected().collect() } else { Vec::new() };
        let [notices, tracking] = [&chosen, &tracked].map(|primaries| {
            try_join_all(primaries.iter().map(|primary| listen::connect(login, primary)))
        });
        let (notices, tracking) = tokio::try_join!(notices, tracking)?;
        try_join_all(
            notices.iter().map(|node| listen::notices(node, &channel, &listener, &mut tasks)),
        )
        .await?;
        let pairs = tracking.iter().zip(tracked);
        try_join_all(
            pairs
                .map(|(node, primary)| listen::track(node, primary, prefix, &listener, &mut tasks)),
        )
        .await?;
        let mut canaries = Vec::new();
        if store.tracking {
            canaries.resize_with(topology.len(), Mutex::default);
            // An earlier session may not have tracked all of these primaries.
            listener(Event::Gap);
        }
        // A subscribed connection cannot log in again, so new credentials take a new session.
        let nodes = topology.connected().chain(&notices).chain(&tracking);
        if let Some(due) = nodes.filter_map(|node| node.renew_at).min() {
            let listener = listener.clone();
            tasks.spawn(async move {
                sleep_until(due).await;
                listener(Event::Outdated);
            });
        }
        let subscribers = Arc::new(Subscribers { notices, tracking });
        tasks.spawn(report_end(subscribers.clone(), listener.clone()));
        Ok(Self {
            topology,
            subscribers,
            prefix: prefix.into(),
            channel,
            canaries,
            listener,
            _tasks: tasks,
        })
    }

    /// Runs `groups`, each as one command.
    async fn run_groups(&self, groups: &[&[&Op]]) -> Vec<Reply> {
        let command = |at: usize| {
            (&**groups[at][0].key(), Command::for_ops(&self.prefix, &self.channel, groups[at]))
        };
        let answers = self.topology.route_all(&self.prefix, groups.len(), command).await;
        let mut all = Vec::with_capacity(groups.iter().map(|group| group.len()).sum());
        for (group, answer) in groups.iter().zip(answers) {
            match answer.and_then(|answer| replies(answer, group.len())) {
                Ok(replies) => all.extend(replies),
                // One key that the ACL forbids must not fail the others.
                Err(error) if forbids_a_key(&error) && group.len() > 1 => {
                    all.extend(Box::pin(self.run_groups(&Vec::from_iter(group.chunks(1)))).await);
                }
                Err(error) if forbids_a_key(&error) && !group[0].key().starts_with(PROBE) => {
                    all.push(match group[0] {
                        // A key that this user may not touch holds no entry of this user's.
                        Op::Delete(_) => Reply::Done,
                        _ => Reply::Failed(StoreError { is_permanent: false, ..error }.into()),
                    });
                }
                Err(error) => all.extend(vec![Reply::Failed(error.into()); group.len()]),
            }
        }
        all
    }

    async fn run_one(&self, op: Op) -> Result<Reply, StoreError> {
        match self.run_groups(&[&[&op]]).await.remove(0) {
            Reply::Failed(error) => Err(*error),
            reply => Ok(reply),
        }
    }

    /// Writes to `shard`. `PING` alone passes while writes are paused.
    async fn probe(&self, shard: usize) -> Result<(), StoreError> {
        let Some(probe) = self.key_on(shard, PROBE) else { return Ok(()) };
        self.run_one(Op::Delete(probe)).await?;
        if let Some(seen) = self.canaries.get(shard)
            && let Some(key) = self.key_on(shard, CANARY)
            && let Ok(Reply::Marked(token, _)) =
                self.run_one(Op::mark(key, Duration::from_secs(60))).await
            && seen.lock().replace(token.clone()).is_some_and(|before| before != token)
        {
            (self.listener)(Event::Gap);
        }
        Ok(())
    }
}

/// `None` if the server will not say.
async fn info(node: &Node, section: &str) -> Option<String> {
    text(&node.call(Command::new("INFO", [section])).await.ok()?).ok()
}

fn field<'a>(info: &'a str, name: &str) -> Option<&'a str> {
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}

fn forbids_a_key(error: &StoreError) -> bool {
    let words = super::error::unquoted(&error.detail);
    // The user's name comes before this word, and what was refused comes after it.
    let refused = words.rsplit("permission").next().unwrap_or_default();
    error.summary.ends_with("NOPERM") && refused.contains("key")
}

async fn report_end(subscribers: Arc<Subscribers>, listener: Listener) {
    let Subscribers { notices, tracking } = &*subscribers;
    let mut ends: Vec<BoxFuture<'_, StoreError>> = Vec::new();
    ends.push(Box::pin(async { join_all(notices.iter().map(Node::ended)).await.remove(0) }));
    ends.extend(tracking.iter().map(|node| Box::pin(node.ended()) as _));
    listener(Event::Lost(select_all(ends).await.0));
}

impl Session for RedisSession {
    /// Sorts the operations into as few commands as can be, and the replies back.
    fn run<'a>(&'a self, ops: &'a [Op]) -> BoxFuture<'a, Vec<Reply>> {
        Box::pin(async move {
            let mut places = Vec::from_iter(0..ops.len());
            places.sort_by_key(|place| operation(&ops[*place]));
            let sorted = Vec::from_iter(places.iter().map(|place| &ops[*place]));
            let may_merge = |op: &Op| match self.topology.across_slots {
                AcrossSlots::All => !matches!(op, Op::Publish { .. }),
                AcrossSlots::Reads => matches!(op, Op::Get(_)),
                AcrossSlots::Nothing => false,
            };
            let groups = Vec::from_iter(
                sorted.chunk_by(|a, b| may_merge(a) && operation(a) == operation(b)),
            );
            let mut replies = vec![Reply::Absent; ops.len()];
            for (place, reply) in places.into_iter().zip(self.run_groups(&groups).await) {
                replies[place] = reply;
            }
            replies
        })
    }

    fn shards(&self) -> usize {
        self.topology.len()
    }

    fn has_slots(&self) -> bool {
        self.topology.across_slots != AcrossSlots::All
    }

    fn check_primaries(&self) -> Answered<'_, ()> {
        Box::pin(async {
            if self.topology.has_changed(&self.prefix).await? {
                let lost = || Event::Lost(StoreError::outage("the primary has changed"));
                (self.listener)(if self.topology.is_cluster() { Event::Outdated } else { lost() });
            }
            Ok(())
        })
    }

    fn shard_of(&self, key: &str) -> usize {
        self.topology.place_of(&self.prefix, key)
    }

    fn key_on(&self, shard: usize, stem: &str) -> Option<Name> {
        self.topology.key_on(shard, &self.prefix, stem)
    }

    /// Setting nothing changes nothing, and gives the length. `STRLEN` would pass while writes are
    /// paused, and is not in the documented ACL.
    fn stored_bytes<'a>(&'a self, keys: &'a [Name]) -> Answered<'a, usize> {
        let length = async |key: &Name| {
            let spare = self.topology.spare(self.shard_of(key)).await?;
            number::<usize>(
                &spare
                    .call(Command::new("SETRANGE", [&[&self.prefix, &**key].concat(), "0", ""]))
                    .await?,
            )
        };
        Box::pin(async move { Ok(try_join_all(keys.iter().map(length)).await?.into_iter().sum()) })
    }

    fn delete<'a>(
        &'a self,
        keys: &'a [Name],
        markers: &'a [Name],
        notice: Bytes,
    ) -> Answered<'a, bool> {
        Box::pin(async move {
            if self.has_slots() {
                return Ok(false);
            }
            let all = keys.iter().chain(markers);
            let notice = Some((&*self.channel, notice));
            let command = |_| {
                (PROBE, Command::delete(&self.prefix, all.clone(), markers.len(), notice.clone()))
            };
            match self.topology.route_all(&self.prefix, 1, command).await.remove(0) {
                Err(error) if forbids_a_key(&error) => Ok(false),
                answer => answer.map(|_| true),
            }
        })
    }

    fn scan<'a>(
        &'a self,
        shard: usize,
        prefix: &'a str,
        suffix: &'a str,
        cursor: u64,
    ) -> Answered<'a, (Vec<Name>, u64)> {
        Box::pin(async move {
            let command = Command::scan(cursor, &[&self.prefix, prefix].concat(), suffix);
            let [next, keys] = pair(self.topology.node(shard)?.call(command).await?)?;
            let name = |key| Some(text(&key).ok()?.strip_prefix(&self.prefix)?.into());
            Ok((array(keys)?.into_iter().filter_map(name).collect(), number(&next)?))
        })
    }

    fn ping(&self, shard: usize) -> Answered<'_, Pong> {
        Box::pin(async move {
            let node = self.topology.node(shard)?;
            let time = node.call(Command::new("TIME", []));
            let (written, time, info) =
                tokio::join!(self.probe(shard), time, info(node, "replication"));
            let replication_id =
                info.and_then(|info| Some(field(&info, "master_replid")?.to_owned()));
            let [seconds, micros] = pair(written.and(time)?)?;
            Ok(Pong {
                now: number::<u64>(&seconds)? * 1_000 + number::<u64>(&micros)? / 1_000,
                replication_id,
            })
        })
    }

    fn process(&self, shard: usize) -> BoxFuture<'_, Option<Process>> {
        Box::pin(async move {
            let info = info(self.topology.node(shard).ok()?, "server").await?;
            // Redis counts its uptime in whole seconds.
            let least_uptime =
                field(&info, "uptime_in_seconds")?.parse::<u64>().ok()?.saturating_sub(1);
            Some(Process {
                id: xxh3_128(field(&info, "run_id")?.as_bytes()),
                started: Instant::now().checked_sub(Duration::from_secs(least_uptime))?,
            })
        })
    }

    fn ended(&self, shard: usize) -> BoxFuture<'_, StoreError> {
        Box::pin(async move {
            match self.topology.node(shard) {
                Ok(node) => node.ended().await,
                Err(cause) => cause,
            }
        })
    }

    fn try_anew(&self, shard: usize) -> Answered<'_, ()> {
        Box::pin(async move {
            let node = self.topology.connect_to(shard).await?;
            let Some(probe) = self.key_on(shard, PROBE) else { return Ok(()) };
            let command = Command::delete(&self.prefix, [&probe].into_iter(), 0, None);
            node.call(command.with_script_text()).await.map(drop)
        })
    }

    fn check_subscriptions(&self) -> Vec<Answered<'_, ()>> {
        let Subscribers { notices, tracking } = &*self.subscribers;
        let check = async |node| {
            try_join_all(tracking.iter().chain([node]).map(listen::confirm)).await.map(drop)
        };
        notices.iter().map(|node| Box::pin(async move { check(node).await }) as _).collect()
    }
}
