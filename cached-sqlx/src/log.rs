//! Reads the log from a cursor, and tells when rows may have gone unread.

use std::ops::Range;
use std::time::Duration;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};

use crate::change::Change;
use crate::connection::{Connection, Fields, patiently};
use crate::cursor::Cursor;
use crate::dialect::{Dialect, only};
use crate::error::{Error, timed_out};

pub(crate) const PAGE: usize = 5_000;

/// With more gaps than this, a cursor waits for some to close. Two bulk writes on MySQL can take
/// their ids in turn.
const MAX_GAPS: usize = 10_000;

/// The cursor that has every committed row behind it.
pub(crate) async fn present(db: &mut Connection, schema: &str) -> Result<Cursor, Error> {
    let query = db.dialect.present(schema);
    let mut rows = db.rows(&query).await?;
    if db.dialect == Dialect::Postgres {
        if !rows[0].has(0) {
            db.run(&only::prune_call(schema)).await?;
            rows = db.rows(&query).await?;
        }
        let epoch =
            rows[0].get(0).ok_or_else(|| timed_out("another session is resetting the log"))?;
        return Ok(Cursor::of_snapshot(epoch, rows[0].text(1)));
    }
    let mut cursor = Cursor {
        epoch: rows[0].text(0).into(),
        next: rows[0].number(1),
        anchor: rows[0].text(2).into(),
        gaps: rows[1..].iter().map(|gap| gap.number(0)..gap.number(1)).collect(),
    };
    // A gap with that many after it is old enough to be looked at.
    if let Some(recent) = cursor.gaps.iter().rev().nth(MAX_GAPS / 2) {
        let empty = empty_gaps(db, &cursor, recent.start).await?;
        close(&mut cursor, &empty);
    }
    Ok(cursor)
}

/// The gaps before `end` in which no open transaction has a row. An id is taken a moment before its
/// row is written, so `end` has to be a few seconds old.
pub(crate) async fn empty_gaps(
    db: &mut Connection,
    cursor: &Cursor,
    end: u64,
) -> Result<Vec<Range<u64>>, Error> {
    let mut empty = Vec::new();
    if db.dialect == Dialect::MySql {
        let old = &cursor.gaps[..cursor.gaps.partition_point(|gap| gap.end <= end)];
        for gaps in old.chunks(500) {
            let answer = db.first(&only::occupied_gaps(gaps)).await?;
            let pairs = gaps.iter().zip(answer.text(0).chars());
            empty.extend(pairs.filter(|(_, has_row)| *has_row == '0').map(|(gap, _)| gap.clone()));
        }
    }
    Ok(empty)
}

pub(crate) fn close(cursor: &mut Cursor, empty: &[Range<u64>]) {
    cursor.gaps.retain(|gap| {
        let at = empty.partition_point(|other| other.end < gap.end);
        empty.get(at).is_none_or(|other| other.start > gap.start)
    });
}

/// The number of rows from `sources` after `cursor`, and the first one's age.
pub(crate) async fn backlog(
    db: &mut Connection,
    schema: &str,
    cursor: &Cursor,
    sources: impl Iterator<Item = u64>,
) -> Result<(u64, Duration), Error> {
    let sources = Vec::from_iter(sources.map(|source| source.to_string()).chain(["-1".into()]));
    let row = db.first(&db.dialect.backlog(schema, cursor, &sources.join(", "))).await?;
    Ok((row.number(0), Duration::from_millis(row.number(1))))
}

/// Deletes some old rows. True if there are more.
pub(crate) async fn prune(db: &mut Connection, schema: &str) -> Result<bool, Error> {
    let call = match db.dialect {
        Dialect::Postgres => only::prune_call(schema),
        Dialect::MySql => only::PRUNE_CALL.into(),
        Dialect::Sqlite => return Ok(false),
    };
    db.may_be_in_transaction = true;
    let answer = db.first(&call).await?;
    db.may_be_in_transaction = false;
    Ok(matches!(answer.text(0), "t" | "1"))
}

/// How a poll has ended.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    /// With every row that was committed before it.
    Complete,
    /// At its limit.
    More,
    /// With rows that it cannot take until some gaps have closed.
    Blocked,
    /// Rows that the cursor had not passed may be gone.
    Lost,
}

/// One query for the rows after a cursor.
pub(crate) struct Poll<'a> {
    dialect: Dialect,
    rows: BoxStream<'a, sqlx::Result<Fields>>,
    /// How far apart ids are.
    step: u64,
    count: usize,
    has_too_many_gaps: bool,
    /// It holds once the last page has been taken.
    pub cursor: Cursor,
    pub ending: Ending,
}

impl<'a> Poll<'a> {
    pub async fn start(db: &'a mut Connection, schema: &str, from: &Cursor) -> Result<Self, Error> {
        let dialect = db.dialect;
        // One less, so that the query has ended, and holds no lock, when its page is delivered.
        let mut rows = db.stream(&dialect.poll(schema, from, PAGE - 1)).fuse().boxed();
        let header = patiently(rows.try_next()).await?.unwrap_or_default();
        let mut cursor = from.clone();
        let mut is_whole = header.text(0) == from.epoch;
        if dialect == Dialect::Postgres {
            cursor = Cursor::of_snapshot(&from.epoch, header.text(1));
            is_whole &= from.is_at_least(&Cursor::of_snapshot("", header.text(2)));
        } else {
            is_whole &= header.text(1) == from.anchor;
        }
        Ok(Self {
            dialect,
            rows,
            step: header.number(2).max(1),
            count: 0,
            has_too_many_gaps: from.gaps.len() > MAX_GAPS,
            cursor,
            ending: if is_whole { Ending::Complete } else { Ending::Lost },
        })
    }

    /// Empty at the end.
    pub async fn next_page(&mut self) -> Result<Vec<Change>, Error> {
        patiently(async {
            let mut page = Vec::new();
            while page.len() < PAGE
                && let Some(mut row) = self.rows.try_next().await?
            {
                let change = Change {
                    position: row.number(0),
                    source: row.number(1),
                    changed: row.take(2),
                    images: row.take(3),
                };
                if self.dialect != Dialect::Postgres {
                    self.pass(&change, row.text(4));
                }
                if matches!(self.ending, Ending::Complete | Ending::More) {
                    page.push(change);
                }
            }
            Ok(page)
        })
        .await
    }

    fn pass(&mut self, change: &Change, made: &str) {
        // A cursor on an empty log cannot tell what has come and gone.
        if self.ending == Ending::Lost || self.cursor.anchor.is_empty() || self.has_missed(change) {
            self.ending = Ending::Lost;
        } else if self.has_too_many_gaps && change.position >= self.cursor.next {
            self.ending = Ending::Blocked;
        } else {
            self.cursor.pass(change.position, made, self.step);
            self.count += 1;
            if self.count == PAGE - 1 {
                self.ending = Ending::More;
            }
        }
    }

    /// Whether this row tells of pruned ids that the cursor has not passed.
    fn has_missed(&self, change: &Change) -> bool {
        let ids = change.changed.as_deref().and_then(|ids| ids.split_once(' '));
        match ids.map(|(first, last)| (first.parse::<u64>(), last.parse::<u64>())) {
            Some((Ok(first), Ok(last))) if change.source == 0 => {
                !self.cursor.covers(first..last + 1)
            }
            _ => false,
        }
    }
}
