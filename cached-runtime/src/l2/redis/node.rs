//! One connection to one server.
//!
//! fred is set never to reconnect or retry: a claim sent twice could bring a deleted token
//! back. Its Cluster routing is not used either, since on an `ASK` it takes the next reply on
//! the connection for that of `ASKING`, even if it answers another command.

use std::time::Duration;

use fred::clients::Client;
use fred::error::Error;
use fred::interfaces::ClientLike;
use fred::types::config::{
    Config, ConnectionConfig, PerformanceConfig, Server, ServerConfig, TcpConfig,
};
use fred::types::{ClusterHash, CustomCommand, Resp3Frame as Frame, Value};
use tokio::sync::SetOnce;
use tokio::task::AbortHandle;

use super::command::Command;
use super::error::{accepted, connection_error, error_in};
use crate::l2::StoreError;

pub(super) struct Node {
    pub server: Server,
    pub client: Client,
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
    /// `backlog` is how many pub/sub messages may wait before some are lost.
    pub async fn connect(
        base: &Config,
        server: &Server,
        backlog: usize,
    ) -> Result<Self, StoreError> {
        let config =
            Config { server: ServerConfig::Centralized { server: server.clone() }, ..base.clone() };
        let connection = ConnectionConfig {
            max_command_attempts: 1,
            connection_timeout: Duration::from_secs(5),
            tcp: TcpConfig { nodelay: Some(true), ..TcpConfig::default() },
            ..ConnectionConfig::default()
        };
        let performance =
            PerformanceConfig { broadcast_channel_capacity: backlog, ..Default::default() };
        let client = Client::new(config, Some(performance), Some(connection), None);
        let running = client.connect();
        let node = Self {
            server: server.clone(),
            client,
            ended: Default::default(),
            task: running.abort_handle(),
        };
        let (ended, server) = (node.ended.clone(), server.clone());
        tokio::spawn(async move {
            let error =
                running.await.ok().and_then(Result::err).unwrap_or_else(Error::new_canceled);
            let _ = ended.set(connection_error(&error, &server));
        });
        node.call(Command::new("PING", [])).await?;
        Ok(node)
    }

    pub async fn ended(&self) -> StoreError {
        self.ended.wait().await.clone()
    }

    /// Sends `command`, with its script if the server lacks it. An error reply is an `Err`.
    pub async fn call(&self, command: Command) -> Result<Frame, StoreError> {
        accepted(self.ask(command, false).await?)
    }

    /// Like `call`, but gives an error reply as it came. `asking` follows a Cluster's `ASK`.
    pub async fn ask(&self, mut command: Command, asking: bool) -> Result<Frame, StoreError> {
        let named = |name| CustomCommand::new_static(name, ClusterHash::Random, false);
        loop {
            let fallback = command.script.take().map(|script| (script, command.args.clone()));
            // Nothing else uses such a connection meanwhile: see `Topology::ask`.
            if asking {
                Box::pin(self.send(named("ASKING"), Vec::new())).await?;
            }
            let answer = self.send(named(command.name), command.args).await?;
            let is_unknown = error_in(&answer).is_some_and(|error| error.starts_with("NOSCRIPT"));
            let Some((script, mut args)) = fallback.filter(|_| is_unknown) else {
                return Ok(answer);
            };
            args[0] = script.text.into();
            command = Command { name: "EVAL", args, script: None };
        }
    }

    async fn send(&self, name: CustomCommand, args: Vec<Value>) -> Result<Frame, StoreError> {
        tokio::select! {
            biased;
            Ok(answer) = self.client.custom_raw(name, args) => Ok(answer),
            cause = self.ended() => Err(cause),
        }
    }
}
