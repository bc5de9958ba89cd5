//! A lease tells other instances that this one is loading a key, so that they wait for it.
//!
//! It lies in the header of the key's own entry, beside the token. Taking a lease over or
//! releasing it keeps the token, so a holder that is merely slow can still store its value.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use slab::Slab;
use tokio::time::Instant;

use crate::clock::millis;
use crate::codec::{Body, HEAD_LEN, Header, LEASE_AT, MAGIC, RELEASED, Token};
use crate::key::Name;
use crate::l2::{ClientSlot, Op, Reply};
use crate::liveness::Liveness;

/// How long a dead holder delays the others.
const LEASE: Duration = Duration::from_secs(2);
const RENEW_EVERY: Duration = Duration::from_millis(500);

/// How long a key with no value stays after its last renewal, for a slow holder to fill.
pub(super) const TOKEN_LIFE: Duration = Duration::from_secs(10);

/// What a call knows of one key in L2.
pub(super) enum Remote {
    /// Also before the first reply, so that an unread key is claimed as an absent one is.
    Absent,
    /// The start of an entry, or of someone else's lease.
    Present(Bytes),
    Leased(Lease),
    /// Another program's value, or one whose invalidation L2 has not confirmed.
    Unusable,
}

impl Remote {
    pub fn from_reply(reply: &Reply) -> Self {
        match reply {
            Reply::Found(bytes) if bytes.starts_with(&MAGIC) => {
                Self::Present(bytes.slice(..HEAD_LEN.min(bytes.len())))
            }
            Reply::Found(_) => Self::Unusable,
            _ => Self::Absent,
        }
    }

    /// The token that the key had before the load began. A fill needs one.
    pub fn token(&self) -> Option<Token> {
        match self {
            Self::Present(head) => Token::read(head),
            Self::Leased(lease) => Some(lease.token),
            Self::Absent | Self::Unusable => None,
        }
    }

    /// The holder of a lease on it, other than this call.
    pub fn holder(&self, now: u64) -> Option<u32> {
        let Self::Present(head) = self else { return None };
        // A deadline further off than any lease is damage, or the work of a clock that has jumped.
        let is_live = |header: &Header| {
            (1..=2 * millis(LEASE)).contains(&header.leased_until.saturating_sub(now))
        };
        Header::read(head).filter(is_live).map(|header| header.holder)
    }

    /// Like [`claim`](Self::claim) of an absent key, but it reads one that is there.
    pub fn read_or_claim(
        key: &Name,
        now: u64,
        leases: &Arc<Leases>,
        load: &Arc<Liveness>,
    ) -> (Lease, Op) {
        match Self::Absent.claim(key, now, leases, load) {
            (lease, Op::Create { key, value, ttl }) => (lease, Op::GetOrCreate { key, value, ttl }),
            other => other,
        }
    }

    /// The operation that takes the lease if the key is still as it was seen. The guard exists
    /// before that is sent, so that a cancelled call releases the lease too.
    pub fn claim(
        &self,
        key: &Name,
        now: u64,
        leases: &Arc<Leases>,
        load: &Arc<Liveness>,
    ) -> (Lease, Op) {
        let seen = if let Self::Present(head) = self { Some(head.clone()) } else { None };
        let kept = seen.as_deref().and_then(Header::read);
        let token = kept.map_or_else(Token::new, |header| header.token);
        let leased_until = now + millis(LEASE);
        let (header, when_released) = match kept {
            Some(header) if seen.as_deref().is_some_and(Body::is_in) => {
                let claimed = header.passed_on(leased_until);
                (claimed, claimed.passed_on(RELEASED))
            }
            _ => (
                Header { token, holder: fastrand::u32(1..), leased_until },
                Header::released(token),
            ),
        };
        let id = leases.held.lock().insert(Held {
            key: key.clone(),
            header,
            when_released,
            load: Some(load.clone()),
            released: None,
        });
        let (key, value, ttl) =
            (key.clone(), Bytes::copy_from_slice(&header.to_bytes()), TOKEN_LIFE);
        let op = match (seen, kept) {
            (Some(expect), Some(_)) => {
                Op::Patch { key, expect, value: value.slice(LEASE_AT..), ttl }
            }
            // The entry is cut off within its header.
            (Some(expect), None) => Op::Replace { key, expect, value, ttl },
            (None, _) => Op::Create { key, value, ttl },
        };
        (Lease { leases: leases.clone(), id, token, must_release: true }, op)
    }
}

/// It is renewed while this lives, and released when this is dropped.
pub(super) struct Lease {
    leases: Arc<Leases>,
    id: usize,
    token: Token,
    must_release: bool,
}

impl Lease {
    /// For a lease that was never won, that a fill has ended, or that should run out.
    pub fn forget(&mut self) {
        self.must_release = false;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut held = self.leases.held.lock();
        match self.must_release.then(|| self.leases.l2.client()) {
            None => _ = held.remove(self.id),
            Some(Some(client)) => client.send(held.remove(self.id).release()),
            Some(None) => held[self.id].released = Some(Instant::now()),
        }
    }
}

struct Held {
    key: Name,
    /// Its deadline is that of the latest claim or renewal.
    header: Header,
    when_released: Header,
    /// `None` once the lease was released because nobody polls its load.
    load: Option<Arc<Liveness>>,
    /// When its load ended, if the release could not be sent then.
    released: Option<Instant>,
}

impl Held {
    /// Rewrites the lease, if it is still this holder's. That is safe in any session.
    fn rewrite(&self, to: Header) -> Op {
        let expect = Bytes::copy_from_slice(&self.header.to_bytes()[..LEASE_AT + size_of::<u32>()]);
        let value = Bytes::copy_from_slice(&to.to_bytes()[LEASE_AT..]);
        Op::Patch { key: self.key.clone(), expect, value, ttl: TOKEN_LIFE }
    }

    fn release(&self) -> Op {
        self.rewrite(self.when_released)
    }
}

/// The leases that this instance holds. One task renews them all, so a load needs no timer.
pub(crate) struct Leases {
    l2: Arc<ClientSlot>,
    held: Mutex<Slab<Held>>,
}

impl Leases {
    pub fn new(l2: Arc<ClientSlot>) -> Arc<Self> {
        Arc::new(Self { l2, held: Mutex::default() })
    }

    /// Renews the leases that are due, and releases those of parked loads, and sends the releases
    /// that an outage held up.
    pub fn maintain(&self) {
        let mut held = self.held.lock();
        let Some(client) = self.l2.client() else {
            return held.retain(|_, lease| lease.released.is_none_or(|at| at.elapsed() < LEASE));
        };
        let (leased_until, mut ops) = (client.clock.now() + millis(LEASE), Vec::new());
        held.retain(|_, lease| {
            if lease.released.is_some() || lease.load.take_if(|load| load.is_parked()).is_some() {
                ops.push(lease.release());
            } else if lease.load.is_some()
                && leased_until.abs_diff(lease.header.leased_until) >= millis(RENEW_EVERY)
            {
                lease.header.leased_until = leased_until;
                ops.push(lease.rewrite(lease.header));
            }
            lease.released.is_none()
        });
        drop(held);
        ops.into_iter().for_each(|op| client.send(op));
    }
}
