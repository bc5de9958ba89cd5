//! The connections that bring notices and, if asked for, Redis's key tracking.

use fred::interfaces::{EventInterface, PubsubInterface, TrackingInterface};
use fred::types::config::Config;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;
use tokio::task::coop::unconstrained;

use super::command::{Command, array, text, unexpected};
use super::node::Node;
use crate::l2::{Event, Listener, StoreError};

/// Messages that may wait for the listener. Losing any clears L1.
const BACKLOG: usize = 16_384;

pub(super) type Tasks = tokio::task::JoinSet<()>;

/// A second connection to `primary`, for messages only.
pub(super) async fn connect(config: &Config, primary: &Node) -> Result<Node, StoreError> {
    Node::connect(config, &primary.server, BACKLOG).await
}

pub(super) async fn notices(
    node: &Node,
    channel: &str,
    listener: &Listener,
    tasks: &mut Tasks,
) -> Result<(), StoreError> {
    tasks.spawn(forward(node.client.message_rx(), listener.clone(), |message| {
        message.value.into_bytes().map_or(Event::Gap, Event::Notice)
    }));
    subscribe(node, channel).await
}

/// Has Redis tell `node` of every write under `prefix`, for as long as `primary` is connected.
pub(super) async fn track(
    node: &Node,
    primary: &Node,
    prefix: &str,
    listener: &Listener,
    tasks: &mut Tasks,
) -> Result<(), StoreError> {
    let id = text(&node.call(Command::new("CLIENT", ["ID"])).await?)?;
    primary
        .call(Command::new(
            "CLIENT",
            ["TRACKING", "ON", "REDIRECT", &id, "BCAST", "PREFIX", prefix],
        ))
        .await?;
    let prefix = prefix.to_owned();
    tasks.spawn(forward(node.client.invalidation_rx(), listener.clone(), move |changed| {
        let keys = changed.keys.iter().filter_map(|key| key.as_str()?.strip_prefix(&prefix));
        Event::Changed(keys.map(Into::into).collect())
    }));
    subscribe(node, "__redis__:invalidate").await
}

async fn subscribe(node: &Node, channel: &str) -> Result<(), StoreError> {
    // fred returns before the server has answered, and may drop a refusal.
    let _ = node.client.subscribe(channel).await;
    if confirm(node).await.is_ok() {
        return Ok(());
    }
    // Asked again as a plain command, it gives the reason: an ACL, or Redis 8 being full.
    let refusal =
        node.call(Command::new("SUBSCRIBE", [channel])).await.err().unwrap_or_else(unexpected);
    Err(StoreError {
        detail: format!("cannot subscribe to \"{channel}\": {refusal}").into(),
        ..refusal
    })
}

/// A subscribed connection answers `PING` with an array. Each has only one subscription.
pub(super) async fn confirm(node: &Node) -> Result<(), StoreError> {
    array(node.call(Command::new("PING", [])).await?).map(drop)
}

/// fred's own `on_message` ends for good at the first lag.
async fn forward<T: Clone>(
    mut messages: Receiver<T>,
    listener: Listener,
    event: impl Fn(T) -> Event,
) {
    loop {
        // fred reads a whole burst in one turn, so this must not yield in the middle of it.
        match unconstrained(messages.recv()).await {
            Ok(message) => listener(event(message)),
            Err(RecvError::Lagged(_)) => {
                // The clearing covers all that is waiting.
                messages = messages.resubscribe();
                listener(Event::Gap);
            }
            Err(RecvError::Closed) => return,
        }
    }
}
