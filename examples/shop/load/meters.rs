//! What the calls cost, as counted by the database, by Redis itself, and by the caches.

use std::ops::Sub;
use std::sync::Arc;

use anyhow::{Context, Result};
use fred::prelude::{Builder, Client, ClientLike, Config};
use fred::types::InfoKind;

use super::instance::Instance;
use crate::database::Database;

#[derive(Clone, Copy)]
pub struct Counts {
    /// Reads. Writes reach the database in every set-up alike.
    pub queries: u64,
    /// Commands inside scripts count too. Concurrent reads share one `MGET`, which counts once.
    pub redis_commands: u64,
    pub redis_keys_read: u64,
    pub l1_hits: u64,
    pub l2_errors: u64,
}

impl Sub for Counts {
    type Output = Self;

    fn sub(self, before: Self) -> Self {
        Self {
            queries: self.queries - before.queries,
            redis_commands: self.redis_commands - before.redis_commands,
            redis_keys_read: self.redis_keys_read - before.redis_keys_read,
            l1_hits: self.l1_hits - before.l1_hits,
            l2_errors: self.l2_errors - before.l2_errors,
        }
    }
}

pub struct Meters {
    database: Arc<Database>,
    redis: Client,
}

impl Meters {
    pub async fn connect(database: Arc<Database>, url: &str) -> Result<Self> {
        let redis = Builder::from_config(Config::from_url(url)?).build()?;
        anyhow::ensure!(!redis.is_clustered(), "`load` counts the commands of a single server");
        redis.init().await.context("Redis does not answer; is it running?")?;
        Ok(Self { database, redis })
    }

    pub async fn read(&self, instances: &[Arc<Instance>]) -> Result<Counts> {
        let info: String = self.redis.info(Some(InfoKind::Stats)).await?;
        let caches = instances.iter().flat_map(|instance| &instance.cache);
        let families: Vec<_> = caches.flat_map(|cache| cache.stats().families).collect();
        Ok(Counts {
            queries: self.database.reads(),
            redis_commands: figure(&info, "total_commands_processed")?,
            redis_keys_read: figure(&info, "keyspace_hits")? + figure(&info, "keyspace_misses")?,
            l1_hits: families.iter().map(|family| family.l1_hits).sum(),
            l2_errors: families.iter().map(|family| family.l2_errors).sum(),
        })
    }
}

fn figure(info: &str, name: &str) -> Result<u64> {
    let text = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    Ok(text.with_context(|| format!("Redis's INFO has no {name}"))?.parse()?)
}
