//! Reads a Redis URL.

use fred::types::config::{Config, Server, ServerConfig};
use parking_lot::Mutex;
use url::Url;

use super::Tls;
use super::login::{Callback, Login};
use crate::l2::StoreError;

const SCHEMES: &str = "redis://, rediss://, redis-cluster://, rediss-cluster://, \
                       redis-sentinel://, rediss-sentinel:// or redis+unix://";

pub(super) enum Layout {
    /// One server, a proxy or a Cluster.
    Direct { says_cluster: bool },
    /// The name of the monitored primary, and how to log in to a Sentinel.
    Sentinel(String, Box<Login>),
}

pub(super) struct Target {
    pub login: Login,
    pub layout: Layout,
    /// The servers that the URL names. A Unix socket is a path with port 0.
    pub seeds: Vec<Server>,
    /// The primaries of a Cluster as last listed, to be asked if the seeds are gone.
    pub last_listed: Mutex<Vec<Server>>,
}

impl Target {
    /// No error quotes the URL, since it may hold a password.
    pub fn parse(url: &str, tls: &Tls, callback: Option<Callback>) -> Result<Self, StoreError> {
        let unknown = || StoreError::permanent(format!("the URL must start with {SCHEMES}"));
        let (scheme, rest) = url.trim().split_once("://").ok_or_else(unknown)?;
        let scheme = scheme.to_ascii_lowercase();
        if cfg!(unix) && ["unix", "redis+unix", "redis-unix", "valkey+unix"].contains(&&*scheme) {
            return Self::unix(rest, tls, callback);
        }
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
        let options =
            Options::of(&url, layout, callback.is_some()).map_err(|cause| malformed(&cause))?;
        if secure && options.tls == Some(false) {
            return Err(malformed("the scheme asks for TLS, and a parameter turns it off"));
        }
        secure |= options.tls == Some(true);
        url.set_path(&options.database.map_or(String::new(), |number| format!("/{number}")));
        // fred cannot read an IPv6 address in `node`.
        let query =
            Vec::from_iter(url.query_pairs().into_owned().filter(|(name, _)| name != "node"));
        url.query_pairs_mut().clear().extend_pairs(query);
        let plain = Config::from_url(url.as_str());
        let config = tls.apply(plain.map_err(|error| malformed(error.details()))?, secure)?;
        let bare = |server: Server| Server::new(server.host.trim_matches(['[', ']']), server.port);
        let seeds =
            Vec::from_iter(config.server.hosts().into_iter().chain(options.nodes).map(bare));
        if seeds.iter().any(|seed| seed.port == 0) {
            return Err(malformed("0 is not a port"));
        }
        let host = seeds[0].host.to_string();
        let layout = match &config.server {
            ServerConfig::Sentinel { service_name, username, password, .. } => {
                let username = username.clone();
                let password = password.clone();
                let config = Config { username, password, database: None, ..config.clone() };
                Layout::Sentinel(
                    service_name.clone(),
                    Login { config, callback: None, host: host.clone() }.into(),
                )
            }
            server => Layout::Direct { says_cluster: server.is_clustered() },
        };
        Ok(Self {
            seeds,
            login: Login { config, callback, host },
            layout,
            last_listed: Mutex::default(),
        })
    }

    /// `rest` is a login, if any, the socket's path and the parameters.
    fn unix(rest: &str, tls: &Tls, callback: Option<Callback>) -> Result<Self, StoreError> {
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (login, path) = place.split_at(place.find('/').unwrap_or(place.len()));
        if path.is_empty() || !(login.is_empty() || login.ends_with('@')) || path.contains("@/") {
            return Err(StoreError::permanent(
                "the URL is malformed: a socket needs its whole path, as in `redis+unix://user:password@/run/redis.sock`",
            ));
        }
        let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
        let target = Self::parse(&format!("redis://{login}localhost?{query}"), tls, callback)?;
        Ok(Self { seeds: vec![Server::new(&*path, 0)], ..target })
    }
}

/// What a URL says that fred would not read.
struct Options {
    database: Option<u8>,
    tls: Option<bool>,
    nodes: Vec<Server>,
}

impl Options {
    /// Fails on any part of `url` that would have no effect.
    fn of(url: &Url, layout: &str, has_callback: bool) -> Result<Self, String> {
        let mut known = vec!["db", "ssl", "tls"];
        if !layout.is_empty() {
            known.push("node");
        }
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
        if url.fragment().is_some() {
            return Err("it has a `#`".into());
        }
        if url.host_str().is_some_and(|host| host.contains(',')) {
            return Err("it lists several hosts; name further ones with `node=host:port`".into());
        }
        if !url.username().is_empty() && url.password().is_none() && !has_callback {
            return Err("it has a user name and no password; a password alone follows a colon, as in `redis://:password@host`".into());
        }
        if has("sentinelUsername") && !has("sentinelPassword") {
            return Err("`sentinelUsername` needs `sentinelPassword`".into());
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
        let node = |text: &str| {
            let (host, port) = text.rsplit_once(':')?;
            if host.is_empty() { None } else { Some(Server::new(host, port.parse().ok()?)) }
        };
        let nodes =
            values("node").map(node).collect::<Option<_>>().ok_or("`node` takes `host:port`")?;
        Ok(Self { database, tls, nodes })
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
