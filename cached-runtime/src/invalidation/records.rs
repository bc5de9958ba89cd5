//! Write-ahead records, so that the invalidations of a process that dies are still made.
//!
//! Before a write runs, its names go to this instance's record in L2, and the record is listed in
//! a directory with a deadline. Well before that, a new record replaces it, with the names that are
//! still open. Every instance watches the directories, and takes over the records that are overdue.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Shared, join_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use slab::Slab;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::{Invalidator, Look, Owed, Targets, items};
use crate::clock::millis;
use crate::codec::{MAGIC, Token};
use crate::key::Name;
use crate::l2::{L2Client, Op, Ops, PROBE, Reply};

const RENEW_EVERY: Duration = Duration::from_millis(800);
const OVERDUE_AFTER: Duration = Duration::from_millis(2_400);
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// How long a record waits for some instance to start.
const RECORD_LIFE: Duration = Duration::from_secs(7 * 86_400);
const NAMES_IN_A_PIECE: usize = 1_000;

/// Hash tags, one from each quarter of a Cluster's slots. Each has a directory and its records.
const TAGS: [&str; 4] = ["b", "c", "d", "a"];

/// Names, and the repeats that they are owed if this instance dies.
#[derive(Clone, Default)]
struct Contents(Targets, Owed);

impl Contents {
    fn add(&mut self, Self(targets, owed): Self) {
        self.0.extend(targets);
        self.1 = self.1.max(owed);
    }

    fn to_pieces(&self) -> impl Iterator<Item = Vec<u8>> {
        let Self(Targets { keys, prefixes }, owed) = self;
        let keys = keys.chunks(NAMES_IN_A_PIECE).map(|keys| (keys, &[][..]));
        let prefixes = prefixes.chunks(NAMES_IN_A_PIECE).map(|prefixes| (&[][..], prefixes));
        keys.chain(prefixes).map(|(keys, prefixes)| {
            let mut piece = MAGIC.to_vec();
            let _ =
                rmp_serde::encode::write(&mut piece, &(keys, prefixes, millis(owed.again_after)));
            let _ = rmp_serde::encode::write(&mut piece, &millis(owed.may_commit_for));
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
        Some(Self(Targets { keys, prefixes }, owed))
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
    running: Slab<Contents>,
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

/// Keeps a write's names in the record, until the journal has them.
pub(crate) struct OpenWrite {
    invalidator: Arc<Invalidator>,
    id: usize,
    recorded: Option<Recorded>,
}

impl OpenWrite {
    pub fn recorded(&self) -> impl Future<Output = ()> + use<> {
        futures_util::future::OptionFuture::from(self.recorded.clone()).map(drop)
    }

    /// Then it has waited its one timeout.
    pub fn went_unanswered(&self) -> bool {
        self.recorded.as_ref().and_then(Shared::peek).is_some_and(Result::is_err)
    }
}

impl Drop for OpenWrite {
    fn drop(&mut self) {
        self.invalidator.records.lock().running.remove(self.id);
    }
}

impl Invalidator {
    /// `None` if there is nothing to record. A store that would die with this process gets no record.
    pub fn open_write(
        self: &Arc<Self>,
        targets: &Targets,
        again_after: Duration,
    ) -> Option<OpenWrite> {
        let mut records = self.records.lock();
        // Under the lock, so that the end of the session finds what is added here.
        let client = self.l2.client();
        (targets.len() > 0).then_some(())?;
        let owed = Owed { again_after, may_commit_for: Owed::ABANDONED_STATEMENT };
        let contents = Contents(targets.clone(), owed);
        let recorded = client.filter(|client| !client.session.is_in_process()).map(|_| {
            let (unsent, _, recorded) = records.unsent.get_or_insert_with(|| {
                self.has_writes.notify_one();
                let (sender, receiver) = oneshot::channel();
                (Contents::default(), sender, receiver.shared())
            });
            unsent.add(contents.clone());
            recorded.clone()
        });
        let recorded =
            recorded.filter(|_| records.impatient_until.is_none_or(|until| until < Instant::now()));
        Some(OpenWrite {
            invalidator: self.clone(),
            id: records.running.insert(contents),
            recorded,
        })
    }

    pub(super) async fn append_records(self: Arc<Self>, client: Arc<L2Client>) {
        let mut away = FuturesUnordered::new();
        loop {
            let unsent = self.records.lock().unsent.take();
            away.extend(unsent.map(async |(contents, recorded, _)| {
                if self.append(&client, &[contents]).await == Reply::Unanswered {
                    self.records.lock().impatient_until = Some(Instant::now() + RENEW_EVERY);
                } else {
                    let _ = recorded.send(());
                }
            }));
            let count = away.len();
            tokio::select! {
                biased;
                Some(()) = away.next() => {}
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
        let create = |(value, number): (Vec<u8>, _)| Op::Create {
            key: record.piece(number),
            value: value.into(),
            ttl: RECORD_LIFE,
        };
        let mut ops = Ops::from_iter(pieces.into_iter().zip(record.pieces..).map(create));
        if !record.is_listed {
            ops.push(items::set(
                record.directory.clone(),
                record.id,
                Some(record.deadline),
                RECORD_LIFE,
            ));
        }
        let failure = client.run(ops).await.into_iter().find(|reply| *reply != Reply::Done);
        let current = &mut self.records.lock().current;
        // After a failure it has a gap, and a reader stops at a long one.
        if let Some(same) = current.take_if(|current| current.id == record.id) {
            *current = failure.is_none().then_some(Record { is_listed: true, ..same });
        }
        failure.unwrap_or(Reply::Done)
    }

    /// Reserves `pieces` numbers in the current record, and gives it as it was before.
    fn make_room(&self, client: &L2Client, pieces: usize) -> Option<Record> {
        let current = &mut self.records.lock().current;
        let before =
            current.take().filter(|record| client.serves(&record.directory)).or_else(|| {
                let own_first = directories().cycle().skip((self.id >> 64) as usize % TAGS.len());
                let directory =
                    own_first.take(TAGS.len()).find(|directory| client.serves(directory))?;
                let deadline = client.clock.now() + millis(OVERDUE_AFTER);
                Some(Record {
                    directory,
                    id: Token::new().0,
                    deadline,
                    pieces: 0,
                    is_listed: false,
                })
            })?;
        *current = Some(Record { pieces: before.pieces + pieces, ..before.clone() });
        Some(before)
    }

    pub(super) async fn keep_renewing(self: Arc<Self>, client: Arc<L2Client>) {
        loop {
            self.renew_record(&client).await;
            sleep(RENEW_EVERY).await;
        }
    }

    /// Replaces the record with one of the names that are still open, if there are any.
    pub async fn renew_record(&self, client: &L2Client) {
        if client.session.is_in_process() {
            return;
        }
        let old = self.records.lock().current.take();
        let is_replaced = self.append(client, &self.own_open_names()).await == Reply::Done;
        if let Some(old) = old.filter(|_| is_replaced) {
            old.remove(client).await;
        }
    }

    /// A name moves through these three in order, and is in the next before it leaves the last.
    fn own_open_names(&self) -> [Contents; 4] {
        let mut running = Contents::default();
        self.records.lock().running.iter().for_each(|(_, write)| running.add(write.clone()));
        let [single, doubling] =
            self.repeats.lock().waiting().map(|(names, owed)| Contents(names, owed));
        [running, single, doubling, Contents(self.journal.lock().unconfirmed(), Owed::default())]
    }

    /// The names that some instance is writing, or has yet to invalidate. `None` if L2 cannot say.
    pub async fn open_names(&self, client: &L2Client) -> Option<Targets> {
        let mut pieces = Vec::from(self.own_open_names());
        for record in self.listed(client).await {
            pieces.extend(read(client, record).await?.1);
        }
        let mut open = Targets::default();
        pieces.into_iter().for_each(|piece| open.extend(piece.0));
        client.is_whole().then_some(open)
    }

    /// So that a new session serves nothing that a dead writer has outdated.
    pub(super) async fn invalidate_overdue(&self, client: &L2Client) {
        for Contents(targets, _) in self.overdue(client).await.into_iter().flat_map(|found| found.1)
        {
            self.submit(&targets);
        }
    }

    async fn listed(&self, client: &L2Client) -> Vec<Record> {
        let lists = client.run(directories().map(Op::Get).collect()).await;
        // The heartbeat, which rests while the instance is idle, has to find out why.
        self.l2.activity.note(lists.iter().any(Reply::is_failure));
        let records = directories().zip(&lists).flat_map(|(directory, list)| {
            items::read(list).map(move |(id, deadline)| Record {
                directory: directory.clone(),
                id,
                deadline,
                pieces: 0,
                is_listed: true,
            })
        });
        records.collect()
    }

    async fn overdue(&self, client: &L2Client) -> Vec<(Record, Vec<Contents>)> {
        let mut records = self.listed(client).await;
        // A deadline further off than any record's is the work of a clock that has jumped.
        let live = client.clock.now()..client.clock.now() + 2 * millis(OVERDUE_AFTER);
        records.retain(|record| !live.contains(&record.deadline));
        let contents = join_all(records.into_iter().map(|record| read(client, record))).await;
        contents.into_iter().flatten().collect()
    }

    pub(super) async fn take_over_records(self: Arc<Self>, client: Arc<L2Client>) {
        loop {
            self.l2.activity.pause(LOOK_EVERY).await;
            // Together they are one command.
            let (overdue, ..) = tokio::join!(
                self.overdue(&client),
                self.look_for_loss(&client),
                self.look_for_rollbacks(&client, Look::Later)
            );
            join_all(overdue.into_iter().map(|found| self.take_over_record(&client, found))).await;
        }
    }

    async fn take_over_record(
        &self,
        client: &L2Client,
        (record, mut pieces): (Record, Vec<Contents>),
    ) {
        let written = record.deadline.saturating_sub(millis(OVERDUE_AFTER));
        let age = Duration::from_millis(client.clock.now().saturating_sub(written));
        for Contents(targets, owed) in &mut pieces {
            // The record has been silent for at least this long, so a shorter `again_after` has elapsed.
            if owed.again_after <= OVERDUE_AFTER - RENEW_EVERY {
                owed.again_after = Duration::ZERO;
            }
            owed.may_commit_for = owed.may_commit_for.saturating_sub(age);
            self.repeat(targets, *owed);
            self.submit(targets);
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

/// Appends that never arrived leave gaps, so it reads on until a whole page is absent.
async fn read(client: &L2Client, mut record: Record) -> Option<(Record, Vec<Contents>)> {
    let mut contents = Vec::new();
    loop {
        let page = record.pieces..2 * record.pieces + 32;
        let replies =
            client.run(page.clone().map(|number| Op::Get(record.piece(number))).collect()).await;
        if replies.iter().all(|reply| *reply == Reply::Absent) {
            return Some((record, contents));
        }
        record.pieces = page.end;
        for reply in replies {
            match reply {
                Reply::Found(piece) => contents.extend(Contents::from_piece(&piece)),
                Reply::Absent => {}
                _ => return None,
            }
        }
    }
}
