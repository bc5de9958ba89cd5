//! What happens before and after a statement, whichever library runs it.

use std::collections::HashSet;
use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use cached_runtime::Cache;
use cached_runtime::feed::Load;
use hashlink::LruCache;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::dependencies::{self, Entries};
use crate::argument::Argument;
use crate::connection::Pool;
use crate::error::Error;
use crate::follower::{Depth, Running};
use crate::lookup::TableNames;
use crate::mapping::Mapping;
use crate::plan::Plan;
use crate::statement::{self, Analysis, Effect, Reads};
use crate::usage::Report;

const MAX_STATEMENTS: usize = 4_096;

/// How long a write waits for the log to be read. After that, the cache stops serving until it has been.
const PATIENCE: Duration = Duration::from_secs(1);

/// With the schema that it holds for.
type Analysed = (Weak<Plan>, Arc<Analysis>);

pub(super) struct Watcher {
    pub running: Running,
    cache: Cache,
    /// By the hash of their text.
    statements: Mutex<LruCache<u128, Analysed>>,
    seed: u64,
    /// Whether a connection of the pool may resolve names otherwise than the follower's.
    has_other_paths: AtomicBool,
}

/// A statement that is about to run inside a load.
pub(super) struct Lesson {
    load: Load,
    plan: Arc<Plan>,
    analysis: Arc<Analysis>,
    arguments: Vec<Argument>,
}

impl Watcher {
    pub async fn start(
        mapping: Mapping,
        cache: &Cache,
        pool: Box<dyn Pool>,
    ) -> Result<Arc<Self>, Error> {
        if !mapping.is_watching() {
            return Err(Error::Mapping(
                "`watch` needs `all_tables` or `tables`; for templates alone, use `follow`".into(),
            ));
        }
        Ok(Arc::new(Self {
            running: Running::start(mapping, cache, pool).await?,
            cache: cache.clone(),
            statements: LruCache::new(MAX_STATEMENTS).into(),
            seed: fastrand::u64(..),
            has_other_paths: false.into(),
        }))
    }

    /// Gives what `sql` may change, and what to [`learn`](Self::learn) before it runs.
    pub fn examine(
        &self,
        sql: &str,
        arguments: impl FnOnce() -> Vec<Argument>,
    ) -> (Effect, Option<Lesson>) {
        if statement::is_plain_write(sql) {
            self.refuse(statement::WRITES);
            return (Effect::Rows, None);
        }
        let plan = self.running.engine.plan();
        let analysis = self.analysis(&plan, sql);
        let effect = analysis.effect;
        if effect != Effect::None && statement::changes_the_search_path(sql) {
            self.has_other_paths.store(true, Relaxed);
        }
        (
            effect,
            Load::current().map(|load| Lesson { load, plan, analysis, arguments: arguments() }),
        )
    }

    fn analysis(&self, plan: &Arc<Plan>, sql: &str) -> Arc<Analysis> {
        let hash = xxh3_128_with_seed(sql.as_bytes(), self.seed);
        if let Some((schema, known)) = self.statements.lock().get(&hash)
            && schema.as_ptr() == Arc::as_ptr(plan)
        {
            return known.clone();
        }
        let analysis = Arc::new(statement::analyse(plan, sql));
        self.statements.lock().insert(hash, (Arc::downgrade(plan), analysis.clone()));
        analysis
    }

    /// Keeps the running load's value out of the cache, if there is one.
    pub fn refuse(&self, cause: &str) {
        if let Some(load) = Load::current() {
            self.refuse_for(&load, cause);
        }
    }

    fn refuse_for(&self, load: &Load, cause: &str) {
        load.keep_out_of_cache();
        self.running.engine.usage.note_uncached(load.template(), cause);
    }

    pub async fn learn(&self, Lesson { load, plan, analysis, arguments }: Lesson) {
        let cause = match &analysis.reads {
            _ if !load.is_on(&self.cache) => {
                "its pool is watched for another cache; call `watch` with this one"
            }
            _ if self.has_other_paths.load(Relaxed) => {
                "a statement has changed a connection's search path; give each path a pool, and set it in `after_connect`"
            }
            Err(cause) => cause,
            Ok(reads) if reads.converts_text && arguments.iter().any(may_mean_the_clock) => {
                "an argument may mean the present time; pass the time itself"
            }
            Ok(reads) => {
                self.depend(&load, &plan, reads, &arguments).await;
                // A later change of the schema finds the markers, and invalidates them.
                if Arc::ptr_eq(&plan, &self.running.engine.plan()) {
                    return;
                }
                return load.keep_out_of_cache();
            }
        };
        self.refuse_for(&load, cause);
    }

    async fn depend(&self, load: &Load, plan: &Plan, reads: &Reads, arguments: &[Argument]) {
        let entries = Entries { count: load.entries(), ids: batch_ids(load) };
        let functions = load.templates();
        let mut shared =
            Vec::from_iter(reads.views.iter().map(|view| TableNames::new(&plan.stem, *view).any()));
        let mut own = Vec::new();
        for read in &reads.tables {
            let table = &plan.tables[&read.source];
            let found = dependencies::of(table, read, arguments, &entries);
            let names = [&found.shared[..], &found.own].concat();
            self.running.engine.usage.note_read(
                &functions,
                &table.table.shown(),
                &found.scope,
                &names,
            );
            shared.extend(found.shared);
            own.extend(found.own.into_iter().enumerate());
        }
        load.will_read(shared, own).await;
    }

    /// Afterwards no call on this instance sees a value from before the statement.
    pub async fn settle(&self, effect: Effect) {
        let depth = match effect {
            Effect::None => return,
            Effect::Rows => Depth::Log,
            Effect::Schema => Depth::LogAndSchema,
        };
        let engine = &self.running.engine;
        if !matches!(tokio::time::timeout(PATIENCE, engine.read_up_to_now(depth)).await, Ok(Ok(_)))
        {
            engine.suspend();
        }
    }

    pub fn report(&self) -> Report {
        let functions = self.running.engine.usage.functions();
        let plan = self.running.engine.plan();
        let matched = HashSet::<&str>::from_iter(
            plan.templates().flat_map(|template| template.key.readers()),
        );
        let loaded = self.cache.stats().families.into_iter().filter(|family| family.loads > 0);
        let templates = loaded.map(|family| family.template);
        let unwatched = templates
            .filter(|own| !functions.contains_key(own) && !matched.contains(own))
            .collect();
        Report { functions, unwatched }
    }
}

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.running.engine.mapping.name.fmt(f)
    }
}

/// A list that equals a batch's ids may have come from elsewhere: from an earlier statement, or
/// from another argument. Its values are then not the entries' own.
fn batch_ids(load: &Load) -> Option<Vec<String>> {
    if load.entries() < 2 || load.has_read() {
        return None;
    }
    let keys = load.key_parts();
    let place = (0..keys[0].len()).find(|at| keys[0].get(*at) != keys[1].get(*at))?;
    let ids = keys.iter().map(|parts| parts.get(place).cloned()).collect::<Option<Vec<_>>>()?;
    let others = keys[0].iter().enumerate().filter(|(at, _)| *at != place);
    let others = HashSet::<&str>::from_iter(others.flat_map(|(_, part)| part.split(',')));
    (!ids.iter().all(|id| others.contains(&**id))).then_some(ids)
}

fn may_mean_the_clock(argument: &Argument) -> bool {
    matches!(argument, Argument::Text(text) if statement::means_the_clock(text))
}
