//! A loaded value on its way to L2.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use super::Miss;
use super::remote::Remote;
use crate::clock::millis;
use crate::codec::{Body, Header, LEASE_AT, Payload, Stamp, Summary, Token};
use crate::instance::{FunctionState, TOKEN_LIFE};
use crate::key::Name;
use crate::l1::Flights;
use crate::l2::{L2Client, Op, Reply};

/// If it is dropped before L2 has answered, its lease is released.
pub(super) struct Fill {
    function: Arc<FunctionState>,
    flights: Arc<Flights>,
    at: usize,
    token: Token,
    /// It holds the lease, if this call has it.
    remote: Remote,
    /// `None` if the value is not to be stored, or has been sent.
    draft: Option<Draft>,
    /// The stamp of its copy in L1, and the one that this fill proves.
    stamp: Stamp,
    proven_stamp: Option<Stamp>,
    room: Option<OwnedSemaphorePermit>,
    loaded_at: Instant,
    is_answered: bool,
}

/// An entry that lacks only the tokens of its dependencies.
struct Draft {
    payload: Payload,
    dependencies: Vec<Name>,
    is_null: bool,
    fresh_until: Instant,
    /// After this it may not even be served stale, whatever the reader's options.
    ends: Option<Instant>,
}

impl Fill {
    /// `None` if the key has no token.
    pub fn new(
        miss: &Miss,
        at: usize,
        remote: Remote,
        summary: Summary,
        ends: Option<Instant>,
    ) -> Option<Self> {
        miss.l2.as_ref()?;
        let token = remote.token()?;
        let answer = miss.answers[at].as_ref()?;
        let fresh_until = answer.fresh_in_l2_until;
        let payload =
            if fresh_until > miss.now { miss.encode(&answer.value, summary) } else { None };
        Some(Self {
            function: miss.function.clone(),
            flights: miss.flights.clone(),
            at,
            token,
            remote,
            stamp: answer.stamp,
            proven_stamp: None,
            room: miss
                .instance()
                .room_for_fill(payload.as_ref().map_or(0, |payload| payload.bytes.len())),
            draft: payload.map(|payload| Draft {
                payload,
                dependencies: answer.names().cloned().collect(),
                is_null: answer.is_null,
                fresh_until,
                ends,
            }),
            loaded_at: miss.now,
            is_answered: false,
        })
    }

    /// Whether it may run in the background.
    pub fn has_room(&self) -> bool {
        self.room.is_some()
    }

    pub fn has_value(&self) -> bool {
        self.draft.is_some()
    }

    pub fn discard_value(&mut self) {
        self.draft = None;
    }

    /// Writes the entry if the key still has the token from before the load. With nothing to
    /// store it writes a bare header, which ends the lease, drops a stale value, and still shows
    /// whether the load was overtaken.
    pub fn compare_and_set(&mut self, miss: &Miss, client: &L2Client) -> Op {
        let entry = self.entry(miss, client);
        let bare =
            || (Bytes::copy_from_slice(&Header::released(self.token).to_bytes()), TOKEN_LIFE);
        let (value, ttl) = entry.unwrap_or_else(bare);
        Op::Replace {
            key: self.flights.key(self.at).name.clone(),
            expect: value.slice(..LEASE_AT),
            value,
            ttl,
        }
    }

    /// The entry's bytes, and its life in L2. One dependency with no proven marker keeps it out.
    fn entry(&mut self, miss: &Miss, client: &L2Client) -> Option<(Bytes, Duration)> {
        let Draft { payload, dependencies, is_null, fresh_until, ends } = self.draft.take()?;
        self.proven_stamp = Some(miss.markers.stamp(self.token, dependencies.iter())?);
        let stale_limit = ends.map(|end| end - fresh_until);
        let body = Body {
            fresh_until: client.clock.at(fresh_until),
            lifetime: millis(fresh_until - self.loaded_at).try_into().ok(),
            stale_limit: stale_limit.map(millis),
            is_null,
            dependencies: dependencies
                .iter()
                .map(|name| (name.clone(), miss.markers.proven[name]))
                .collect(),
            payload,
        };
        let window = if is_null { Duration::ZERO } else { miss.request.options.stale_window() };
        let life = (fresh_until - miss.now) + window.min(stale_limit.unwrap_or(window));
        Some((body.write(self.token, self.flights.key(self.at).seed), life))
    }

    pub fn finish(mut self, reply: &Reply) {
        if reply.is_failure() {
            return;
        }
        self.is_answered = true;
        self.remote.update(&Reply::Absent);
        let FunctionState { instance, counters, .. } = &*self.function;
        counters.l2_latency.record(self.loaded_at.elapsed());
        let key = self.flights.key(self.at);
        if *reply != Reply::Done {
            // The token is gone, so the value may be older than some invalidation.
            counters.refused_fills.add(1);
            instance.l1.lock().invalidate_stamped(key, self.stamp);
        } else if let Some(proven) = self.proven_stamp
            && proven != self.stamp
        {
            instance.l1.lock().restamp(key, self.stamp, proven);
        }
    }
}

impl Drop for Fill {
    fn drop(&mut self) {
        if !self.is_answered {
            self.function.counters.l2_errors.add(1);
        }
    }
}
