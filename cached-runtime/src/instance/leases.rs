//! A lease tells other instances that this one is loading a key, so that they wait for it.
//!
//! It lies in the header of the key's own entry, beside the token. One tick renews all the leases
//! that this instance holds, so a load needs no timer.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use slab::Slab;
use tokio::time::Instant;

use crate::clock::millis;
use crate::codec::{Header, LEASE_AT, Token};
use crate::key::Name;
use crate::l1::Flights;
use crate::l2::{ClientSlot, Op};

/// How long a dead holder delays the others.
pub(crate) const LEASE: Duration = Duration::from_secs(2);
const RENEW_EVERY: Duration = Duration::from_millis(500);

/// How long a key with no value stays after its last renewal, for a slow holder to fill.
pub(crate) const TOKEN_LIFE: Duration = Duration::from_secs(10);

pub(crate) struct Leases {
    l2: Arc<ClientSlot>,
    held: Mutex<Slab<Held>>,
}

struct Held {
    key: Name,
    /// Its deadline is that of the latest claim or renewal.
    header: Header,
    when_released: Header,
    state: State,
}

enum State {
    Loading(Arc<Flights>),
    /// It has been released, because nobody polls its load.
    Parked,
    /// Its load ended at this time, when the release could not be sent.
    Ended(Instant),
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

impl Leases {
    pub fn new(l2: Arc<ClientSlot>) -> Arc<Self> {
        Arc::new(Self { l2, held: Mutex::default() })
    }

    pub fn hold(
        self: &Arc<Self>,
        flights: &Arc<Flights>,
        at: usize,
        header: Header,
        when_released: Header,
    ) -> Lease {
        let key = flights.key(at).name.clone();
        let id = self.held.lock().insert(Held {
            key,
            header,
            when_released,
            state: State::Loading(flights.clone()),
        });
        Lease { leases: self.clone(), id, token: header.token, must_release: true }
    }

    /// Renews the leases that are due, releases those of parked loads, and sends the releases that
    /// an outage has held up.
    pub fn maintain(&self) {
        let Some(client) = self.l2.client() else {
            let has_run_out =
                |lease: &Held| matches!(lease.state, State::Ended(at) if at.elapsed() >= LEASE);
            return self.held.lock().retain(|_, lease| !has_run_out(lease));
        };
        let leased_until = client.clock.now() + millis(LEASE);
        self.held.lock().retain(|_, lease| {
            match &lease.state {
                State::Ended(_) => {
                    client.send(lease.release());
                    return false;
                }
                State::Loading(flights) if flights.liveness.is_parked() => {
                    lease.state = State::Parked;
                    client.send(lease.release());
                }
                State::Loading(_)
                    if leased_until.abs_diff(lease.header.leased_until) >= millis(RENEW_EVERY) =>
                {
                    lease.header.leased_until = leased_until;
                    client.send(lease.rewrite(lease.header));
                }
                State::Loading(_) | State::Parked => {}
            }
            true
        });
    }
}

/// It is renewed while this lives, and released when this is dropped.
pub(crate) struct Lease {
    leases: Arc<Leases>,
    id: usize,
    pub token: Token,
    must_release: bool,
}

impl Lease {
    /// For a lease that was never won, that a fill has ended, or that should run out.
    pub fn forget(mut self) {
        self.must_release = false;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut held = self.leases.held.lock();
        if !self.must_release {
            held.remove(self.id);
        } else if let Some(client) = self.leases.l2.client() {
            client.send(held.remove(self.id).release());
        } else {
            held[self.id].state = State::Ended(Instant::now());
        }
    }
}
