//! What the outbox installs, and the pieces that all databases' SQL has in common.

use crate::cursor::Cursor;
use crate::schema::{Column, Schema, Table};

pub(crate) const LOG: &str = "cached_changes";
pub(crate) const PRUNE: &str = "cached_changes_prune";

/// A table, a routine or a trigger.
pub(crate) struct Object {
    /// A trigger's table, or else the schema.
    pub place: String,
    pub name: String,
    /// As the catalog gives it back.
    pub definition: String,
    /// A trigger that has these still records all that is needed, if it has been made for other columns.
    pub essentials: Vec<String>,
    /// They also replace one that is there.
    pub create: Vec<String>,
}

impl Object {
    /// One that has no more than its name in the catalog.
    pub(super) fn named(schema: &str, name: &str, create: Vec<String>) -> Self {
        Self {
            place: schema.into(),
            name: name.into(),
            definition: String::new(),
            essentials: Vec::new(),
            create,
        }
    }
}

/// What one table's triggers record.
pub(crate) struct Recording<'a> {
    pub schema: &'a Schema,
    pub log_schema: &'a str,
    pub table: &'a Table,
    /// How the triggers' names start.
    pub stem: &'a str,
    /// The table's number in the log.
    pub source: u64,
    /// The columns whose values go into the log.
    pub columns: Vec<&'a Column>,
}

impl Recording<'_> {
    /// How each column of each of `rows` is recorded.
    pub(super) fn entries(
        &self,
        rows: &[&str],
        entry: fn(&str, &Column) -> String,
    ) -> Vec<Vec<String>> {
        let of_row = |row| self.columns.iter().map(|column| entry(row, column)).collect();
        rows.iter().copied().map(of_row).collect()
    }

    /// Those whose changes are listed. A generated column changes only with another.
    pub(super) fn compared(&self) -> impl Iterator<Item = &Column> {
        self.table.columns.iter().filter(|column| !column.is_generated)
    }
}

/// A JSON list of objects, made with the database's functions of these names.
pub(super) fn images(array: &str, object: &str, entries: &[Vec<String>]) -> String {
    let objects = entries.iter().map(|row| format!("{object}({})", row.join(", ")));
    format!("{array}({})", Vec::from_iter(objects).join(", "))
}

/// A client or an editor may have changed the white space of a migration.
pub(crate) fn normalized(sql: &str) -> String {
    Vec::from_iter(sql.split_whitespace()).join(" ")
}

pub(super) fn quoted(name: &str, mark: &str) -> String {
    [mark, &name.replace(mark, &mark.repeat(2)), mark].concat()
}

/// The condition for the ids that `cursor` has not passed.
pub(super) fn unread_ids(cursor: &Cursor) -> String {
    let gaps =
        cursor.gaps.iter().map(|gap| format!(" OR id BETWEEN {} AND {}", gap.start, gap.end - 1));
    format!("(id >= {}{})", cursor.next, String::from_iter(gaps))
}
