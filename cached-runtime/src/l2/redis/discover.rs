//! Finds out what is behind the URL, and which servers are the primaries now.

use std::ops::RangeInclusive;
use std::time::Duration;

use fred::types::Resp3Frame as Frame;
use fred::types::config::Server;
use futures_util::future::select_ok;
use tokio::time::sleep;

use super::command::{Command, number, pair, text};
use super::error::{error_in, unquoted};
use super::node::Node;
use super::target::{Layout, Target};
use crate::l2::{PROBE, StoreError};

/// The URL's own nodes go first, since an address that was listed once may have changed hands.
const SEEDS_HEAD_START: Duration = Duration::from_millis(500);

pub(super) struct Primary {
    pub server: Server,
    /// A redirect may name it by this, although it has a host name.
    pub ip: String,
    /// `None` outside a Cluster.
    pub slots: Option<Vec<RangeInclusive<u16>>>,
}

/// Which commands may have keys of several hash slots.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum AcrossSlots {
    All,
    /// As behind the one endpoint of Redis Enterprise.
    Reads,
    Nothing,
}

pub(super) struct Found {
    /// In an order that every instance agrees on.
    pub primaries: Vec<Primary>,
    pub across_slots: AcrossSlots,
    /// The connection to the server that has said so.
    pub source: Node,
}

/// Asks whichever of the known servers answers first.
pub(super) async fn discover(target: &Target, prefix: &str) -> Result<Found, StoreError> {
    let login = match &target.layout {
        Layout::Direct { .. } => &target.login,
        Layout::Sentinel(_, login) => login,
    };
    let listed = target.last_listed.lock().clone();
    let seeds = target.seeds.iter().map(|seed| (seed, Duration::ZERO));
    let servers = seeds.chain(listed.iter().map(|server| (server, SEEDS_HEAD_START)));
    let asking = servers.map(|(server, delay)| {
        Box::pin(async move {
            if !delay.is_zero() {
                sleep(delay).await;
            }
            examine(Node::connect(login, server).await?, target, prefix).await
        })
    });
    Ok(select_ok(asking).await?.0)
}

/// Goes by what the server does, since a URL often does not say what is behind it.
async fn examine(source: Node, target: &Target, prefix: &str) -> Result<Found, StoreError> {
    let Layout::Direct { says_cluster } = target.layout else {
        return Ok(Found {
            primaries: list(&source, target).await?,
            across_slots: AcrossSlots::All,
            source,
        });
    };
    let probe = |tag| format!("{prefix}{PROBE}:{{{tag}}}");
    let [a, b] = ["a", "b"].map(probe);
    let probes = [Command::new("EVAL", ["return 1", "2", &a, &b]), Command::new("MGET", [&a, &b])];
    let answers = source.pipeline(probes.into_iter()).await?;
    let has_slots = |answer| {
        error_in(answer).map(unquoted).is_some_and(|error| {
            ["CROSSSLOT", "MOVED", "ASK ", "CLUSTERDOWN"].iter().any(|code| error.contains(code))
        })
    };
    let across_slots = match (has_slots(&answers[0]), has_slots(&answers[1])) {
        (_, true) => AcrossSlots::Nothing,
        (true, false) => AcrossSlots::Reads,
        (false, false) => AcrossSlots::All,
    };
    if says_cluster || across_slots != AcrossSlots::All {
        match list(&source, target).await {
            Ok(primaries) => {
                return Ok(Found { primaries, across_slots: AcrossSlots::Nothing, source });
            }
            // An endpoint that does its own routing has no such command, and redirects nothing.
            Err(error) if error.is_permanent => {
                let reads = ["a", "b", "c", "d"].map(|tag| Command::new("MGET", [&probe(tag)]));
                let answers = source.pipeline(reads.into_iter()).await?;
                if answers.iter().filter_map(error_in).any(|reply| reply.starts_with("MOVED")) {
                    return Err(error);
                }
            }
            Err(error) => return Err(error),
        }
    }
    Ok(Found { primaries: vec![whole(source.server.clone())], across_slots, source })
}

fn whole(server: Server) -> Primary {
    Primary { ip: server.host.to_string(), server, slots: None }
}

/// Asks a Sentinel or a Cluster node.
pub(super) async fn list(node: &Node, target: &Target) -> Result<Vec<Primary>, StoreError> {
    let Layout::Sentinel(name, _) = &target.layout else {
        let listing = text(&node.call(Command::new("CLUSTER", ["NODES"])).await?)?;
        let mut primaries: Vec<Primary> =
            listing.lines().filter_map(|line| primary(line, &node.server)).collect();
        primaries.sort_by_key(|primary| primary.server.to_string());
        if primaries.iter().flat_map(|primary| &primary.slots).all(Vec::is_empty) {
            return Err(StoreError::outage("the Cluster has no slots assigned"));
        }
        *target.last_listed.lock() =
            primaries.iter().map(|primary| primary.server.clone()).collect();
        return Ok(primaries);
    };
    match node.call(Command::new("SENTINEL", ["get-master-addr-by-name", name])).await? {
        Frame::Null => {
            Err(StoreError::permanent(format!("Sentinel knows no primary named \"{name}\"")))
        }
        address => {
            let [host, port] = pair(address)?;
            Ok(vec![whole(Server::new(text(&host)?, number(&port)?))])
        }
    }
}

/// Reads `id ip:port@bus,hostname flags primary ping pong epoch link slots…`. A primary with no
/// slots counts too, since it may be importing its first keys. A failed one counts while it has any.
fn primary(line: &str, asked: &Server) -> Option<Primary> {
    let fields: Vec<&str> = line.split(' ').collect();
    let has_flag = |flag| fields.get(2).is_some_and(|flags| flags.split(',').any(|f| f == flag));
    let is_of_no_use =
        ["fail", "handshake", "noaddr"].into_iter().any(has_flag) && fields.len() <= 8;
    if !has_flag("master") || is_of_no_use {
        return None;
    }
    let (address, extras) = fields[1].split_once('@').unwrap_or((fields[1], ""));
    let (ip, port) = address.rsplit_once(':')?;
    let hosts = [extras.split(',').nth(1).unwrap_or_default(), ip, &asked.host];
    let range = |field: &&str| {
        let (from, to) = field.split_once('-').unwrap_or((field, field));
        Some(from.parse().ok()?..=to.parse().ok()?)
    };
    Some(Primary {
        server: Server::new(hosts.into_iter().find(|host| !host.is_empty())?, port.parse().ok()?),
        ip: ip.into(),
        slots: Some(fields.get(8..)?.iter().filter_map(range).collect()),
    })
}
