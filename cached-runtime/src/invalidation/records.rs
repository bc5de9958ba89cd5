//! Write-ahead records, so that the invalidations of a process that dies are still made.
//!
//! Before a write runs, its names go to this instance's record in L2, and the record is listed in
//! a directory with a deadline. Well before that, a new record replaces it, with the names that are
//! in the ledger then. Every instance watches the directories, and takes over the overdue records.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{OptionFuture, Shared, join_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::{Invalidator, Owed, Target, Targets, items};
use crate::clock::millis;
use crate::codec::{MAGIC, Token};
use crate::key::Name;
use crate::l2::{L2Client, Op, Ops, PROBE, Reply};

pub(super) const RENEW_EVERY: Duration = Duration::from_millis(800);
const OVERDUE_AFTER: Duration = Duration::from_millis(2_400);
/// How long a record waits for some instance to start.
const RECORD_LIFE: Duration = Duration::from_secs(7 * 86_400);
const NAMES_IN_A_PIECE: usize = 1_000;

/// Hash tags, one from each quarter of a Cluster's slots. Each has a directory and its records.
const TAGS: [&str; 4] = ["b", "c", "d", "a"];

/// Names, and the repeats that they are owed if this instance dies.
#[derive(Default)]
pub(super) struct Contents {
    pub targets: Targets,
    owed: Owed,
}

impl Contents {
    pub fn add(&mut self, target: Target, owed: Owed) {
        self.targets.push(target);
        self.owed = self.owed.max(owed);
    }

    fn to_pieces(&self) -> impl Iterator<Item = Vec<u8>> {
        let keys = self.targets.keys.chunks(NAMES_IN_A_PIECE).map(|keys| (keys, &[][..]));
        let prefixes =
            self.targets.prefixes.chunks(NAMES_IN_A_PIECE).map(|prefixes| (&[][..], prefixes));
        keys.chain(prefixes).map(|(keys, prefixes)| {
            let mut piece = MAGIC.to_vec();
            let _ = rmp_serde::encode::write(
                &mut piece,
                &(keys, prefixes, millis(self.owed.again_after)),
            );
            let _ = rmp_serde::encode::write(&mut piece, &millis(self.owed.may_commit_for));
            piece
        })
    }

    fn from_piece(piece: &[u8]) -> Option<Self> {
        let mut rest = piece.strip_prefix(&MAGIC)?;
        let (keys, prefixes, again_after) = rmp_serde::from_read(&mut rest).ok()?;
        // Release 0.2.0 neither writes nor reads the second number.
        let may_commit_for = rmp_serde::from_read(rest).ok();
        let owed = Owed {
            again_after: Duration::from_millis(again_after),
            may_commit_for: may_commit_for.map_or(Owed::ABANDONED_STATEMENT, Duration::from_millis),
        };
        Some(Self { targets: Targets { keys, prefixes }, owed })
    }
}

/// Its pieces are keys of their own, numbered from 0, so that no append waits for another.
#[derive(Clone)]
struct Record {
    directory: Name,
    id: u128,
    deadline: u64,
    pieces: usize,
    is_listed: bool,
}

impl Record {
    fn piece(&self, number: usize) -> Name {
        format!("{}:{:x}:{number}", self.directory, self.id).into()
    }

    /// Appends that never arrived leave gaps, so it reads on until a whole page is absent.
    async fn read(mut self, client: &L2Client) -> Option<(Self, Vec<Contents>)> {
        let mut contents = Vec::new();
        loop {
            let page = self.pieces..2 * self.pieces + 32;
            let replies =
                client.run(page.clone().map(|number| Op::Get(self.piece(number))).collect()).await;
            if replies.iter().all(|reply| *reply == Reply::Absent) {
                return Some((self, contents));
            }
            self.pieces = page.end;
            for reply in replies {
                match reply {
                    Reply::Found(piece) => contents.extend(Contents::from_piece(&piece)),
                    Reply::Absent => {}
                    _ => return None,
                }
            }
        }
    }

    async fn remove(&self, client: &L2Client) {
        let deletes = (0..self.pieces).map(|number| Op::Delete(self.piece(number)));
        let unlisting = items::set(self.directory.clone(), self.id, None, RECORD_LIFE);
        client.run(deletes.chain([unlisting]).collect()).await;
    }
}

/// It fails if L2 has not answered.
type Recorded = Shared<oneshot::Receiver<()>>;

#[derive(Default)]
pub(super) struct Records {
    unsent: Option<(Contents, oneshot::Sender<()>, Recorded)>,
    current: Option<Record>,
    /// After an append has gone unanswered, writes do not wait for theirs until this time. On a
    /// Cluster, each could otherwise wait for another silent primary.
    impatient_until: Option<Instant>,
}

impl Records {
    /// Lets the writes that wait for their record go on without it.
    pub fn postpone(&mut self) {
        self.unsent = None;
    }
}

/// Keeps a write's names in the ledger, and so in the record.
pub(crate) struct OpenWrite {
    _owed: Arc<Owed>,
    recorded: Option<Recorded>,
}

impl OpenWrite {
    pub fn recorded(&self) -> impl Future<Output = ()> + use<> {
        OptionFuture::from(self.recorded.clone()).map(drop)
    }

    /// True if recording timed out. The write then does not wait for L2 a second time.
    pub fn went_unanswered(&self) -> bool {
        self.recorded.as_ref().and_then(Shared::peek).is_some_and(Result::is_err)
    }
}

impl Invalidator {
    pub fn open_write(&self, targets: &Targets, again_after: Duration) -> OpenWrite {
        let owed = Arc::new(Owed { again_after, may_commit_for: Owed::ABANDONED_STATEMENT });
        let mut ledger = self.ledger.lock();
        ledger.open_write(targets, &owed);
        let records = &mut ledger.records;
        let mut recorded = None;
        // Under the lock, so that the end of the session finds what is added here. A store that
        // would die with this process gets no record.
        if targets.len() > 0
            && self.l2.client().is_some_and(|client| !client.session.is_in_process())
        {
            let (contents, _, appended) = records.unsent.get_or_insert_with(|| {
                self.has_writes.notify_one();
                let (sender, receiver) = oneshot::channel();
                (Contents::default(), sender, receiver.shared())
            });
            targets.iter().for_each(|target| contents.add(target, *owed));
            if records.impatient_until.is_none_or(|until| until < Instant::now()) {
                recorded = Some(appended.clone());
            }
        }
        OpenWrite { _owed: owed, recorded }
    }

    pub(super) async fn append_records(&self, client: &L2Client) {
        let mut in_flight = FuturesUnordered::new();
        loop {
            let unsent = self.ledger.lock().records.unsent.take();
            in_flight.extend(unsent.map(async |(contents, recorded, _)| {
                if self.append(client, &[contents]).await == Reply::Unanswered {
                    self.ledger.lock().records.impatient_until = Some(Instant::now() + RENEW_EVERY);
                } else {
                    let _ = recorded.send(());
                }
            }));
            let count = in_flight.len();
            tokio::select! {
                biased;
                Some(()) = in_flight.next() => {}
                () = async { self.has_writes.notified().await; client.gather(count).await } => {}
            }
        }
    }

    /// Gives `Done`, or the first reply that was not.
    async fn append(&self, client: &L2Client, contents: &[Contents]) -> Reply {
        let pieces = Vec::from_iter(contents.iter().flat_map(Contents::to_pieces));
        if pieces.is_empty() {
            return Reply::Done;
        }
        let Some(record) = self.make_room(client, pieces.len()) else { return Reply::Absent };
        let mut ops = Ops::new();
        for (piece, number) in pieces.into_iter().zip(record.pieces..) {
            ops.push(Op::Create {
                key: record.piece(number),
                value: piece.into(),
                ttl: RECORD_LIFE,
            });
        }
        if !record.is_listed {
            ops.push(items::set(
                record.directory.clone(),
                record.id,
                Some(record.deadline),
                RECORD_LIFE,
            ));
        }
        let failure = client.run(ops).await.into_iter().find(|reply| *reply != Reply::Done);
        let current = &mut self.ledger.lock().records.current;
        // After a failure the record has a gap. A reader stops at a long one, so a new record is begun.
        if let Some(same) = current.take_if(|current| current.id == record.id)
            && failure.is_none()
        {
            *current = Some(Record { is_listed: true, ..same });
        }
        failure.unwrap_or(Reply::Done)
    }

    /// Reserves `pieces` numbers in the current record, and gives it as it was before.
    fn make_room(&self, client: &L2Client, pieces: usize) -> Option<Record> {
        let current = &mut self.ledger.lock().records.current;
        let before = match current.take() {
            Some(record) if client.serves(&record.directory) => record,
            _ => {
                let own_first = directories().cycle().skip((self.id >> 64) as usize % TAGS.len());
                let directory =
                    own_first.take(TAGS.len()).find(|directory| client.serves(directory))?;
                let deadline = client.clock.now() + millis(OVERDUE_AFTER);
                Record { directory, id: Token::new().0, deadline, pieces: 0, is_listed: false }
            }
        };
        *current = Some(Record { pieces: before.pieces + pieces, ..before.clone() });
        Some(before)
    }

    /// Replaces the record with one of the names that are in the ledger, if there are any.
    pub async fn renew_record(&self, client: &L2Client) {
        let old = self.ledger.lock().records.current.take();
        let contents = self.ledger.lock().contents();
        if self.append(client, &contents).await == Reply::Done
            && let Some(old) = old
        {
            old.remove(client).await;
        }
    }

    /// The names that some instance is writing, or has yet to invalidate. `None` if L2 cannot say.
    #[cfg(feature = "verify")]
    pub async fn open_names(&self, client: &L2Client) -> Option<Targets> {
        let mut pieces = Vec::from(self.ledger.lock().contents());
        for record in self.listed(client).await {
            pieces.extend(record.read(client).await?.1);
        }
        let mut open = Targets::default();
        pieces.into_iter().for_each(|piece| open.extend(piece.targets));
        client.is_whole().then_some(open)
    }

    /// So that a new session serves nothing that a dead writer has outdated.
    pub(super) async fn invalidate_overdue(&self, client: &L2Client) {
        for piece in self.overdue(client).await.into_iter().flat_map(|(_, pieces)| pieces) {
            self.submit(&piece.targets, Owed::default());
        }
    }

    async fn listed(&self, client: &L2Client) -> Vec<Record> {
        let lists = client.run(directories().map(Op::Get).collect()).await;
        // The heartbeat, which rests while the instance is idle, has to find out why.
        if lists.iter().any(Reply::is_failure) {
            self.l2.activity.note();
        }
        let mut records = Vec::new();
        for (directory, list) in directories().zip(&lists) {
            for (id, deadline) in items::read(list) {
                records.push(Record {
                    directory: directory.clone(),
                    id,
                    deadline,
                    pieces: 0,
                    is_listed: true,
                });
            }
        }
        records
    }

    async fn overdue(&self, client: &L2Client) -> Vec<(Record, Vec<Contents>)> {
        let mut records = self.listed(client).await;
        // A deadline further off than any record's is the work of a clock that has jumped.
        let live = client.clock.now()..client.clock.now() + 2 * millis(OVERDUE_AFTER);
        records.retain(|record| !live.contains(&record.deadline));
        let contents = join_all(records.into_iter().map(|record| record.read(client))).await;
        contents.into_iter().flatten().collect()
    }

    pub(super) async fn take_over_records(&self, client: &L2Client) {
        let overdue = self.overdue(client).await.into_iter();
        join_all(overdue.map(|(record, pieces)| self.take_over_record(client, record, pieces)))
            .await;
    }

    async fn take_over_record(&self, client: &L2Client, record: Record, mut pieces: Vec<Contents>) {
        let written = record.deadline.saturating_sub(millis(OVERDUE_AFTER));
        let age = Duration::from_millis(client.clock.now().saturating_sub(written));
        for Contents { targets, owed } in &mut pieces {
            // The record has been silent for at least this long, so a shorter `again_after` has elapsed.
            if owed.again_after <= OVERDUE_AFTER - RENEW_EVERY {
                owed.again_after = Duration::ZERO;
            }
            owed.may_commit_for = owed.may_commit_for.saturating_sub(age);
            self.submit(targets, *owed);
        }
        // This instance may die too, so the names must be in one record or the other.
        if self.append(client, &pieces).await == Reply::Done {
            record.remove(client).await;
        }
    }
}

fn directories() -> impl Iterator<Item = Name> + Clone {
    TAGS.iter().map(|tag| format!("{PROBE}:writes:{{{tag}}}").into())
}
