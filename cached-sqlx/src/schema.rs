//! What the database's catalog says.

use std::collections::{HashMap, HashSet};

use xxhash_rust::xxh3::xxh3_64;

use crate::kind::Kind;

/// Names go into the outbox's statements as numbers, so none needs escaping in a string.
pub(crate) fn number_of(text: &str) -> u64 {
    xxh3_64(text.as_bytes()) >> 1
}

/// Stands for a column in the log.
pub(crate) fn tag_of(column: &str) -> String {
    format!("{:012x}", number_of(column) >> 15)
}

#[derive(Default)]
pub(crate) struct Schema {
    pub tables: Vec<Table>,
    /// The outbox's own tables, routines and triggers, by place and name. The place of a trigger
    /// is its table, and that of the others is their schema.
    pub installed: HashMap<(String, String), Installed>,
    /// On MySQL, the foreign keys whose actions fire no trigger.
    pub cascades: Vec<Cascade>,
    /// On PostgreSQL, the functions that depend on their arguments alone.
    pub immutable_functions: HashSet<String>,
    /// The user's other functions, which may have the name of another database's built-in one.
    pub user_functions: HashSet<String>,
}

#[derive(Clone, Default)]
pub(crate) struct Table {
    /// Quoted, and on PostgreSQL with its schema.
    pub sql: String,
    pub name: String,
    pub schema: String,
    /// The place of its schema in the search path, if its bare name leads to it.
    pub visibility: Option<usize>,
    /// What keeps triggers from seeing all its changes.
    pub obstacle: Option<String>,
    /// Changes when its rows may have changed with no trigger firing.
    pub identity: String,
    /// For a partition, the table at the top.
    pub root: Option<String>,
    pub columns: Vec<Column>,
    /// On SQLite, the keys by which `REPLACE` deletes rows.
    pub unique_keys: Vec<Vec<KeyPart>>,
    /// A view's query.
    pub definition: Option<String>,
    pub has_row_security: bool,
    /// Whether it belongs to another role or to an extension, so that it gets no triggers unless it is named.
    pub is_someone_elses: bool,
    /// The columns of each unique key, and then the first of each index and foreign key.
    pub indexed: Vec<Vec<String>>,
}

#[derive(Clone)]
pub(crate) struct Column {
    pub name: String,
    pub tag: String,
    pub type_name: String,
    /// `None` if it cannot go into a key.
    pub kind: Option<Kind>,
    pub is_generated: bool,
    /// On PostgreSQL, it changes when the column is altered or replaced.
    pub version: String,
    pub collation: Collation,
}

/// Which different texts a column takes for equal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Collation {
    /// At most those that differ in the case of ASCII letters, or in spaces at the end.
    Strict,
    /// The same among printable ASCII. Other text may equal anything.
    Loose,
    Unknown,
}

#[derive(Clone)]
pub(crate) struct KeyPart {
    pub column: String,
    pub collation: String,
    /// The constant that `REPLACE` puts in the place of `NULL`.
    pub default: Option<String>,
    /// Whether it is the row id, or a part of the primary key of a table without one.
    pub identifies_row: bool,
}

pub(crate) struct Installed {
    pub definition: String,
    /// Changes when it is replaced, disabled or enabled.
    pub version: String,
    /// On MySQL, whether it runs as another account than this connection's.
    pub has_other_definer: bool,
}

pub(crate) struct Cascade {
    pub name: String,
    pub child: String,
    pub parent: String,
    /// Each column of the child, with the one that it refers to.
    pub columns: Vec<(String, String)>,
    pub on_delete: bool,
    pub on_update: bool,
}

impl Schema {
    /// The table that `sql` names, as [`Table::sql`] has it.
    pub fn table(&self, sql: &str) -> Option<&Table> {
        self.tables.iter().find(|table| table.sql == sql)
    }

    pub fn installed(&self, place: &str, name: &str) -> Option<&Installed> {
        self.installed.get(&(place.into(), name.into()))
    }
}

impl Table {
    /// As a mapping would name it.
    pub fn shown(&self) -> String {
        match self.visibility {
            Some(_) => self.name.clone(),
            None => self.qualified(),
        }
    }

    pub fn qualified(&self) -> String {
        format!("{}.{}", self.schema, self.name)
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }
}
