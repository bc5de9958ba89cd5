//! The first 32 bytes of an entry. They never move, so that releases with different formats
//! can still share leases and void each other's loads.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::{Buf, BufMut};

use super::MAGIC;

pub(super) const LEN: usize = 32;

/// Where the holder and the lease's deadline start.
pub(crate) const LEASE_AT: usize = 20;

/// The deadline of a lease that has ended with no new value. It differs from a fill's, or a claim
/// that expects it would also succeed on the entry that someone else has filled since.
pub(crate) const RELEASED: u64 = 1;

/// On an entry with a value, only these bits of `holder` tell one holder from the next. The others
/// keep the entry's lifetime, which a reader with a shorter TTL needs during a reload too.
const HOLDER_BITS: u32 = 0xf;

/// Names one life of a key, from the claim that made it until it is deleted or expires.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Token(pub u128);

impl Token {
    pub fn new() -> Self {
        static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(0));
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self(u128::from(*PROCESS) << 64 | u128::from(COUNT.fetch_add(1, Ordering::Relaxed)))
    }

    /// The token that follows the magic, in an entry or a marker.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        bytes.strip_prefix(&MAGIC)?.try_get_u128().ok().map(Self)
    }

    /// How every entry or marker with this token starts.
    pub fn prefix(self) -> [u8; LEASE_AT] {
        let mut prefix = [0; LEASE_AT];
        let mut out = &mut prefix[..];
        out.put_slice(&MAGIC);
        out.put_u128(self.0);
        prefix
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub token: Token,
    /// Tells one holder of the lease from the next.
    pub holder: u32,
    /// In milliseconds on the store's clock.
    pub leased_until: u64,
}

impl Header {
    pub fn unleased(token: Token) -> Self {
        Self { token, holder: 0, leased_until: 0 }
    }

    /// A filled entry has no holder, so that field holds the entry's lifetime.
    pub fn filled(token: Token, lifetime: Option<u32>) -> Self {
        Self { holder: lifetime.unwrap_or(0), ..Self::unleased(token) }
    }

    /// Once the entry has been claimed, it is rounded up to 16 ms.
    pub fn lifetime(&self) -> Option<u32> {
        match self.leased_until {
            0 => (self.holder > 0).then_some(self.holder),
            _ => (self.holder > HOLDER_BITS).then_some(self.holder | HOLDER_BITS),
        }
    }

    /// The header for the next holder of an entry that has a value.
    pub fn passed_on(self, leased_until: u64) -> Self {
        Self { holder: self.holder ^ fastrand::u32(1..=HOLDER_BITS), leased_until, ..self }
    }

    /// For a key that is left with no value.
    pub fn released(token: Token) -> Self {
        Self { token, holder: 0, leased_until: RELEASED }
    }

    pub fn read(bytes: &[u8]) -> Option<Self> {
        let mut lease = bytes.get(LEASE_AT..LEN)?;
        let holder = lease.get_u32();
        let leased_until = lease.get_u64();
        Some(Self { token: Token::read(bytes)?, holder, leased_until })
    }

    pub fn to_bytes(self) -> [u8; LEN] {
        let mut bytes = [0; LEN];
        let mut out = &mut bytes[..];
        out.put_slice(&self.token.prefix());
        out.put_u32(self.holder);
        out.put_u64(self.leased_until);
        bytes
    }
}
