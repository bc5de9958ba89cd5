//! The SQL that differs between the databases. Nothing here runs it.

mod mysql;
mod objects;
mod postgres;
mod sqlite;

pub(crate) use objects::{LOG, Object, Recording, normalized};

use crate::cursor::Cursor;
use crate::kind::Kind;
use crate::schema::Column;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    Postgres,
    MySql,
    Sqlite,
}

/// Whether a MySQL table's identity includes InnoDB's id for it, which needs `PROCESS`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Truncation {
    #[default]
    Watched,
    Never,
}

/// The queries that read the catalog. `catalog.rs` shows their columns.
pub(crate) struct CatalogQueries {
    /// Cheap, and gives something else whenever the others might.
    pub version: String,
    pub tables: String,
    pub columns: String,
    pub installed: String,
    pub views: String,
    pub indexes: String,
    pub functions: &'static str,
}

/// Calls the function of this name in the database's own module.
macro_rules! dispatch {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {
        impl Dialect {$(
            $(#[$doc])*
            pub(crate) fn $name(self, $($argument: $type),*) -> $output {
                match self {
                    Self::Postgres => postgres::$name($($argument),*),
                    Self::MySql => mysql::$name($($argument),*),
                    Self::Sqlite => sqlite::$name($($argument),*),
                }
            }
        )*}
    };
}

dispatch! {
    fn kind(type_name: &str) -> Option<Kind>;
    /// They cover the search path, and these further schemas.
    fn catalog(schemas: &[&str], truncation: Truncation) -> CatalogQueries;
    /// The log, and what prunes it.
    fn log_objects(schema: &str) -> Vec<Object>;
    fn log_table(schema: &str) -> String;
    /// The first of them is for inserts.
    fn triggers(recording: &Recording<'_>) -> Vec<Object>;
    /// How a trigger records one column of `row`, such as `NEW`.
    fn image_entry(row: &str, column: &Column) -> String;
    fn drop_trigger(schema: &str, name: &str) -> String;
    /// Gives a header, and then the rows after `cursor`. `log.rs` shows their columns.
    fn poll(schema: &str, cursor: &Cursor, limit: usize) -> String;
    /// Gives the number of rows from `sources` after `cursor`, and the first one's age in milliseconds.
    fn backlog(schema: &str, cursor: &Cursor, sources: &str) -> String;
    /// Gives the epoch, and what the present cursor is made from.
    fn present(schema: &str) -> String;
    /// The database's clock, in milliseconds.
    fn now() -> &'static str;
}

pub(crate) mod only {
    //! The SQL that only some databases have.

    pub(crate) use super::mysql::{
        CASCADES, DEFINER_PROBE, INNODB_IDS, LOCK as MYSQL_LOCK, LONG_TRANSACTION, NO_WAIT,
        PRUNE_CALL, SESSION, SHORT_WAIT, is_waiting, occupied_gaps,
    };
    pub(crate) use super::postgres::{
        LOCK as POSTGRES_LOCK, brief_transaction, close_functions, prune_call,
    };
    pub(crate) use super::sqlite::UNIQUE_KEYS;
}
