//! One round of following: check the schema, read the log, and invalidate.
//!
//! Every follower reads every change, so none depends on another for what its own L1 holds. If
//! another has delivered a change to L2 already, it only drops its own copies.

use std::sync::Arc;
use std::time::Duration;

use cached_runtime::feed::Feed;
use parking_lot::RwLock;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::health::Health;
use super::progress::{Mark, Progress, Recorder};
use crate::catalog;
use crate::change::{Change, Names};
use crate::connection::{Connection, Fields, Pool};
use crate::error::Error;
use crate::log::{self, Ending, PAGE, Poll};
use crate::lookup::TableNames;
use crate::mapping::Mapping;
use crate::plan::Plan;
use crate::usage::Usage;

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// The age at which a gap that has no row is taken for a rollback.
const GAP_AGE: Duration = Duration::from_secs(3);

pub(crate) type SharedPlan = Arc<RwLock<Arc<Plan>>>;

/// What a round has to look at.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Depth {
    /// And the schema, if that is due.
    Log,
    LogAndSchema,
}

pub(crate) struct Engine {
    pub mapping: Mapping,
    pub pool: Box<dyn Pool>,
    pub feed: Feed,
    pub usage: Usage,
    pub(super) recorder: Recorder,
    pub(super) health: Health,
    plan: SharedPlan,
    reader: Mutex<Reader>,
}

/// A round that is cancelled or fails leaves no connection here, and no progress that it has not delivered.
#[derive(Default)]
struct Reader {
    db: Option<Connection>,
    progress: Option<Progress>,
    rounds: u64,
    /// When the last complete round began, and the last one that has checked the schema.
    log_read_at: Option<Instant>,
    schema_read_at: Option<Instant>,
    schema_version: Vec<Fields>,
    next_check: Option<Instant>,
    /// The cursor's `next` at some time.
    earlier: Option<(Instant, u64)>,
}

impl Engine {
    pub(super) fn new(mapping: Mapping, pool: Box<dyn Pool>, feed: Feed, plan: SharedPlan) -> Self {
        Self {
            recorder: Recorder::new(mapping.id()),
            health: Health::new(),
            usage: Usage::default(),
            reader: Mutex::default(),
            mapping,
            pool,
            feed,
            plan,
        }
    }

    pub fn plan(&self) -> Arc<Plan> {
        self.plan.read().clone()
    }

    /// Stops serving what the outbox covers, until a round that begins after this has ended.
    pub fn suspend(&self) {
        self.health.suspend(&self.feed);
    }

    /// Returns once this instance sees every write that was committed before the call. Gives the
    /// number of the round that has seen to it. Callers that wait at the same time share one.
    pub async fn read_up_to_now(&self, depth: Depth) -> Result<u64, Error> {
        let asked = Some(Instant::now());
        let mut reader = self.reader.lock().await;
        let done = if depth == Depth::Log { reader.log_read_at } else { reader.schema_read_at };
        if done > asked {
            return Ok(reader.rounds);
        }
        let had_connection = reader.db.is_some();
        let mut outcome = self.round(&mut reader, depth).await;
        // The connection may have died while it was idle, or the schema may explain the error.
        if had_connection && matches!(outcome, Err(Error::Database(_))) {
            outcome = self.round(&mut reader, Depth::LogAndSchema).await;
        }
        if let Err(error) = &outcome {
            reader.next_check = None;
            self.health.note_failure(&self.feed, error);
        }
        outcome.map(|()| reader.rounds)
    }

    async fn round(&self, reader: &mut Reader, depth: Depth) -> Result<(), Error> {
        let started = Instant::now();
        let mut db = match reader.db.take() {
            Some(db) => db,
            None => self.pool.take().await?,
        };
        let checks_schema = depth == Depth::LogAndSchema || reader.next_check < Some(started);
        let mut outcome = Ok(());
        if checks_schema {
            outcome = self.check_schema(reader, &mut db).await;
        }
        if outcome.is_ok() {
            outcome = self.read_log(reader, &mut db).await;
        }
        if !db.is_pooled && !matches!(outcome, Err(Error::Database(_))) {
            reader.db = Some(db);
        }
        outcome?;
        reader.rounds += 1;
        self.publish(reader);
        reader.log_read_at = Some(started);
        if checks_schema {
            reader.schema_read_at = Some(started);
        }
        self.health.note_success(&self.feed, started);
        Ok(())
    }

    async fn check_schema(&self, reader: &mut Reader, db: &mut Connection) -> Result<(), Error> {
        let started = Instant::now();
        let version = catalog::version(db, &self.mapping).await?;
        // A large catalog is read less often.
        let pause = (20 * started.elapsed()).clamp(CHECK_EVERY, 5 * CHECK_EVERY);
        if version != reader.schema_version {
            let plan = Plan::read(db, &self.mapping).await?;
            plan.check()?;
            *self.plan.write() = Arc::new(plan);
            reader.schema_version = version;
        }
        reader.next_check = Some(started + pause);
        Ok(())
    }

    async fn read_log(&self, reader: &mut Reader, db: &mut Connection) -> Result<(), Error> {
        let plan = self.plan();
        let mut may_use_saved = true;
        loop {
            let Some(progress) = &mut reader.progress else {
                reader.progress = Some(self.start_afresh(db, &plan, &mut may_use_saved).await?);
                reader.earlier = None;
                continue;
            };
            self.invalidate_altered_tables(&plan, progress).await;
            let (since, earlier_next) =
                *reader.earlier.get_or_insert((Instant::now(), progress.cursor.next));
            let mut empty_gaps = Vec::new();
            if since.elapsed() > GAP_AGE {
                empty_gaps = log::empty_gaps(db, &progress.cursor, earlier_next).await?;
                reader.earlier = Some((Instant::now(), progress.cursor.next));
            }
            let mut poll = Poll::start(db, &plan.log_schema, &progress.cursor).await?;
            while let page @ [_, ..] = &poll.next_page().await?[..] {
                self.deliver(&plan, &progress.cursor.epoch, page).await;
            }
            progress.cursor = poll.cursor;
            if matches!(poll.ending, Ending::Complete | Ending::Blocked) {
                log::close(&mut progress.cursor, &empty_gaps);
            }
            match poll.ending {
                Ending::Complete => return Ok(()),
                Ending::More => self.publish(reader),
                Ending::Blocked => sleep(GAP_AGE / 10).await,
                Ending::Lost => reader.progress = None,
            }
        }
    }

    /// Goes on from the saved progress, or else invalidates all that the mapping covers.
    async fn start_afresh(
        &self,
        db: &mut Connection,
        plan: &Plan,
        may_use_saved: &mut bool,
    ) -> Result<Progress, Error> {
        let cursor = log::present(db, &plan.log_schema).await?;
        if std::mem::take(may_use_saved)
            && let Some(saved) = self.recorder.load(&self.feed, &cursor.epoch).await
        {
            self.invalidate_here(plan.everything());
            return Ok(saved);
        }
        tracing::info!(
            "the outbox has no cursor that still holds, so it invalidates all that it covers"
        );
        self.invalidate(plan.everything());
        Ok(Progress { cursor, fingerprints: plan.fingerprints.clone() })
    }

    async fn invalidate_altered_tables(&self, plan: &Plan, progress: &mut Progress) {
        if progress.fingerprints == plan.fingerprints {
            return;
        }
        let saved =
            self.recorder.load(&self.feed, &progress.cursor.epoch).await.unwrap_or_default();
        let [mut here, mut everywhere] = <[Names; 2]>::default();
        for table in plan.tables.values().filter(|table| !progress.knows(table)) {
            table.add_all(if saved.knows(table) { &mut here } else { &mut everywhere });
        }
        // Until now, this instance may have stored entries whose dependencies fit only the old schema.
        for source in progress.fingerprints.keys().chain(plan.fingerprints.keys()) {
            if plan.is_watching
                && plan.fingerprints.get(source) != progress.fingerprints.get(source)
            {
                everywhere.prefixes.push(TableNames::new(&plan.stem, *source).prefix());
            }
        }
        self.invalidate_here(here);
        self.invalidate(everywhere);
        progress.fingerprints.clone_from(&plan.fingerprints);
    }

    async fn deliver(&self, plan: &Plan, epoch: &str, page: &[Change]) {
        let own = Vec::from_iter(
            page.iter().filter_map(|change| Some((plan.tables.get(&change.source)?, change))),
        );
        if own.is_empty() {
            return;
        }
        let saved = self.recorder.load(&self.feed, epoch).await.unwrap_or_default();
        let [mut here, mut everywhere] = <[Names; 2]>::default();
        for (table, change) in own {
            let is_delivered =
                saved.knows(table) && saved.cursor.covers(change.position..change.position + 1);
            let names = if is_delivered { &mut here } else { &mut everywhere };
            let earlier = names.keys.len();
            table.add_names(change, names);
            if table.is_for_statements {
                self.usage.note_change(&table.table, &names.keys[earlier..]);
            }
        }
        self.invalidate_here(here);
        // A bulk write is read no faster than L2 takes it, or the cache would widen its keys to prefixes.
        if page.len() > PAGE / 2 && everywhere.prefixes.is_empty() {
            let delivery =
                self.feed.invalidate(everywhere.keys, Vec::new(), self.mapping.again_after);
            self.recorder.wait_for(delivery).await;
        } else {
            self.invalidate(everywhere);
        }
    }

    fn invalidate(&self, names: Names) {
        if !names.is_empty() {
            self.recorder.add(self.feed.invalidate(
                names.keys,
                names.prefixes,
                self.mapping.again_after,
            ));
        }
    }

    fn invalidate_here(&self, names: Names) {
        self.feed.invalidate_here(names.keys, names.prefixes);
    }

    fn publish(&self, reader: &Reader) {
        if let Some(progress) = reader.progress.clone() {
            self.recorder.reach(Mark { round: reader.rounds, progress });
        }
    }
}
