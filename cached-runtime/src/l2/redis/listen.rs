//! The connections that bring notices and, if asked for, Redis's key tracking.

use std::future::pending;
use std::sync::{Arc, Weak};
use std::task::{Context, Wake, Waker};

use fred::interfaces::{EventInterface, PubsubInterface, TrackingInterface};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse};
use parking_lot::Mutex;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;
use tokio::task::coop::unconstrained;

use super::command::{Command, array, text};
use super::login::Login;
use super::node::Node;
use crate::l2::{Event, Listener, StoreError};

pub(super) type Tasks = tokio::task::JoinSet<()>;

/// A second connection to `primary`, for messages only.
pub(super) async fn connect(login: &Login, primary: &Node) -> Result<Node, StoreError> {
    Node::connect(login, &primary.server).await
}

pub(super) fn notices<'a>(
    node: &'a Node,
    channel: &'a str,
    listener: &Listener,
    tasks: &mut Tasks,
) -> impl Future<Output = Result<(), StoreError>> + use<'a> {
    let forwarding = forward(node.client.message_rx(), listener.clone(), |message| {
        message.value.into_bytes().map_or(Event::Gap, Event::Notice)
    });
    run_when_woken(forwarding.boxed(), tasks);
    subscribe(node, channel)
}

/// Has Redis tell `node` of every write under `prefix`, for as long as `primary` is connected.
pub(super) fn track<'a>(
    node: &'a Node,
    primary: &'a Node,
    prefix: &'a str,
    listener: &Listener,
    tasks: &mut Tasks,
) -> impl Future<Output = Result<(), StoreError>> + use<'a> {
    let namespace = prefix.to_owned();
    let forwarding = forward(node.client.invalidation_rx(), listener.clone(), move |changed| {
        let keys = changed.keys.iter().filter_map(|key| key.as_str()?.strip_prefix(&namespace));
        Event::Changed(keys.map(Into::into).collect())
    });
    run_when_woken(forwarding.boxed(), tasks);
    async move {
        let id = text(&node.call(Command::new("CLIENT", ["ID"])).await?)?;
        primary
            .call(Command::new(
                "CLIENT",
                ["TRACKING", "ON", "REDIRECT", &id, "BCAST", "PREFIX", prefix],
            ))
            .await?;
        subscribe(node, "__redis__:invalidate").await
    }
}

async fn subscribe(node: &Node, channel: &str) -> Result<(), StoreError> {
    // fred returns before the server has answered, and may drop a refusal.
    let _ = node.client.subscribe(channel).await;
    // The reason is an ACL, or Redis 8 being full. fred gives it as the next command's reply if
    // that was sent in time, and otherwise it has to be asked for with a plain command.
    let refusal = match node.call(Command::new("PING", [])).await.map(array) {
        Ok(Ok(_)) => return Ok(()),
        Ok(Err(unexpected)) => {
            node.call(Command::new("SUBSCRIBE", [channel])).await.err().unwrap_or(unexpected)
        }
        Err(refusal) => refusal,
    };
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
        // To yield would be to wake itself, inside `PollOnWake`'s lock.
        match unconstrained(messages.recv()).await {
            Ok(message) => listener(event(message)),
            Err(RecvError::Lagged(_)) => listener(Event::Gap),
            Err(RecvError::Closed) => return,
        }
    }
}

/// Runs `work` inside the call that wakes it, for as long as `tasks` lives.
///
/// fred reads a whole burst without yielding, and its channel drops what does not fit. A task
/// would need room for the burst, which fred allocates nine times over: 11 MiB for 16,384
/// messages. This way each message is handled during fred's `send`, and a burst waits in the
/// socket. tokio holds none of the channel's locks while it wakes a receiver.
fn run_when_woken(work: BoxFuture<'static, ()>, tasks: &mut Tasks) {
    let work = Arc::new(Mutex::new(work.fuse()));
    Arc::new(PollOnWake(Arc::downgrade(&work))).wake();
    tasks.spawn(async move {
        let _alive = work;
        pending().await
    });
}

struct PollOnWake(Weak<Mutex<Fuse<BoxFuture<'static, ()>>>>);

impl Wake for PollOnWake {
    fn wake(self: Arc<Self>) {
        if let Some(work) = self.0.upgrade() {
            let waker = Waker::from(self);
            let _ = work.lock().poll_unpin(&mut Context::from_waker(&waker));
        }
    }
}
