//! The connections to the primaries, and the way of a command to the right one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use fred::types::Resp3Frame as Frame;
use fred::types::config::Server;
use futures_util::future::try_join_all;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::command::Command;
use super::discover::{Discovery, Primary};
use super::error::error_in;
use super::node::Node;
use super::target::{Layout, Target};
use crate::key::Name;
use crate::l2::StoreError;

const SLOTS: usize = 16_384;
const MAX_REDIRECTS: usize = 5;
const WATCH_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Topology {
    target: Arc<Target>,
    pub nodes: Vec<Node>,
    /// For each node, the connection that follows an `ASK`, made when it is first needed.
    ask_connections: Vec<Mutex<Option<Node>>>,
    /// For each slot, its place in `nodes`. Empty outside a Cluster.
    owners: Vec<AtomicU16>,
}

impl Topology {
    pub async fn connect(
        target: Arc<Target>,
        discovery: &mut Discovery,
    ) -> Result<Self, StoreError> {
        let primaries = discovery.primaries(&target).await?;
        let connecting =
            primaries.iter().map(|primary| Node::connect(&target.config, &primary.server, 1));
        let nodes = try_join_all(connecting).await?;
        let slots = if matches!(target.layout, Layout::Cluster) { SLOTS } else { 0 };
        let owners = (0..slots).map(|_| AtomicU16::new(0)).collect();
        let ask_connections = nodes.iter().map(|_| Mutex::default()).collect();
        let topology = Self { target, nodes, ask_connections, owners };
        topology.assign(&primaries);
        Ok(topology)
    }

    pub fn is_cluster(&self) -> bool {
        !self.owners.is_empty()
    }

    fn assign(&self, primaries: &[Primary]) {
        for (at, primary) in primaries.iter().enumerate() {
            let slots = primary.slots.iter().cloned().flatten();
            let owners = slots.filter_map(|slot| self.owners.get(usize::from(slot)));
            owners.for_each(|owner| owner.store(at as u16, Ordering::Relaxed));
        }
    }

    /// Follows the slots as they move, and returns when the primaries are no longer the same.
    /// A demoted primary may take writes for seconds yet, so its own word is not enough.
    pub async fn watch(&self, mut discovery: Discovery) -> StoreError {
        loop {
            sleep(WATCH_EVERY).await;
            let Ok(Ok(primaries)) =
                timeout(2 * WATCH_EVERY, discovery.primaries(&self.target)).await
            else {
                continue;
            };
            if !primaries.iter().map(|p| &p.server).eq(self.nodes.iter().map(|node| &node.server)) {
                return StoreError::outage("the primary has changed");
            }
            self.assign(&primaries);
        }
    }

    fn owner(&self, prefix: &str, key: &str) -> Option<&AtomicU16> {
        let slot = || fred::util::redis_keyslot([prefix, key].concat().as_bytes());
        self.is_cluster().then(|| &self.owners[usize::from(slot())])
    }

    /// For each primary that has slots, a key that starts with `stem` and belongs to it.
    pub fn key_on_each(&self, prefix: &str, stem: &str) -> Vec<Name> {
        let place_of =
            |key: &str| self.owner(prefix, key).map_or(0, |owner| owner.load(Ordering::Relaxed));
        let keys = (0..256 * self.nodes.len()).map(|n| Name::from(format!("{stem}:{n}")));
        (0..self.nodes.len() as u16)
            .filter_map(|place| keys.clone().find(|key| place_of(key) == place))
            .collect()
    }

    /// Sends `command` to where `key` is. A redirected command has not run, so it may go again.
    pub async fn route(
        &self,
        prefix: &str,
        key: &str,
        command: Command,
    ) -> Result<Frame, StoreError> {
        match self.owner(prefix, key) {
            None => self.nodes[0].ask(command, false).await,
            // Boxed, since a future is as large as its largest branch.
            Some(owner) => Box::pin(self.follow_redirects(owner, command)).await,
        }
    }

    async fn follow_redirects(
        &self,
        owner: &AtomicU16,
        command: Command,
    ) -> Result<Frame, StoreError> {
        let mut answer = self.nodes[usize::from(owner.load(Ordering::Relaxed))]
            .ask(command.clone(), false)
            .await?;
        for _ in 0..MAX_REDIRECTS {
            let words: Vec<&str> =
                error_in(&answer).into_iter().flat_map(|e| e.split(' ')).collect();
            let [code @ ("MOVED" | "ASK"), _, address] = words[..] else { return Ok(answer) };
            let at = self
                .find(address)
                .ok_or_else(|| StoreError::outage("a slot has moved to an unknown node"))?;
            answer = if code == "ASK" {
                Box::pin(self.ask(at, command.clone())).await?
            } else {
                owner.store(at as u16, Ordering::Relaxed);
                self.nodes[at].ask(command.clone(), false).await?
            };
        }
        Err(StoreError::outage("too many redirects"))
    }

    fn find(&self, address: &str) -> Option<usize> {
        let (host, port) = address.rsplit_once(':')?;
        let server = Server::new(host, port.parse().ok()?);
        // A redirect may give an IP where the listing gave a host name; the watch catches up.
        self.nodes.iter().position(|node| node.server == server)
    }

    /// `ASKING` holds for the next command only, so the two go on a connection of their own.
    async fn ask(&self, at: usize, command: Command) -> Result<Frame, StoreError> {
        let mut connection = self.ask_connections[at].lock().await;
        let node = match connection.take() {
            Some(node) => node,
            None => Node::connect(&self.target.config, &self.nodes[at].server, 1).await?,
        };
        let answer = node.ask(command, true).await?;
        *connection = Some(node);
        Ok(answer)
    }
}
