//! Invalidations from a durable queue, for writers in other languages and change-data-capture.
//!
//! After its commit, a writer runs `XADD invalidations * key pms:price:42`, with the key as the
//! template renders it and without the namespace. One consumer of the group gets the message,
//! and its `invalidate` tells every instance. It acknowledges only on `Done`: a `Queued`
//! invalidation is in this process's memory alone, and would die with it.
//!
//! This starts two Redis servers of its own, so `redis-server` must be installed.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use anyhow::Result;
use cached_runtime::{Cache, Invalidation, two_level_cached};
use fred::prelude::{Builder, Client, ClientLike, Config, StreamsInterface, Value};
use fred::types::streams::XReadResponse;
use test_servers::Redis;

const STREAM: &str = "invalidations";
const GROUP: &str = "cache";
const BATCH: Option<u64> = Some(100);
const BLOCK_MS: Option<u64> = Some(100);
/// A message that has gone unacknowledged for this long is taken over. A service would wait
/// several seconds.
const RETRY_AFTER_MS: u64 = 100;

type Message = (String, HashMap<String, String>);

struct Consumer {
    name: &'static str,
    queue: Client,
    cache: Cache,
}

impl Consumer {
    /// Gives the number of messages acknowledged. A service calls this in a loop.
    async fn consume(&self) -> Result<usize> {
        let mut messages = self.abandoned_messages().await?;
        if messages.is_empty() {
            messages = self.new_messages().await?;
        }
        // A message with no key is acknowledged too, or it would come back for ever.
        let keys = messages.iter().filter_map(|(_, fields)| fields.get("key"));
        if messages.is_empty() || self.cache.invalidate_many(keys).await != Invalidation::Done {
            return Ok(0);
        }
        let ids: Vec<String> = messages.into_iter().map(|(id, _)| id).collect();
        Ok(self.queue.xack(STREAM, GROUP, ids).await?)
    }

    /// Those of a consumer that died, and our own that were not `Done`. A repeat does no harm.
    async fn abandoned_messages(&self) -> Result<Vec<Message>> {
        let Self { name, queue, .. } = self;
        let claim =
            queue.xautoclaim_values(STREAM, GROUP, *name, RETRY_AFTER_MS, "0", BATCH, false);
        let (_cursor, messages) = claim.await?;
        Ok(messages)
    }

    async fn new_messages(&self) -> Result<Vec<Message>> {
        let reply: Value =
            self.queue.xreadgroup(GROUP, self.name, BATCH, BLOCK_MS, false, STREAM, ">").await?;
        // No message came. fred's `xreadgroup_map` would fail on this reply.
        if reply.is_null() {
            return Ok(Vec::new());
        }
        let streams: XReadResponse<String, _, _, _> = reply.into_xread_response()?;
        Ok(streams.into_values().flatten().collect())
    }
}

/// Stands for a row that another program writes.
static PRICE: AtomicU32 = AtomicU32::new(100);

#[two_level_cached(key = "pms:price:<id>", l1_ttl = "1m", l2_ttl = "30m")]
async fn price(id: u64) -> u32 {
    PRICE.load(SeqCst)
}

#[tokio::main]
async fn main() -> Result<()> {
    let (queue_server, cache_server) = (Redis::start(), Redis::start());
    let queue = Builder::from_config(Config::from_url(&queue_server.url())?).build()?;
    queue.init().await?;
    queue.xgroup_create::<(), _, _, _>(STREAM, GROUP, "0", true).await?;
    let cache = Cache::builder().redis(cache_server.url()).build().await?;
    let consumer = Consumer { name: "instance-1", queue, cache: cache.clone() };
    let unacknowledged = || queue_server.command(&["XPENDING", STREAM, GROUP, "-", "+", "10"]);
    let write = |cents| {
        PRICE.store(cents, SeqCst);
        queue_server.command(&["XADD", STREAM, "*", "key", "pms:price:42"]);
    };

    assert_eq!(cache.scope(price(42)).await, 100);
    write(200);
    assert_eq!(cache.scope(price(42)).await, 100, "nothing has told the cache yet");
    consume_one(&consumer).await?;
    assert_eq!(cache.scope(price(42)).await, 200);
    println!("A write was queued, invalidated and acknowledged");

    cache_server.freeze();
    write(300);
    assert_eq!(consumer.consume().await?, 0);
    assert!(!unacknowledged().is_empty());
    println!("While the cache's Redis is away, the message stays in the queue");

    cache_server.thaw();
    consume_one(&consumer).await?;
    assert!(unacknowledged().is_empty());
    let other = Cache::builder().redis(cache_server.url()).build().await?;
    assert_eq!(other.scope(price(42)).await, 300);
    println!("Once it is back, the message is acknowledged, and every instance sees the write");
    Ok(())
}

async fn consume_one(consumer: &Consumer) -> Result<()> {
    let consuming = async {
        while consumer.consume().await? == 0 {}
        Ok(())
    };
    tokio::time::timeout(Duration::from_secs(30), consuming).await?
}
