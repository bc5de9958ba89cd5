//! One key of a call, and what L2 has shown of it.

use std::sync::Arc;

use bytes::Bytes;

use super::held::{LEASE, LeaseId, TOKEN_LIFE};
use crate::clock::millis;
use crate::entry::{HEAD_LEN, Header, LEASE_AT, MAGIC, Token, Value};
use crate::key::{Name, Packed};
use crate::local::Flight;
use crate::store::{Op, Reply};

pub(crate) struct Wanted {
    pub(super) name: Name,
    pub(super) packed: Packed,
    /// What its entry in L2 is sealed with.
    pub(super) seal: u64,
    /// The names in the `depends_on` option.
    pub(super) declared: Vec<Name>,
    /// How many flights have failed this call.
    pub(super) wave: usize,
    pub(super) lane: usize,
    /// The flight that this call leads.
    pub(super) flight: Option<Arc<Flight>>,
    pub(super) seen: Seen,
    /// A token that a reply showed before the load began. A fill needs one.
    pub(super) token: Option<Token>,
    pub(super) lease: Option<LeaseId>,
    /// The dependencies of an entry that was of no use. The load will likely learn them again.
    pub(super) likely: Vec<Name>,
    pub value: Option<Value>,
}

impl Wanted {
    pub fn new(name: Name, packed: Packed, seal: u64, declared: Vec<Name>) -> Self {
        Self {
            name,
            packed,
            seal,
            declared,
            wave: 0,
            lane: 0,
            flight: None,
            seen: Seen::Absent,
            token: None,
            lease: None,
            likely: Vec::new(),
            value: None,
        }
    }

    /// Whether this call leads the key, and can store its value in L2.
    pub(super) fn may_fill(&self) -> bool {
        self.flight.is_some() && self.token.is_some()
    }

    /// Whether this call leads the key, and may take it to L2.
    pub(super) fn is_open(&self) -> bool {
        self.flight.is_some() && self.seen != Seen::OffLimits
    }

    pub(super) fn note(&mut self, reply: &Reply) {
        (self.seen, self.token) = match reply {
            Reply::Found(bytes) if bytes.starts_with(&MAGIC) => {
                (Seen::Ours(bytes.slice(..HEAD_LEN.min(bytes.len()))), Token::read(bytes))
            }
            Reply::Found(_) => (Seen::OffLimits, None),
            _ => (Seen::Absent, None),
        };
    }

    pub(super) fn claim(&self, leased_until: u64) -> (Header, Op) {
        let kept = self.seen.header();
        let token = kept.map_or_else(Token::new, |header| header.token);
        let header = Header { token, holder: fastrand::u32(1..), leased_until };
        let (key, value, ttl) =
            (self.name.clone(), Bytes::copy_from_slice(&header.to_bytes()), TOKEN_LIFE);
        let op = match (&self.seen, kept) {
            (Seen::Ours(head), Some(_)) => {
                Op::Patch { key, expect: head.clone(), value: value.slice(LEASE_AT..), ttl }
            }
            // Cut off within its header.
            (Seen::Ours(head), None) => Op::Replace { key, expect: head.clone(), value, ttl },
            _ => Op::Create { key, value, ttl },
        };
        (header, op)
    }
}

/// What the last reply showed under a key.
#[derive(PartialEq)]
pub(super) enum Seen {
    /// Also before the first reply, so that an unread key is claimed as an absent one is.
    Absent,
    /// The start of something that this library wrote.
    Ours(Bytes),
    /// Another program's value, or one whose invalidation L2 has not confirmed.
    OffLimits,
}

impl Seen {
    pub fn header(&self) -> Option<Header> {
        let Self::Ours(head) = self else { return None };
        Header::read(head)
    }

    pub fn holder(&self, now: u64) -> Option<u32> {
        // A deadline further off than any lease is damage, or the work of a clock that has jumped.
        let is_live = |header: &Header| {
            (1..=2 * millis(LEASE)).contains(&header.leased_until.saturating_sub(now))
        };
        self.header().filter(is_live).map(|header| header.holder)
    }
}
