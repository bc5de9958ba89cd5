//! The connections to the primaries, and the way of a command to the right one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use fred::types::Resp3Frame as Frame;
use futures_util::future::join_all;
use smallvec::SmallVec;
use tokio::sync::{Mutex, SetOnce};
use tokio::time::{Instant, sleep};

use super::command::Command;
use super::discover::{AcrossSlots, Found, Primary, discover, list};
use super::error::{accepted, error_in};
use super::node::Node;
use super::target::{Layout, Target};
use crate::key::Name;
use crate::l2::StoreError;

const SLOTS: usize = 16_384;
const MAX_RETRIES: usize = 6;
/// Once one primary is connected, the others get as long again, and at least this.
const STRAGGLERS: Duration = Duration::from_secs(1);

pub(super) struct Topology {
    target: Arc<Target>,
    primaries: Vec<Primary>,
    pub across_slots: AcrossSlots,
    /// The connection on which a Sentinel or a Cluster is asked for the primaries.
    source: Mutex<Option<Node>>,
    /// The connection to each, or why there is none.
    nodes: Vec<Result<Node, StoreError>>,
    /// For each node, connections that are made when they are first needed: one that follows an
    /// `ASK`, and one to get past a large transfer.
    extras: Vec<[Mutex<Option<Arc<Node>>>; 2]>,
    /// For each slot, its place in `nodes`. Empty outside a Cluster.
    owners: Vec<AtomicU16>,
}

impl Topology {
    pub async fn connect(target: Arc<Target>, prefix: &str) -> Result<Self, StoreError> {
        let Found { primaries, across_slots, source } = discover(&target, prefix).await?;
        let is_cluster = primaries[0].slots.is_some();
        let (source, nodes) = match target.layout {
            Layout::Direct { .. } if !is_cluster => (None, vec![Ok(source)]),
            _ => (Some(source), connect_all(&target, &primaries).await?),
        };
        let owners = (0..if is_cluster { SLOTS } else { 0 }).map(|_| AtomicU16::new(0)).collect();
        let extras = nodes.iter().map(|_| Default::default()).collect();
        let topology =
            Self { target, primaries, across_slots, source: source.into(), nodes, extras, owners };
        topology.assign(&topology.primaries);
        Ok(topology)
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn node(&self, place: usize) -> Result<&Node, StoreError> {
        self.nodes[place].as_ref().map_err(Clone::clone)
    }

    pub fn connected(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().flatten()
    }

    pub fn is_cluster(&self) -> bool {
        !self.owners.is_empty()
    }

    fn assign(&self, primaries: &[Primary]) {
        for (at, primary) in primaries.iter().enumerate() {
            let slots = primary.slots.iter().flatten().cloned().flatten();
            let owners = slots.filter_map(|slot| self.owners.get(usize::from(slot)));
            owners.for_each(|owner| owner.store(at as u16, Ordering::Relaxed));
        }
    }

    /// Follows the slots that have moved. True if the primaries are no longer the same.
    /// A demoted primary may take writes for seconds yet, so its own word is not enough.
    pub async fn has_changed(&self, prefix: &str) -> Result<bool, StoreError> {
        if matches!(self.target.layout, Layout::Direct { .. }) && !self.is_cluster() {
            return Ok(false);
        }
        let mut kept = self.source.lock().await;
        let (primaries, source) = match kept.take() {
            Some(source) => (list(&source, &self.target).await?, source),
            None => {
                discover(&self.target, prefix).await.map(|found| (found.primaries, found.source))?
            }
        };
        *kept = Some(source);
        let is_same =
            primaries.iter().map(|p| &p.server).eq(self.primaries.iter().map(|p| &p.server));
        if is_same {
            self.assign(&primaries);
        }
        Ok(!is_same)
    }

    /// The place in `nodes` of the primary that has `key`.
    pub fn place_of(&self, prefix: &str, key: &str) -> usize {
        if !self.is_cluster() {
            return 0;
        }
        let mut whole = SmallVec::<u8, 128>::from(prefix.as_bytes());
        whole.extend(key.as_bytes());
        self.owners[usize::from(fred::util::redis_keyslot(&whole))].load(Ordering::Relaxed).into()
    }

    /// A key that starts with `stem` and belongs to the primary at `place`, if that has slots.
    pub fn key_on(&self, place: usize, prefix: &str, stem: &str) -> Option<Name> {
        let mut keys = (0..256 * self.nodes.len()).map(|n| format!("{stem}:{n}"));
        keys.find(|key| self.place_of(prefix, key) == place).map(Name::from)
    }

    /// Sends `count` commands, each to where its key is. `make` gives the key and the command,
    /// and is asked again for one that has to be sent again.
    pub async fn route_all<'k>(
        &self,
        prefix: &str,
        count: usize,
        make: impl Fn(usize) -> (&'k str, Command),
    ) -> Vec<Result<Frame, StoreError>> {
        let mut parts = BTreeMap::<usize, (Vec<usize>, Vec<Command>)>::new();
        for (at, (key, command)) in (0..count).map(&make).enumerate() {
            parts.entry(self.place_of(prefix, key)).or_default().extend([(at, command)]);
        }
        let send = async |(place, (numbers, commands)): (usize, (Vec<usize>, Vec<Command>))| {
            (place, numbers, async { self.node(place)?.pipeline(commands.into_iter()).await }.await)
        };
        let mut answers = vec![Ok(Frame::Null); count];
        let mut retries = Vec::new();
        for (place, numbers, frames) in join_all(parts.into_iter().map(send)).await {
            let frames = match frames {
                Ok(frames) => frames,
                Err(error) => {
                    numbers.into_iter().for_each(|at| answers[at] = Err(error.clone()));
                    continue;
                }
            };
            for (at, frame) in numbers.into_iter().zip(frames) {
                if error_in(&frame).is_none() {
                    answers[at] = Ok(frame);
                    continue;
                }
                let make = &make;
                retries.push(async move { (at, self.retry(place, frame, || make(at).1).await) });
            }
        }
        for (at, answer) in join_all(retries).await {
            answers[at] = answer;
        }
        answers
    }

    /// A command that was redirected, or whose script was unknown, has not run, so it may go again.
    async fn retry(
        &self,
        mut place: usize,
        mut answer: Frame,
        make: impl Fn() -> Command,
    ) -> Result<Frame, StoreError> {
        let mut is_asking = false;
        let mut lacks_script = false;
        for _ in 0..MAX_RETRIES {
            let words = Vec::from_iter(error_in(&answer).into_iter().flat_map(|e| e.split(' ')));
            match words[..] {
                ["NOSCRIPT", ..] => lacks_script = true,
                [code @ ("MOVED" | "ASK"), slot, address] if self.is_cluster() => {
                    let unknown = || StoreError::outage("a slot has moved to an unknown node");
                    place = self.find(address, place).ok_or_else(unknown)?;
                    is_asking = code == "ASK";
                    if !is_asking
                        && let Ok(slot) = slot.parse::<usize>()
                        && let Some(owner) = self.owners.get(slot)
                    {
                        owner.store(place as u16, Ordering::Relaxed);
                    }
                }
                _ => return accepted(answer),
            }
            let command = if lacks_script { make().with_script_text() } else { make() };
            let node = self.node(place)?;
            answer = if is_asking {
                Box::pin(self.ask(place, command)).await?
            } else {
                node.unless_ended(node.send(command)).await?
            };
        }
        Err(StoreError::outage("too many redirects"))
    }

    /// With no host, a redirect means that of the node which has sent it.
    fn find(&self, address: &str, from: usize) -> Option<usize> {
        let (host, port) = address.rsplit_once(':')?;
        let host = if host.is_empty() { &self.primaries[from].ip } else { host };
        let port = port.parse::<u16>().ok()?;
        let is_it = |Primary { server, ip, .. }: &Primary| {
            server.port == port && (*server.host == *host || ip == host)
        };
        self.primaries.iter().position(is_it)
    }

    /// `ASKING` holds for the next command only, so the two go on a connection of their own.
    async fn ask(&self, at: usize, command: Command) -> Result<Frame, StoreError> {
        let mut connection = self.extras[at][0].lock().await;
        let node = self.reuse_or_connect(&mut connection, at).await?;
        let answers = node.pipeline([Command::new("ASKING", []), command].into_iter()).await?;
        Ok(answers.into_iter().next_back().unwrap_or(Frame::Null))
    }

    pub async fn spare(&self, at: usize) -> Result<Arc<Node>, StoreError> {
        self.reuse_or_connect(&mut *self.extras[at][1].lock().await, at).await
    }

    /// Redis may close a connection that has been idle.
    async fn reuse_or_connect(
        &self,
        kept: &mut Option<Arc<Node>>,
        at: usize,
    ) -> Result<Arc<Node>, StoreError> {
        if let Some(node) = kept.as_ref().filter(|node| !node.has_ended()) {
            return Ok(node.clone());
        }
        Ok(kept.insert(self.connect_to(at).await?.into()).clone())
    }

    pub async fn connect_to(&self, at: usize) -> Result<Node, StoreError> {
        Node::connect(&self.target.login, &self.primaries[at].server).await
    }
}

/// Fails only on a mistake, or if none is there.
async fn connect_all(
    target: &Target,
    primaries: &[Primary],
) -> Result<Vec<Result<Node, StoreError>>, StoreError> {
    let started = Instant::now();
    let first = SetOnce::new();
    let connect = async |server| {
        let too_late = async { sleep(STRAGGLERS.max(*first.wait().await)).await };
        tokio::select! {
            node = Node::connect(&target.login, server) => node.inspect(|_| _ = first.set(started.elapsed())),
            () = too_late => Err(StoreError::outage(format!("{server}: no answer in time"))),
        }
    };
    let servers = Vec::from_iter(primaries.iter().map(|primary| &primary.server));
    let nodes = join_all(servers.into_iter().map(connect)).await;
    let mut errors = nodes.iter().filter_map(|node| node.as_ref().err());
    match errors.find(|error| error.is_permanent || !first.initialized()) {
        Some(error) => Err(error.clone()),
        None => Ok(nodes),
    }
}
