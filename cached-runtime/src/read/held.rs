//! The leases that this instance holds. One task renews them all, so a load needs no timer.

use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use slab::Slab;
use tokio::time::Instant;

use crate::clock::millis;
use crate::entry::{Header, LEASE_AT};
use crate::key::Name;
use crate::store::{Link, Op};

/// How long a dead holder delays the others.
pub(super) const LEASE: Duration = Duration::from_secs(2);
const RENEW_EVERY: Duration = Duration::from_millis(500);

/// How long a key with no value stays after its last renewal, for a slow holder to fill.
pub(super) const TOKEN_LIFE: Duration = Duration::from_secs(10);

pub(super) type LeaseId = usize;

struct Lease {
    key: Name,
    /// Its deadline is that of the latest claim or renewal.
    header: Header,
    /// When its load ended, if the release could not be sent then.
    released: Option<Instant>,
}

impl Lease {
    /// Rewrites the lease, if it is still this holder's. That is safe in any session.
    fn rewrite(&self, to: Header) -> Op {
        let expect = Bytes::copy_from_slice(&self.header.to_bytes()[..LEASE_AT + size_of::<u32>()]);
        let value = Bytes::copy_from_slice(&to.to_bytes()[LEASE_AT..]);
        Op::Patch { key: self.key.clone(), expect, value, ttl: TOKEN_LIFE }
    }

    fn release(&self) -> Op {
        self.rewrite(Header::released(self.header.token))
    }
}

#[derive(Default)]
pub(crate) struct Leases(Mutex<Slab<Lease>>);

impl Leases {
    pub(super) fn hold(&self, key: Name, header: Header) -> LeaseId {
        self.0.lock().insert(Lease { key, header, released: None })
    }

    /// Stops renewing a lease, as when a fill has ended it.
    pub(super) fn forget(&self, id: LeaseId) {
        self.0.lock().remove(id);
    }

    pub(super) fn release(&self, id: LeaseId, link: &Link) {
        let mut leases = self.0.lock();
        match link.line() {
            Some(line) => line.send([leases.remove(id).release()].into()),
            None => leases[id].released = Some(Instant::now()),
        }
    }

    /// Renews the leases that are due, and sends the releases that a break held up.
    pub fn maintain(&self, link: &Link) {
        let mut leases = self.0.lock();
        let Some(line) = link.line() else {
            return leases.retain(|_, lease| lease.released.is_none_or(|at| at.elapsed() < LEASE));
        };
        let (leased_until, mut ops) = (line.clock.at(Instant::now()) + millis(LEASE), Vec::new());
        leases.retain(|_, lease| {
            if lease.released.is_some() {
                ops.push(lease.release());
            } else if leased_until.abs_diff(lease.header.leased_until) >= millis(RENEW_EVERY) {
                lease.header.leased_until = leased_until;
                ops.push(lease.rewrite(lease.header));
            }
            lease.released.is_none()
        });
        line.send(ops.into());
    }
}
