//! Which rows of the log have been read.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// A row's position is its id, or on PostgreSQL its transaction's. Neither is in the order of
/// commits, so the positions that have not shown up yet are kept as gaps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cursor {
    /// Tells this log from another, and from itself before a crash or a restore.
    pub epoch: String,
    pub next: u64,
    /// In order, and all before `next`.
    pub gaps: Vec<Range<u64>>,
    /// When the row before `next` was made. If that row is gone or different, so may others be.
    pub anchor: String,
}

impl Cursor {
    /// From a PostgreSQL snapshot, such as `10:20:10,14`.
    pub fn of_snapshot(epoch: &str, snapshot: &str) -> Self {
        let mut numbers = snapshot.split([':', ',']).skip(1).filter_map(|xid| xid.parse().ok());
        Self {
            epoch: epoch.into(),
            next: numbers.next().unwrap_or(0),
            gaps: numbers.map(|xid| xid..xid + 1).collect(),
            anchor: String::new(),
        }
    }

    pub fn covers(&self, positions: Range<u64>) -> bool {
        let at = self.gaps.partition_point(|gap| gap.end <= positions.start);
        positions.end <= self.next && self.gaps.get(at).is_none_or(|gap| positions.end <= gap.start)
    }

    /// Whether it covers every transaction that the snapshot `other` does.
    pub fn is_at_least(&self, other: &Self) -> bool {
        self.next >= other.next && !self.gaps.iter().any(|gap| other.covers(gap.clone()))
    }

    /// Marks one id as read. Ids are `step` apart.
    pub fn pass(&mut self, id: u64, made: &str, step: u64) {
        if id >= self.next {
            if id - self.next >= step {
                self.gaps.push(self.next..id);
            }
            self.next = id + 1;
            self.anchor = made.into();
            return;
        }
        let at = self.gaps.partition_point(|gap| gap.end <= id);
        if let Some(gap) = self.gaps.get(at).filter(|gap| gap.contains(&id)) {
            let rest = [gap.start..id, id + 1..gap.end];
            self.gaps.splice(at..=at, rest.into_iter().filter(|gap| gap.end - gap.start >= step));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Cursor;

    #[test]
    fn it_covers_exactly_the_ids_that_it_has_passed_in_any_order() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..50 {
            let mut ids = Vec::from_iter(0..30);
            random.shuffle(&mut ids);
            let mut cursor = Cursor::default();
            for count in 1..=ids.len() {
                cursor.pass(ids[count - 1], "", 1);
                for id in 0..31 {
                    assert_eq!(cursor.covers(id..id + 1), ids[..count].contains(&id));
                }
            }
            assert!(cursor.gaps.is_empty());
        }
    }

    #[test]
    fn a_snapshot_is_behind_one_that_has_seen_its_open_transaction_end() {
        let [early, late] = ["10:20:10,14", "10:20:10"].map(|text| Cursor::of_snapshot("", text));
        assert!(late.is_at_least(&early) && !early.is_at_least(&late));
    }
}
