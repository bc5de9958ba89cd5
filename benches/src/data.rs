//! The keys and values that are cached, and the orders in which keys are asked for.

use std::borrow::Cow;
use std::fmt::Debug;
use std::hash::Hash;
use std::sync::LazyLock;

use fastrand::Rng;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub trait Key: Clone + Eq + Hash + Send + Sync + 'static {
    const NAME: &str;

    fn nth(n: u64) -> Self;

    /// For peers that take only strings. Their callers have to build one on each call.
    fn text(&self) -> Cow<'_, str>;
}

impl Key for u64 {
    const NAME: &str = "integer";

    fn nth(n: u64) -> Self {
        n
    }

    fn text(&self) -> Cow<'_, str> {
        format!("item:{self}").into()
    }
}

impl Key for String {
    const NAME: &str = "string";

    fn nth(n: u64) -> Self {
        format!("customer-{n:06}@example.com")
    }

    fn text(&self) -> Cow<'_, str> {
        self.into()
    }
}

impl Key for Uuid {
    const NAME: &str = "UUID";

    fn nth(n: u64) -> Self {
        Self::from_u128(Rng::with_seed(n).u128(..))
    }

    fn text(&self) -> Cow<'_, str> {
        format!("item:{self}").into()
    }
}

impl Key for (u32, u64) {
    const NAME: &str = "two-part";

    fn nth(n: u64) -> Self {
        (n as u32 % 100, n / 100)
    }

    fn text(&self) -> Cow<'_, str> {
        format!("item:{}:{}", self.0, self.1).into()
    }
}

/// Anything that every peer can cache, made from a database row.
pub trait Value:
    From<u64> + Clone + Debug + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static
{
}

impl<V> Value for V where
    V: From<u64> + Clone + Debug + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static
{
}

/// A catalogue row of about 1 KB, in eight allocations.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Item {
    pub row: u64,
    name: String,
    sku: String,
    cents: u32,
    in_stock: bool,
    tags: Vec<String>,
    description: String,
}

impl From<u64> for Item {
    fn from(row: u64) -> Self {
        Self {
            row,
            name: prose(row, 40),
            sku: prose(row >> 8, 12),
            cents: (row % 100_000) as u32,
            in_stock: row.is_multiple_of(2),
            tags: (1..=4).map(|tag| prose(row >> tag, 10)).collect(),
            description: prose(row >> 16, 910),
        }
    }
}

/// `length` bytes, 1 MiB at most, of made-up words: they compress a little, as real text does.
pub fn prose(seed: u64, length: usize) -> String {
    const STARTS: usize = 1 << 20;
    static CORPUS: LazyLock<String> = LazyLock::new(|| {
        let mut rng = Rng::with_seed(0);
        let words: Vec<String> =
            (0..2_000).map(|n| (0..3 + n % 7).map(|_| rng.lowercase()).collect()).collect();
        let mut corpus = String::new();
        while corpus.len() < 2 * STARTS {
            corpus.extend([&words[rng.usize(..words.len())], " "]);
        }
        corpus
    });
    CORPUS[seed as usize % STARTS..][..length].to_owned()
}

#[derive(Clone, Copy, PartialEq)]
pub enum Spread {
    /// Four calls in five ask for one key.
    Hot,
    /// The key of rank n is asked for in proportion to 1/n.
    Zipf,
    Uniform,
}

impl Spread {
    pub const ALL: [Self; 3] = [Self::Hot, Self::Zipf, Self::Uniform];

    pub fn name(self) -> &'static str {
        match self {
            Self::Hot => "one hot key",
            Self::Zipf => "Zipf",
            Self::Uniform => "uniform",
        }
    }

    /// An endless, repeatable run of indices below `keys`.
    pub fn draws(self, keys: u32, seed: u64) -> impl Iterator<Item = u32> {
        let mut rng = Rng::with_seed(seed);
        let mut total = 0.0;
        let cumulative = Vec::from_iter((1..=keys).map(|rank| {
            total += 1.0 / f64::from(rank);
            total
        }));
        std::iter::repeat_with(move || match self {
            Self::Hot if rng.u8(..5) > 0 => 0,
            Self::Hot | Self::Uniform => rng.u32(..keys),
            Self::Zipf => {
                let point = rng.f64() * total;
                cumulative.partition_point(|&sum| sum < point) as u32
            }
        })
    }
}
