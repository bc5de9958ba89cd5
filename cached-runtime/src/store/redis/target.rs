//! Reads a Redis URL.

use fred::types::config::{Config, Server, ServerConfig};

use super::Tls;
use crate::store::StoreError;
use parking_lot::Mutex;

const SCHEMES: &str = "redis://, rediss://, redis-cluster://, rediss-cluster://, \
                       redis-sentinel:// or rediss-sentinel://";

pub(super) enum Layout {
    Single,
    Cluster,
    /// The name of the monitored primary, and how to log in to a Sentinel.
    Sentinel(String, Box<Config>),
}

pub(super) struct Target {
    /// Credentials, TLS and database number.
    pub config: Config,
    pub layout: Layout,
    /// The servers that the URL names.
    pub seeds: Vec<Server>,
    /// The primaries of a Cluster as last listed, to be asked if the seeds are gone.
    pub last_listed: Mutex<Vec<Server>>,
}

impl Target {
    /// No error quotes the URL, since it may hold a password.
    pub fn parse(url: &str, tls: &Tls) -> Result<Self, StoreError> {
        let unknown = || StoreError::mistake(format!("the URL must start with {SCHEMES}"));
        let (scheme, rest) = url.trim().split_once("://").ok_or_else(unknown)?;
        let scheme = scheme.to_ascii_lowercase();
        let (protocol, layout) = scheme.split_at(scheme.find('-').unwrap_or(scheme.len()));
        let secure = ["rediss", "valkeys"].contains(&protocol);
        if !(secure || ["redis", "valkey"].contains(&protocol))
            || !["", "-cluster", "-sentinel"].contains(&layout)
        {
            return Err(unknown());
        }
        let malformed = |cause: &str| {
            let hint = if rest.contains('@') {
                " (percent-encode `/`, `?` and `#` in a password)"
            } else {
                ""
            };
            StoreError::mistake(format!("the URL is malformed: {cause}{hint}"))
        };
        // Otherwise the start of the password would be taken for the host, and be logged.
        let after_host = rest.find(['/', '?', '#']).map_or("", |at| &rest[at..]);
        if after_host.split('?').next().is_some_and(|path| path.contains('@'))
            || (layout.is_empty() && after_host.contains('@'))
        {
            return Err(malformed("there is an `@` after the host"));
        }
        let path = after_host.split(['?', '#']).next().unwrap_or_default().trim_matches('/');
        match path.parse::<u8>() {
            Ok(1..) if layout == "-cluster" => {
                return Err(malformed("a Cluster has only database 0"));
            }
            Err(_) if !path.is_empty() => {
                return Err(malformed("the path must be a database number up to 255"));
            }
            _ => {}
        }
        let plain = Config::from_url(&format!("redis{layout}://{rest}"));
        let config = tls.apply(plain.map_err(|error| malformed(error.details()))?, secure)?;
        let layout = match &config.server {
            ServerConfig::Clustered { .. } => Layout::Cluster,
            ServerConfig::Sentinel { service_name, username, password, .. } => {
                let (username, password) = (username.clone(), password.clone());
                let login = Config { username, password, database: None, ..config.clone() };
                Layout::Sentinel(service_name.clone(), Box::new(login))
            }
            _ => Layout::Single,
        };
        Ok(Self { seeds: config.server.hosts(), config, layout, last_listed: Mutex::default() })
    }
}
