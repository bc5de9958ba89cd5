//! Reads a Redis URL.

use fred::types::config::{Config, Server, ServerConfig};
use parking_lot::Mutex;
use url::Url;

use super::Tls;
use crate::l2::StoreError;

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
        let unknown = || StoreError::permanent(format!("the URL must start with {SCHEMES}"));
        let (scheme, rest) = url.trim().split_once("://").ok_or_else(unknown)?;
        let scheme = scheme.to_ascii_lowercase();
        let (protocol, layout) = scheme.split_at(scheme.find('-').unwrap_or(scheme.len()));
        let mut secure = ["rediss", "valkeys"].contains(&protocol);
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
            StoreError::permanent(format!("the URL is malformed: {cause}{hint}"))
        };
        // Otherwise the start of the password would be taken for the host, and be logged.
        let after_host = rest.find(['/', '?', '#']).map_or("", |at| &rest[at..]);
        if after_host.split('?').next().is_some_and(|path| path.contains('@'))
            || (layout.is_empty() && after_host.contains('@'))
        {
            return Err(malformed("there is an `@` after the host"));
        }
        let url = Url::parse(&format!("redis{layout}://{rest}"));
        let mut url = url.map_err(|error| malformed(&format!("{error:?}")).caused_by(error))?;
        let options = Options::of(&url, layout).map_err(|cause| malformed(&cause))?;
        if secure && options.tls == Some(false) {
            return Err(malformed("the scheme asks for TLS, and a parameter turns it off"));
        }
        secure |= options.tls == Some(true);
        url.set_path(&options.database.map_or(String::new(), |number| format!("/{number}")));
        let plain = Config::from_url(url.as_str());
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

/// What a URL says that fred would not read.
struct Options {
    database: Option<u8>,
    tls: Option<bool>,
}

impl Options {
    /// Fails on any part of `url` that would have no effect.
    fn of(url: &Url, layout: &str) -> Result<Self, String> {
        let mut known = vec!["db", "ssl", "tls"];
        known.extend((!layout.is_empty()).then_some("node"));
        if layout == "-sentinel" {
            known.extend(["sentinelServiceName", "sentinelUsername", "sentinelPassword"]);
        }
        let pairs = Vec::from_iter(url.query_pairs());
        let values = |name: &'static str| {
            pairs.iter().filter(move |pair| pair.0 == name).map(|pair| &*pair.1)
        };
        if let Some((name, _)) = pairs.iter().find(|(name, _)| !known.contains(&&**name)) {
            // With an `@` further on, it could be a piece of a password.
            let name =
                if url.query().is_some_and(|query| query.contains('@')) { "…" } else { name };
            return Err(format!(
                "the parameter `{name}` is unknown; this scheme takes {}",
                known.join(", ")
            ));
        }
        if let Some(name) = known.iter().find(|name| **name != "node" && values(name).count() > 1) {
            return Err(format!("the parameter `{name}` is repeated"));
        }
        let has = |name| values(name).next().is_some();
        let problems = [
            (url.fragment().is_some(), "it has a `#`"),
            (
                url.host_str().is_some_and(|host| host.contains(',')),
                "it lists several hosts; name further ones with `node=host:port`",
            ),
            (
                !url.username().is_empty() && url.password().is_none(),
                "it has a user name and no password; a password alone follows a colon, as in `redis://:password@host`",
            ),
            (
                has("sentinelUsername") && !has("sentinelPassword"),
                "`sentinelUsername` needs `sentinelPassword`",
            ),
        ];
        if let Some((_, problem)) = problems.into_iter().find(|(holds, _)| *holds) {
            return Err(problem.into());
        }
        let path = Some(url.path().trim_matches('/')).filter(|path| !path.is_empty());
        let number = |text: &str| {
            text.parse().map_err(|_| "the path or `db` must be a database number up to 255")
        };
        let database =
            agreed(path.into_iter().chain(values("db")).map(number), "it names two databases")?;
        if layout == "-cluster" && database.is_some_and(|number| number > 0) {
            return Err("a Cluster has only database 0".into());
        }
        let switch = |text: &str| match &*text.to_ascii_lowercase() {
            "true" | "1" | "yes" => Ok(true),
            "false" | "0" | "no" => Ok(false),
            _ => Err("`ssl` and `tls` take `true` or `false`"),
        };
        let tls =
            agreed(values("ssl").chain(values("tls")).map(switch), "`ssl` and `tls` disagree")?;
        Ok(Self { database, tls })
    }
}

/// The one value that all of `given` have.
fn agreed<T: PartialEq>(
    mut given: impl Iterator<Item = Result<T, &'static str>>,
    conflict: &'static str,
) -> Result<Option<T>, &'static str> {
    given.try_fold(None, |earlier, value| match (earlier, value?) {
        (Some(earlier), value) if earlier != value => Err(conflict),
        (_, value) => Ok(Some(value)),
    })
}
