//! A database of version numbers, and one cached reader of each kind.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{Cache, depends_on, two_level_cached};

pub const ROWS: usize = 3;

/// The version of each row that an answer was built from.
pub type Versions = BTreeMap<usize, Version>;

/// It is stored as one of the orders of six items, so two versions differ in nothing but order.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "Vec<u8>", from = "Vec<u8>")]
pub struct Version(pub u64);

impl From<Version> for Vec<u8> {
    fn from(Version(mut number): Version) -> Self {
        let mut unused = Vec::from_iter(0..6);
        let next = |choices| {
            let item = unused.remove((number % choices) as usize);
            number /= choices;
            item
        };
        (1..=6).rev().map(next).collect()
    }
}

impl From<Vec<u8>> for Version {
    fn from(items: Vec<u8>) -> Self {
        let digit = |at: usize| items[at..].iter().filter(|later| **later < items[at]).count();
        Self((0..6).rev().fold(0, |number, at| number * (6 - at) + digit(at)) as u64)
    }
}

/// Runs after a query has read its row. False fails the query.
pub type Latency = Box<dyn Fn() -> BoxFuture<'static, bool> + Send + Sync>;

pub struct Rows {
    pub versions: Mutex<[u64; ROWS]>,
    latency: Latency,
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Plain,
    Declared,
    Learnt,
    Nested,
    NestedDeclared,
    TwiceNested,
    NestedLearnt,
    InMemory,
    Batch,
    Stale,
}

impl Kind {
    pub const ALL: [Self; 10] = [
        Self::Plain,
        Self::Declared,
        Self::Learnt,
        Self::Nested,
        Self::NestedDeclared,
        Self::TwiceNested,
        Self::NestedLearnt,
        Self::InMemory,
        Self::Batch,
        Self::Stale,
    ];
}

type Found = Result<Versions, ()>;

impl crate::SingleSource for Rows {}

impl Rows {
    pub fn new(latency: Latency) -> Arc<Self> {
        Arc::new(Self { versions: Mutex::default(), latency })
    }

    pub fn write(&self, row: usize) -> u64 {
        let version = &mut self.versions.lock()[row];
        *version += 1;
        *version
    }

    pub fn read(
        self: &Arc<Self>,
        cache: &Cache,
        kind: Kind,
        row: usize,
    ) -> BoxFuture<'static, Found> {
        let rows = self.clone();
        Box::pin(cache.scope(async move {
            match kind {
                Kind::Plain => rows.plain(row).await,
                Kind::Declared => rows.declared(row).await,
                Kind::Learnt => rows.learnt(row).await,
                Kind::Nested => rows.nested(row).await,
                Kind::NestedDeclared => rows.nested_declared(row).await,
                Kind::TwiceNested => rows.twice_nested(row).await,
                Kind::NestedLearnt => rows.nested_learnt(row).await,
                Kind::InMemory => rows.in_memory(row).await,
                Kind::Batch => rows.batch(&[row, (row + 1) % ROWS]).await,
                Kind::Stale => rows.stale(row).await,
            }
        }))
    }

    async fn query(&self, rows: &[usize]) -> Found {
        let versions = *self.versions.lock();
        (self.latency)()
            .await
            .then(|| rows.iter().map(|row| (*row, Version(versions[*row]))).collect())
            .ok_or(())
    }

    #[two_level_cached(key = "row:<row>", l1_ttl = "1m", l2_ttl = "1m", crate = crate)]
    async fn plain(&self, row: usize) -> Found {
        self.query(&[row]).await
    }

    #[two_level_cached(key = "declared:<row>", l1_ttl = "1m", l2_ttl = "1m", depends_on("row:<row>"), crate = crate)]
    async fn declared(&self, row: usize) -> Found {
        self.query(&[row]).await
    }

    #[two_level_cached(key = "learnt:<row>", l1_ttl = "1m", l2_ttl = "1m", crate = crate)]
    async fn learnt(&self, row: usize) -> Found {
        let found = self.query(&[row]).await;
        depends_on(format!("row:{row}"));
        found
    }

    #[two_level_cached(key = "nested:<row>", l1_ttl = "1m", l2_ttl = "1m", crate = crate)]
    async fn nested(&self, row: usize) -> Found {
        self.plain(row).await
    }

    #[two_level_cached(key = "nested-declared:<row>", l1_ttl = "1m", l2_ttl = "1m", crate = crate)]
    async fn nested_declared(&self, row: usize) -> Found {
        self.declared(row).await
    }

    #[two_level_cached(key = "twice-nested:<row>", l1_ttl = "1m", l2_ttl = "1m", crate = crate)]
    async fn twice_nested(&self, row: usize) -> Found {
        self.nested(row).await
    }

    /// Reads the row itself first, and learns its name only after an inner call has marked it.
    #[two_level_cached(key = "nested-learnt:<row>", l1_ttl = "1m", l2_ttl = "1m", crate = crate)]
    async fn nested_learnt(&self, row: usize) -> Found {
        let mut found = self.query(&[row]).await?;
        self.declared(row).await?;
        found.extend(self.learnt((row + 1) % ROWS).await?);
        depends_on(format!("row:{row}"));
        Ok(found)
    }

    #[two_level_cached(key = "memory:<row>", l1_ttl = "1m", l2_ttl = "off", crate = crate)]
    async fn in_memory(&self, row: usize) -> Found {
        self.learnt(row).await
    }

    #[two_level_cached(key = "batch:<rows>", l1_ttl = "1m", l2_ttl = "1m", each = rows, depends_on("row:<rows>"), crate = crate)]
    async fn batch(&self, rows: &[usize]) -> Found {
        self.query(rows).await
    }

    #[two_level_cached(
        key = "stale:<row>", l1_ttl = "10ms", l2_ttl = "10ms", depends_on("row:<row>"),
        stale_while_revalidate = "30ms", stale_if_error = "1m", crate = crate
    )]
    async fn stale(self: &Arc<Self>, row: usize) -> Found {
        self.query(&[row]).await
    }
}
