//! One connection to one server.
//!
//! fred is set never to reconnect or retry: a claim sent twice could bring a deleted token
//! back. Its Cluster routing is not used either, since on an `ASK` it takes the next reply on
//! the connection for that of `ASKING`, even if it answers another command.

use std::time::Duration;

use fred::clients::Client;
use fred::error::Error;
use fred::interfaces::ClientLike;
use fred::types::config::{ConnectionConfig, PerformanceConfig, Server, TcpConfig};
use fred::types::{ClusterHash, CustomCommand, Resp3Frame as Frame};
use futures_util::FutureExt;
use futures_util::future::maybe_done;
use tokio::sync::SetOnce;
use tokio::task::AbortHandle;
use tokio::task::coop::unconstrained;
use tokio::time::Instant;

use super::command::Command;
use super::error::{accepted, connection_error};
use super::login::Login;
use crate::l2::StoreError;

pub(super) struct Node {
    pub server: Server,
    pub client: Client,
    /// When its credentials are to be replaced.
    pub renew_at: Option<Instant>,
    /// Why the connection has ended, once it has.
    ended: std::sync::Arc<SetOnce<StoreError>>,
    task: AbortHandle,
}

impl Drop for Node {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Node {
    pub async fn connect(login: &Login, server: &Server) -> Result<Self, StoreError> {
        match Self::try_once(login, server).await {
            Err(error) => {
                Self::try_once(login, &login.under_url_host(server, &error).ok_or(error)?).await
            }
            node => node,
        }
    }

    async fn try_once(login: &Login, server: &Server) -> Result<Self, StoreError> {
        let (config, renew_at) = login.config_for(server).await?;
        let connection = ConnectionConfig {
            max_command_attempts: 1,
            connection_timeout: Duration::from_secs(5),
            tcp: TcpConfig { nodelay: Some(true), ..TcpConfig::default() },
            ..ConnectionConfig::default()
        };
        // `listen` takes each message before the next one is read.
        let performance = PerformanceConfig { broadcast_channel_capacity: 1, ..Default::default() };
        let client = Client::new(config, Some(performance), Some(connection), None);
        let running = client.connect();
        let node = Self {
            server: server.clone(),
            client,
            renew_at,
            ended: Default::default(),
            task: running.abort_handle(),
        };
        let ended = node.ended.clone();
        let server = server.clone();
        tokio::spawn(async move {
            let error =
                running.await.ok().and_then(Result::err).unwrap_or_else(Error::new_canceled);
            let _ = ended.set(connection_error(&error, &server));
        });
        node.call(Command::new("PING", [])).await?;
        Ok(node)
    }

    pub fn has_ended(&self) -> bool {
        self.ended.initialized()
    }

    pub async fn ended(&self) -> StoreError {
        self.ended.wait().await.clone()
    }

    /// An error reply is an `Err`.
    pub async fn call(&self, command: Command) -> Result<Frame, StoreError> {
        accepted(self.unless_ended(self.send(command)).await?)
    }

    /// Sends `command` when it is first polled, and gives an error reply as it came. If the
    /// connection ends it may never return, so it goes inside [`unless_ended`](Self::unless_ended).
    pub async fn send(&self, command: Command) -> Option<Frame> {
        let name = CustomCommand::new_static(command.name, ClusterHash::Random, false);
        self.client.custom_raw(name, command.args).await.ok()
    }

    pub async fn unless_ended<T>(
        &self,
        work: impl Future<Output = Option<T>>,
    ) -> Result<T, StoreError> {
        tokio::select! {
            biased;
            Some(answer) = work => Ok(answer),
            cause = self.ended() => Err(cause),
        }
    }

    /// Sends all of `commands` before it waits for any.
    pub async fn pipeline(
        &self,
        commands: impl Iterator<Item = Command>,
    ) -> Result<Vec<Frame>, StoreError> {
        let mut sent =
            Vec::from_iter(commands.map(|command| Box::pin(maybe_done(self.send(command)))));
        // Replies come in order, so `join_all` would only add a waker for each.
        self.unless_ended(unconstrained(async {
            sent.iter_mut().for_each(|command| _ = command.now_or_never());
            if let Some(last) = sent.last_mut() {
                last.await;
            }
            let mut answers = Vec::with_capacity(sent.len());
            for mut command in sent {
                command.as_mut().await;
                answers.push(command.as_mut().take_output()??);
            }
            Some(answers)
        }))
        .await
    }
}
