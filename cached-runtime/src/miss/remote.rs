//! What a call knows of its keys in L2, and the operations by which it reads and claims them.

use std::mem::take;

use bytes::Bytes;

use super::Miss;
use crate::clock::millis;
use crate::codec::{Body, HEAD_LEN, Header, LEASE_AT, MAGIC, RELEASED, Token};
use crate::instance::{LEASE, Lease, TOKEN_LIFE};
use crate::key::{Name, PerKey};
use crate::l2::{Op, Ops, Reply, Unavailable};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Read {
    Plain,
    /// It also claims a key that is absent.
    OrClaim,
    /// A poll of the keys that others have leased. It brings an entry once its header has changed.
    IfChanged,
    /// It claims the keys that nobody has leased, and brings only the header of one that it loses.
    Claim,
}

/// A key whose flight this call leads.
pub(super) struct Led {
    /// Its place among the call's keys.
    pub at: usize,
    pub remote: Remote,
    /// False after repeated failures, when the lease's holder is likely meant to run beside us.
    waits_for_lease: bool,
    /// The dependencies of an earlier entry, in either level. The next will likely have them too.
    pub likely: Vec<Name>,
}

impl Led {
    pub fn new(at: usize, failures: usize, likely: Option<Vec<Name>>) -> Self {
        Self {
            at,
            remote: Remote::Absent,
            waits_for_lease: failures < 2,
            likely: likely.unwrap_or_default(),
        }
    }

    pub fn needs_a_lease(&self) -> bool {
        matches!(self.remote, Remote::Absent | Remote::Present(_))
    }

    /// The holder that this key waits for.
    pub fn awaited(&self, now: u64) -> Option<u32> {
        if self.waits_for_lease { self.remote.holder(now) } else { None }
    }
}

#[derive(Default)]
pub(super) enum Remote {
    /// Also before the first reply, so that an unread key is claimed as an absent one is.
    #[default]
    Absent,
    /// The start of an entry, or of someone else's lease.
    Present(Head),
    /// From before the claim is sent, so that a cancelled call releases the lease too.
    Leased(Lease),
    /// Another program's value, or one whose invalidation L2 has not confirmed.
    Unusable,
}

pub(super) type Head = smallvec::SmallVec<u8, HEAD_LEN>;

impl Remote {
    pub fn update(&mut self, reply: &Reply) {
        let new = match reply {
            Reply::Done => return,
            Reply::Found(bytes) if bytes.starts_with(&MAGIC) => {
                Self::Present(Head::from(&bytes[..HEAD_LEN.min(bytes.len())]))
            }
            Reply::Found(_) => Self::Unusable,
            _ => Self::Absent,
        };
        if let Self::Leased(lost) = std::mem::replace(self, new) {
            lost.forget();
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
        let header = Header::read(head)?;
        // A deadline further off than any lease is damage, or the work of a clock that has jumped.
        (1..=2 * millis(LEASE))
            .contains(&header.leased_until.saturating_sub(now))
            .then_some(header.holder)
    }
}

impl Miss {
    /// L2's clock, in milliseconds.
    pub(super) fn l2_now(&self) -> Result<u64, Unavailable> {
        Ok(self.l2.as_ref().ok_or(Unavailable)?.clock.at(self.now))
    }

    /// The places in `led` of the keys that `read` applies to, and an operation for each.
    pub(super) fn requests_for(&mut self, read: Read) -> Result<(PerKey<usize>, Ops), Unavailable> {
        let mut asked = PerKey::new();
        let mut ops = Ops::new();
        for place in 0..self.led.len() {
            let led = &self.led[place];
            let key = || self.flights.key(led.at).name.clone();
            ops.push(match (read, &led.remote) {
                (_, Remote::Unusable) => continue,
                (Read::Plain, _) => Op::Get(key()),
                (Read::IfChanged, Remote::Present(head)) if led.waits_for_lease => {
                    Op::GetIfChanged { key: key(), expect: Bytes::copy_from_slice(head) }
                }
                (Read::IfChanged, _) => continue,
                (Read::Claim, remote) if remote.holder(self.l2_now()?).is_some() => continue,
                (Read::OrClaim | Read::Claim, _) => self.take_lease(place, read)?,
            });
            asked.push(place);
        }
        Ok((asked, ops))
    }

    /// The operation takes the lease if the key is still as it was seen. A key that exists keeps its
    /// token, so a holder that is merely slow can still store its value.
    fn take_lease(&mut self, place: usize, read: Read) -> Result<Op, Unavailable> {
        let leased_until = self.l2_now()? + millis(LEASE);
        let led = &mut self.led[place];
        let seen = match &led.remote {
            Remote::Present(head) if read == Read::Claim => Some(Bytes::copy_from_slice(head)),
            _ => None,
        };
        let kept = seen.as_deref().and_then(Header::read);
        let token = kept.map_or_else(Token::new, |header| header.token);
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
        led.remote = Remote::Leased(self.function.instance.leases.hold(
            &self.flights,
            led.at,
            header,
            when_released,
        ));
        let key = self.flights.key(led.at).name.clone();
        let value = Bytes::copy_from_slice(&header.to_bytes());
        let ttl = TOKEN_LIFE;
        Ok(match (seen, kept) {
            (Some(expect), Some(_)) => {
                Op::Patch { key, expect, value: value.slice(LEASE_AT..), ttl }
            }
            // The entry is cut off within its header.
            (Some(expect), None) => Op::Replace { key, expect, value, ttl },
            (None, _) if read == Read::Claim => Op::Create { key, value, ttl },
            (None, _) => Op::GetOrCreate { key, value, ttl },
        })
    }

    pub(super) fn is_leased_elsewhere(&self) -> bool {
        self.l2_now().is_ok_and(|now| self.led.iter().any(|led| led.awaited(now).is_some()))
    }

    pub(super) fn has_a_lease(&self) -> bool {
        self.led.iter().any(|led| matches!(led.remote, Remote::Leased(_)))
    }

    pub(super) fn has_a_token(&self) -> bool {
        self.l2.is_some() && self.led.iter().any(|led| led.remote.token().is_some())
    }

    pub(super) fn give_up_leases(&mut self) {
        for led in &mut self.led {
            if let Remote::Leased(_) = led.remote {
                led.remote = Remote::Absent;
            }
        }
    }

    /// After a failed reload, this makes every instance back off.
    pub(super) fn let_leases_run_out(&mut self) {
        for led in &mut self.led {
            if let Remote::Leased(lease) = take(&mut led.remote) {
                lease.forget();
            }
        }
    }
}
