//! When a name is to be invalidated again.
//!
//! A replica that lags needs one repeat, after `again_after`. A write whose time of commit is
//! unknown is repeated at doubling intervals, so a late commit is hidden for no longer than it took.

use std::time::Duration;

use tokio::time::Instant;

use crate::jobs::TICK;

/// The repeats that a write is owed. Zero means none.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Owed {
    pub again_after: Duration,
    /// For how long the database may still commit the write.
    pub may_commit_for: Duration,
}

impl Owed {
    /// For a transaction whose end the cache is not told of.
    pub const OPEN_TRANSACTION: Duration = Duration::from_secs(120);
    /// For a statement whose caller has gone. It may be waiting for the lock of a migration.
    pub const ABANDONED_STATEMENT: Duration = Duration::from_secs(900);

    pub fn max(self, other: Self) -> Self {
        Self {
            again_after: self.again_after.max(other.again_after),
            may_commit_for: self.may_commit_for.max(other.may_commit_for),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// For the writes whose `again_after` has this binary logarithm, in nanoseconds.
    Once(u32),
    Doubling,
}

/// Stands for several of a name's writes of one kind. It keeps the first repeat that they are owed as
/// well as the last, or a name that is written all the time would never have one.
struct Series {
    kind: Kind,
    written: Instant,
    next: Instant,
    last: Instant,
}

/// The repeats of one name.
#[derive(Default)]
pub(super) struct Repeats(Vec<Series>);

impl Repeats {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, owed: Owed, now: Instant) {
        if let Some(magnitude) = owed.again_after.as_nanos().checked_ilog2() {
            self.plan(Kind::Once(magnitude), now, owed.again_after, owed.again_after);
        }
        if !owed.may_commit_for.is_zero() {
            self.plan(Kind::Doubling, now, TICK / 2, owed.may_commit_for);
        }
    }

    fn plan(&mut self, kind: Kind, now: Instant, first: Duration, last: Duration) {
        let mut new = Series { kind, written: now, next: now + first, last: now + last };
        // The writes between the first and the last wait for the last, so those must be close.
        let is_close = |old: &Series| kind == Kind::Doubling || new.next <= old.next + first / 8;
        let close = self.0.extract_if(.., |old| old.kind == kind && is_close(old)).next();
        if let Some(old) = close {
            new.next = new.next.min(old.next);
            new.last = new.last.max(old.last);
        }
        self.0.push(new);
    }

    /// Whether a repeat is due by `limit`. If so, the next one is planned.
    pub fn take_due(&mut self, limit: Instant, now: Instant) -> bool {
        let is_due = self.0.iter().any(|series| series.next <= limit);
        self.0.retain_mut(|series| match series.kind {
            _ if series.next > limit => true,
            Kind::Once(_) => {
                series.next = series.last;
                series.last > limit
            }
            Kind::Doubling => {
                // A repeat may be made a tick late, so it is planned that much earlier.
                series.next = series.last.min(now + (now - series.written).saturating_sub(TICK));
                series.last > now
            }
        });
        is_due
    }

    /// When the first repeat is due.
    pub fn next(&self) -> Option<Instant> {
        self.0.iter().map(|series| series.next).min()
    }

    /// When the last repeat is due.
    pub fn end(&self) -> Option<Instant> {
        self.0.iter().map(|series| series.last).max()
    }

    pub fn still_owed(&self, now: Instant) -> Owed {
        let owed = |series: &Series| match series.kind {
            Kind::Once(_) => Owed { again_after: series.last - now, ..Owed::default() },
            Kind::Doubling => Owed { may_commit_for: series.last - now, ..Owed::default() },
        };
        self.0.iter().map(owed).fold(Owed::default(), Owed::max)
    }
}
