//! The least that the work can cost, with no bound, expiry, lock or broadcast.

use std::sync::Arc;

use anyhow::Result;
use bincode::config::standard;
use foldhash::fast::RandomState;
use fred::prelude::{Builder, Client, ClientLike, Config, KeysInterface};

use super::{Kind, Peer, Profile, Shared};
use crate::data::{Item, Key, Value};
use crate::database;

/// A clone of a value that is found by its position.
pub struct BareClone(pub Vec<Item>);

impl Peer<u64, Item> for BareClone {
    async fn get(&self, &id: &u64) -> Result<Item> {
        Ok(self.0[id as usize].clone())
    }
}

/// A lookup in a lock-free map, and a clone.
pub struct BarePapaya<K, V>(papaya::HashMap<K, V, RandomState>);

impl<K: Key, V: Value> BarePapaya<K, V> {
    pub fn holding(keys: &[K]) -> Self {
        let entry = |key: &K| (key.clone(), V::from(database::row(key)));
        Self(keys.iter().map(entry).collect())
    }
}

impl<K: Key, V: Value> Peer<K, V> for BarePapaya<K, V> {
    async fn get(&self, key: &K) -> Result<V> {
        Ok(self.0.pin().get(key).expect("a key it holds").clone())
    }
}

/// One fred `GET` with `TCP_NODELAY`, decoded by bincode.
pub struct BareRedis(Client);

impl BareRedis {
    pub async fn ping(&self) -> Result<()> {
        Ok(self.0.ping(None).await?)
    }
}

impl Peer<u64, Item> for BareRedis {
    async fn get(&self, id: &u64) -> Result<Item> {
        let key = || format!("bare:{id}");
        let reply: fred::types::Value = self.0.get(key()).await?;
        if let Some(bytes) = reply.as_bytes() {
            return Ok(bincode::serde::decode_from_slice(bytes, standard())?.0);
        }
        let item = database::load(id).await;
        let bytes = bincode::serde::encode_to_vec(&item, standard())?;
        let () = self.0.set(key(), &bytes[..], None, None, false).await?;
        Ok(item)
    }
}

impl Shared for BareRedis {
    const PROFILE: Profile = Profile {
        name: "bare fred GET (floor)",
        kind: Kind::Yardstick,
        locks: false,
        broadcasts: false,
    };

    async fn with_capacity(url: &str, _: u64) -> Result<Arc<Self>> {
        let client = Builder::from_config(Config::from_url(url)?)
            .with_connection_config(|config| config.tcp.nodelay = Some(true))
            .build()?;
        client.init().await?;
        Ok(Arc::new(Self(client)))
    }

    async fn invalidate(&self, id: u64) -> Result<()> {
        Ok(self.0.del(format!("bare:{id}")).await?)
    }
}
