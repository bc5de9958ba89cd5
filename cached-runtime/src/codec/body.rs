//! What a fill writes after the header.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{HEAD_LEN, Header, Payload, Token, header};
use crate::clock::millis;
use crate::key::Name;

const FORMAT_VERSION: u8 = 1;

/// A value with more is not stored.
pub(crate) const MAX_DEPENDENCIES: usize = 10_000;

/// By how many milliseconds two instances may disagree about the store's clock.
pub(crate) const CLOCK_ERROR: u64 = 100;

const IS_NULL: u8 = 1;
const IS_COMPRESSED: u8 = 2;
/// The other six bits of the flags hold `stale_limit`, rounded down to a power of two.
const STALE_LIMIT_SHIFT: u32 = 2;

/// A name that an entry was built from, and the token that its marker had then.
pub(crate) type Dependency = (Name, Token);

pub(crate) struct Body {
    /// In milliseconds on the store's clock.
    pub fresh_until: u64,
    /// For how many milliseconds the writer made it fresh. Release 0.1.0 did not say.
    pub lifetime: Option<u32>,
    /// For how many milliseconds it may be served stale, whatever the reader's options.
    pub stale_limit: Option<u64>,
    /// Whether the value means "nothing", as `None` or an empty list does.
    pub is_null: bool,
    pub dependencies: Vec<Dependency>,
    pub payload: Payload,
}

/// The seed of an entry's checksum. An entry read for another function or key fails it.
pub(crate) fn checksum_seed(function: u64, key: &str, kinds: u64) -> u64 {
    xxh3_64_with_seed(key.as_bytes(), function ^ kinds)
}

impl Body {
    /// The whole entry, with no lease.
    pub fn write(&self, token: Token, seed: u64) -> Bytes {
        let names: usize = self.dependencies.iter().map(|(name, _)| 20 + name.len()).sum();
        let mut out = Vec::with_capacity(HEAD_LEN + 20 + names + self.payload.bytes.len());
        out.put_slice(&Header::filled(token, self.lifetime).to_bytes());
        out.put_u8(FORMAT_VERSION);
        out.put_u64(0);
        out.put_u64(self.fresh_until);
        out.put_u8(self.payload.format);
        out.put_u8(self.flags());
        out.put_u64(self.payload.digest);
        out.put_u16(self.dependencies.len() as u16);
        for (name, token) in &self.dependencies {
            out.put_u128(token.0);
            out.put_u32(name.len() as u32);
            out.put_slice(name.as_bytes());
        }
        out.put_slice(&self.payload.bytes);
        let checksum = xxh3_64_with_seed(&out[HEAD_LEN..], seed);
        out[HEAD_LEN - 8..HEAD_LEN].copy_from_slice(&checksum.to_be_bytes());
        out.into()
    }

    fn flags(&self) -> u8 {
        let stale_limit = self.stale_limit.map_or(0, |limit| (limit.min(1 << 60) + 1).ilog2() + 1);
        let mut flags = (stale_limit as u8) << STALE_LIMIT_SHIFT;
        if self.is_null {
            flags |= IS_NULL;
        }
        if self.payload.compressed {
            flags |= IS_COMPRESSED;
        }
        flags
    }

    /// How long it stays fresh to a reader whose own TTL is `max_age`. Zero if it has been stale
    /// for less than `grace`, and `None` if it is of no use.
    pub fn time_left(&self, now: u64, max_age: Duration, grace: Duration) -> Option<Duration> {
        let fresh_until = self.fresh_until_within(max_age, now)?;
        let is_in_grace = !self.is_null
            && now < fresh_until + millis(grace)
            && self.stale_limit.is_none_or(|limit| now < self.fresh_until.saturating_add(limit));
        (now < fresh_until || is_in_grace)
            .then(|| Duration::from_millis(fresh_until.saturating_sub(now)))
    }

    /// `None` if its age is unknown, and its writer's TTL was longer.
    fn fresh_until_within(&self, max_age: Duration, now: u64) -> Option<u64> {
        let max_age = millis(max_age);
        let latest = now + max_age;
        match self.lifetime {
            Some(lifetime) => {
                let excess = u64::from(lifetime).saturating_sub(max_age);
                Some(self.fresh_until.saturating_sub(excess).min(latest))
            }
            None => {
                (self.fresh_until <= latest + CLOCK_ERROR).then_some(self.fresh_until.min(latest))
            }
        }
    }

    pub fn age(&self, now: u64) -> Option<Duration> {
        Some(Duration::from_millis(
            (now + u64::from(self.lifetime?)).saturating_sub(self.fresh_until),
        ))
    }

    /// Whether anything follows the header, readable or not.
    pub fn is_in(entry: &[u8]) -> bool {
        entry.len() > header::LEN
    }

    /// Reads an entry of this format. With no `seed`, its checksum is not checked.
    pub fn read(entry: &Bytes, seed: Option<u64>) -> Option<Self> {
        let mut rest = entry.get(header::LEN..)?.strip_prefix(&[FORMAT_VERSION])?;
        let checksum = rest.try_get_u64().ok()?;
        if seed.is_some_and(|seed| xxh3_64_with_seed(rest, seed) != checksum) {
            return None;
        }
        let mut fixed = rest.split_off(..20)?;
        let fresh_until = fixed.get_u64();
        let format = fixed.get_u8();
        let flags = fixed.get_u8();
        let digest = fixed.get_u64();
        let count = fixed.get_u16();
        let mut dependency = || {
            let token = Token(rest.try_get_u128().ok()?);
            let len = rest.try_get_u32().ok()? as usize;
            Some((str::from_utf8(rest.split_off(..len)?).ok()?.into(), token))
        };
        let dependencies = (0..count).map(|_| dependency()).collect::<Option<_>>()?;
        let compressed = flags & IS_COMPRESSED != 0;
        let payload = Payload { format, compressed, digest, bytes: entry.slice_ref(rest) };
        let stale_limit = (flags >> STALE_LIMIT_SHIFT).checked_sub(1).map(|log| (1 << log) - 1);
        let lifetime = Header::read(entry).and_then(|header| header.lifetime());
        Some(Self {
            fresh_until,
            lifetime,
            stale_limit,
            is_null: flags & IS_NULL != 0,
            dependencies,
            payload,
        })
    }
}
