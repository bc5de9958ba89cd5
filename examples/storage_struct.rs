//! Caching a model whose serde form was made for an API, with skipped and secret fields.
//!
//! A skipped field would come back from L2 as its default. The cache notices, logs an error and
//! keeps the value in L1 only. So cache a struct that says exactly what to store.

use anyhow::Result;
use cached_runtime::{Cache, L2State, MemoryStore, two_level_cached};
use serde::{Deserialize, Serialize};

/// The model. API responses leave out its last two fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Account {
    id: u64,
    name: String,
    #[serde(skip)]
    is_admin: bool,
    #[serde(skip)]
    password_hash: String,
}

/// What L2 holds: it has the hidden field that readers need, and no place for the secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct StoredAccount {
    id: u64,
    name: String,
    is_admin: bool,
}

impl From<Account> for StoredAccount {
    /// With no `..`, a new field of the model does not compile until it is stored or left out.
    fn from(Account { id, name, is_admin, password_hash: _ }: Account) -> Self {
        Self { id, name, is_admin }
    }
}

async fn query_account(id: u64) -> Account {
    Account { id, name: "operator".into(), is_admin: true, password_hash: "a secret".into() }
}

/// The mistake.
#[two_level_cached(key = "model:<id>", l1_ttl = "1m", l2_ttl = "30m")]
async fn model(id: u64) -> Account {
    query_account(id).await
}

#[two_level_cached(key = "account:<id>", l1_ttl = "1m", l2_ttl = "30m")]
async fn account(id: u64) -> StoredAccount {
    query_account(id).await.into()
}

/// A secret that must be cached stays in this process. It goes when the account is invalidated.
#[two_level_cached(
    key = "password:<id>",
    l1_ttl = "5s",
    l2_ttl = "off",
    depends_on("account:<id>")
)]
async fn password_hash(id: u64) -> String {
    query_account(id).await.password_hash
}

#[tokio::main]
async fn main() -> Result<()> {
    let builder = Cache::builder().store(MemoryStore::new());
    let (first, second) = (builder.clone().build().await?, builder.build().await?);

    first.scope(model(1)).await;
    assert_eq!(first.stats().family("model:<id>").map(|family| family.unstorable), Some(1));
    assert!(!matches!(first.inspect("model:1").await.l2, L2State::Entry { .. }));
    println!("The model is kept out of L2, since it would not come back the same");

    first.scope(account(1)).await;
    let shared = second.scope(account(1)).await;
    assert!(shared.is_admin);
    assert_eq!(second.stats().family("account:<id>").map(|family| family.l2_hits), Some(1));
    println!("Another instance reads from L2: {shared:?}");

    first.scope(password_hash(1)).await;
    let secret = first.inspect("password:1").await;
    assert!(secret.l1.is_some() && secret.l2 == L2State::Absent);
    first.invalidate("account:1").await;
    assert_eq!(first.inspect("password:1").await.l1, None);
    println!("The secret was in L1 only, and went with its account");
    Ok(())
}
