//! What has been learnt about each function, for people to read.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;

use cached_runtime::Key;
use parking_lot::Mutex;

use crate::schema::number_of;

/// Past this many names, the earlier ones are forgotten, and their invalidations go uncounted.
const MAX_NAMES: usize = 100_000;

/// What a [`Watched`](crate::Watched) pool has learnt on this instance. It prints as a list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// By their key templates.
    pub functions: BTreeMap<&'static str, FunctionReport>,
    /// The templates of the functions that have loaded, but have neither run a watched statement
    /// nor match one of the outbox's templates. The outbox does not invalidate them.
    pub unwatched: Vec<&'static str>,
}

/// What one cached function has read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FunctionReport {
    /// By their names.
    pub tables: BTreeMap<String, TableReport>,
    /// Each cause for which a value was not cached, with how often.
    pub uncached: BTreeMap<String, u64>,
}

/// How one function depends on one table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableReport {
    /// One for each way in which it has read the table.
    pub scopes: BTreeSet<Scope>,
    /// The changes that have dropped something that this instance had loaded.
    pub invalidations: u64,
}

/// Which of a table's changes drop an entry.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Scope {
    /// Those of the rows that it has looked up by these columns.
    Rows(String),
    /// Inserts, deletes, and changes of the columns that it names, for this reason.
    Table(&'static str),
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (template, function) in &self.functions {
            writeln!(f, "{template}")?;
            for (name, table) in &function.tables {
                let scopes = Vec::from_iter(table.scopes.iter().map(Scope::to_string)).join("; ");
                writeln!(f, "  {name}: {scopes}; invalidations: {}", table.invalidations)?;
            }
            for (cause, count) in &function.uncached {
                writeln!(f, "  not cached ({count}): {cause}")?;
            }
        }
        self.unwatched.iter().try_for_each(|template| writeln!(f, "{template}\n  not watched"))
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rows(columns) => write!(f, "by row ({columns})"),
            Self::Table(reason) => write!(f, "as a whole, since {reason}"),
        }
    }
}

#[derive(Default)]
pub(crate) struct Usage(Mutex<State>);

#[derive(Default)]
struct State {
    functions: BTreeMap<&'static str, FunctionReport>,
    /// By the hash of a name, the functions that have depended on it since its last invalidation.
    dependants: HashMap<u64, Vec<&'static str>>,
}

impl Usage {
    pub fn note_read(&self, functions: &[&'static str], table: &str, scope: &Scope, names: &[Key]) {
        let State { functions: reports, dependants } = &mut *self.0.lock();
        if dependants.len() > MAX_NAMES {
            dependants.clear();
        }
        for function in functions {
            let report = reports.entry(function).or_default();
            report.tables.entry(table.into()).or_default().scopes.insert(scope.clone());
            for name in names {
                let known = dependants.entry(number_of(name.as_str())).or_default();
                if !known.contains(function) {
                    known.push(function);
                }
            }
        }
    }

    /// Logs each cause once for each function.
    pub fn note_uncached(&self, function: &'static str, cause: &str) {
        let mut state = self.0.lock();
        let count =
            state.functions.entry(function).or_default().uncached.entry(cause.into()).or_default();
        *count += 1;
        if *count == 1 {
            tracing::warn!(template = function, "a value is not cached, because {cause}");
        }
    }

    /// One change of `table` has invalidated `names`.
    pub fn note_change(&self, table: &crate::schema::Table, names: &[Key]) {
        let State { functions, dependants } = &mut *self.0.lock();
        let dropped = names.iter().filter_map(|name| dependants.remove(&number_of(name.as_str())));
        for function in BTreeSet::from_iter(dropped.flatten()) {
            let report = functions.entry(function).or_default();
            report.tables.entry(table.shown()).or_default().invalidations += 1;
        }
    }

    pub fn functions(&self) -> BTreeMap<&'static str, FunctionReport> {
        self.0.lock().functions.clone()
    }
}
