//! Caches an async function in process memory and in Redis, with one attribute.
//!
//! ```
//! use cached_runtime::{Cache, cache_evict, two_level_cached};
//! # use std::io::Error;
//! # async fn query(id: u64) -> Result<Option<String>, Error> { Ok(Some("Kettle".into())) }
//! # async fn update(id: u64, name: &str) -> Result<(), Error> { Ok(()) }
//!
//! #[two_level_cached(key = "pms:product:<id>", l1_ttl = "5s", l2_ttl = "30m", null_ttl = "60s")]
//! async fn product_name(id: u64) -> Result<Option<String>, Error> {
//!     query(id).await
//! }
//!
//! #[cache_evict(key = "pms:product:<id>")]
//! async fn rename(id: u64, name: &str) -> Result<(), Error> {
//!     update(id, name).await
//! }
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! // Add `.redis("redis://127.0.0.1")` to share entries between instances.
//! Cache::builder().build().await?.install()?;
//!
//! product_name(42).await?; // runs the query
//! product_name(42).await?; // answered from memory
//! rename(42, "Teapot").await?; // drops the entry on every instance
//! # Ok(()) }
//! ```
//!
//! Start at [`two_level_cached`], [`cache_evict`] and [`Cache`]. The manual is in the
//! repository's `docs` folder.
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `bincode` | yes | The compact codec. Without it, entries are MessagePack. |
//! | `json` | yes | `codec = "json"`. |
//! | `admin` | yes | `Cache::inspect`, `hot_keys`, `warm_up` and switches. |
//! | `verify` | yes | Verified hits, and `Cache::assert_invalidates`. It needs `admin`. |
//! | `tls` | no | `rediss://` URLs, through rustls. |
//! | `known-keys` | no | `Cache::known_keys`, a Bloom filter of the keys that exist. |
//! | `metrics` | no | [`Cache::stats`] through the `metrics` facade, version 0.25. |
//! | `metrics-0-24` | no | The same, also for exporters that are built on `metrics` 0.24. |
//! | `sqlx` | no | Caches a reader whose sqlx 0.9 connection is in no transaction. `cached-sqlx` turns it on. |

#![warn(missing_docs)]

// Each module imports only from those below it.
#[doc(hidden)]
pub mod __private;
pub mod feed;
mod get_or_load;

#[expect(missing_docs, reason = "only `__private` exports it")]
mod call;

#[cfg(feature = "admin")]
mod admin;

mod cache;

mod miss;

mod instance;

#[cfg(feature = "verify")]
mod verify;

mod invalidation;

mod known_keys;
mod l1;
mod l2;
mod limits;

mod codec;
mod function;

mod key;
mod stats;

mod cause;
mod clock;
mod debug_text;
mod jobs;
mod liveness;
mod slots;
mod walk;

#[cfg(test)]
mod tests;

pub use cached_macro::{cache_evict, key, two_level_cached};
#[cfg(feature = "known-keys")]
pub use futures_util::stream::BoxStream;
#[cfg(feature = "tls")]
pub use rustls;
pub use tokio::task::JoinHandle;

#[cfg(feature = "admin")]
pub use admin::{HotKey, Inspection, L2State, WarmUp, WarmUpReport};
pub use cache::{
    AlreadyInstalled, BuildError, Cache, CacheBuilder, Invalidation, Undelivered, inherit, spawn,
    write_scope,
};
#[cfg(feature = "known-keys")]
pub use cache::{KnownId, KnownKeys, KnownKeysError};
pub use cause::Cause;
pub use codec::{Cacheable, Storable};
pub use function::{CatalogEntry, Expiry, SingleSource, catalog};
pub use get_or_load::Policy;
pub use instance::Mode;
#[cfg(feature = "admin")]
pub use instance::{SwitchError, Switches};
pub use key::{Hashed, Key, KeyPart, hashed};
pub use l1::Level;
pub use l2::{Credentials, MemoryStore};
pub use limits::Overloaded;
pub use miss::depends_on;
pub use stats::{Breaker, FamilyStats, Latency, Stats};
#[cfg(feature = "verify")]
pub use verify::OutdatedHit;
