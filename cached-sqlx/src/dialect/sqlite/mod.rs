//! SQLite. Ids are in the order of commits, and the follower never writes.

use super::objects::{LOG, Object, PRUNE, Recording, images, quoted, unread_ids};
use super::{CatalogQueries, Truncation};
use crate::cursor::Cursor;
use crate::kind::Kind;
use crate::schema::{Column, KeyPart, Table};

pub(crate) const UNIQUE_KEYS: &str = include_str!("unique_keys.sql");

const EPOCH: &str = "(SELECT 'file ' || file FROM pragma_database_list WHERE name = 'main')";

fn quote(name: &str) -> String {
    quoted(name, "\"")
}

pub(super) fn log_table(_schema: &str) -> String {
    LOG.into()
}

pub(super) fn now() -> &'static str {
    "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)"
}

/// A type's name is free text, of which SQLite too looks only for some parts.
pub(super) fn kind(type_name: &str) -> Option<Kind> {
    let kinds = [
        ("bool", Kind::Boolean),
        ("int", Kind::Integer),
        ("char", Kind::Text),
        ("clob", Kind::Text),
        ("text", Kind::Text),
        ("uuid", Kind::Uuid),
        ("blob", Kind::Bytes),
        ("date", Kind::Time),
        ("timestamp", Kind::Time),
        ("numeric", Kind::Decimal),
        ("decimal", Kind::Decimal),
    ];
    let type_name = type_name.to_lowercase();
    kinds.into_iter().find(|(part, _)| type_name.contains(part)).map(|(_, kind)| kind)
}

pub(super) fn catalog(_schemas: &[&str], _: Truncation) -> CatalogQueries {
    CatalogQueries {
        version: "SELECT CAST(schema_version AS TEXT) FROM pragma_schema_version".into(),
        tables: include_str!("tables.sql").into(),
        columns: include_str!("columns.sql").into(),
        installed: include_str!("installed.sql").into(),
        views: include_str!("views.sql").into(),
        indexes: include_str!("indexes.sql").into(),
        functions: "SELECT lower(name) FROM pragma_function_list WHERE NOT builtin",
    }
}

pub(super) fn log_objects(schema: &str) -> Vec<Object> {
    vec![
        Object::named(schema, LOG, vec![format!(include_str!("log.sql"), now = now())]),
        Object::named(schema, PRUNE, vec![include_str!("prune.sql").into()]),
    ]
}

pub(super) fn image_entry(row: &str, column: &Column) -> String {
    let value = format!("{row}.{}", quote(&column.name));
    format!("'{}', CASE typeof({value}) WHEN 'blob' THEN hex({value}) ELSE {value} END", column.tag)
}

fn tag_if_changed(column: &Column) -> String {
    let name = quote(&column.name);
    let mut differs = format!("OLD.{name} IS NOT NEW.{name} COLLATE BINARY");
    // Where nothing converts them, 1 and 1.0 are equal and yet differ.
    if matches!(column.kind, None | Some(Kind::Bytes)) {
        differs += &format!(" OR typeof(OLD.{name}) <> typeof(NEW.{name})");
    }
    format!("CASE WHEN {differs} THEN '{} ' ELSE '' END", column.tag)
}

/// The condition that the row `other` has one of the unique keys of `NEW`.
fn conflicts(table: &Table) -> String {
    let equal = |part: &KeyPart| {
        let column = quote(&part.column);
        let new = match &part.default {
            Some(default) => format!("COALESCE(NEW.{column}, {default})"),
            None => format!("NEW.{column}"),
        };
        format!("other.{column} = {new} COLLATE {}", quote(&part.collation))
    };
    let key = |parts: &Vec<KeyPart>| {
        format!("({})", Vec::from_iter(parts.iter().map(equal)).join(" AND "))
    };
    format!("({})", Vec::from_iter(table.unique_keys.iter().map(key)).join(" OR "))
}

fn is_another_row(table: &Table) -> String {
    let parts = table.unique_keys.iter().flatten().filter(|part| part.identifies_row);
    let same = parts.map(|part| format!("other.{0} = OLD.{0} COLLATE BINARY", quote(&part.column)));
    format!("NOT ({})", Vec::from_iter(same).join(" AND "))
}

pub(super) fn triggers(recording: &Recording<'_>) -> Vec<Object> {
    let Recording { table, stem, source, .. } = recording;
    // SQLite refuses to drop a column that a trigger names, unless the name can mean something else.
    let nulls = Vec::from_iter(
        table.columns.iter().map(|column| format!("NULL AS {}", quote(&column.name))),
    );
    let stand_ins = |rows: &[&str]| {
        Vec::from_iter(rows.iter().map(|row| format!("(SELECT {}) AS {row}", nulls.join(", "))))
            .join(", ")
    };
    let after = |event, rows: &[&str], changed: &str| {
        let entries = recording.entries(rows, image_entry);
        let action = format!(
            include_str!("after.sql"),
            source = source,
            changed = changed,
            images = images("json_array", "json_object", &entries),
            stand_ins = stand_ins(rows),
        );
        (event, action, entries.concat())
    };
    // `REPLACE` deletes the rows in its way, and fires no trigger for them.
    let before = |event, rows: &[&str], condition: String| {
        let mut entries = recording.entries(&["other"], image_entry).concat();
        let action = format!(
            include_str!("before.sql"),
            source = source,
            entries = entries.join(", "),
            table = table.sql,
            condition = condition,
            stand_ins = stand_ins(rows),
        );
        entries.push(condition);
        (event, action, entries)
    };
    let changed = Vec::from_iter(recording.compared().map(tag_if_changed)).join("\n    || ");
    let displaced = format!("{} AND {}", conflicts(table), is_another_row(table));
    let actions = [
        after("AFTER INSERT", &["NEW"], "NULL"),
        after("AFTER UPDATE", &["OLD", "NEW"], &changed),
        after("AFTER DELETE", &["OLD"], "NULL"),
        before("BEFORE INSERT", &["other", "NEW"], conflicts(table)),
        before("BEFORE UPDATE", &["other", "OLD", "NEW"], displaced),
    ];
    let trigger = |(at, (event, action, essentials))| {
        let name = format!("{stem}_{at}");
        let definition =
            format!("CREATE TRIGGER {name} {event} ON {} BEGIN\n{action}END", table.sql);
        let create = vec![drop_trigger("", &name), definition.clone()];
        Object { place: table.sql.clone(), name, definition, essentials, create }
    };
    actions.into_iter().enumerate().map(trigger).collect()
}

pub(super) fn drop_trigger(_schema: &str, name: &str) -> String {
    format!("DROP TRIGGER IF EXISTS {}", quote(name))
}

pub(super) fn present(_schema: &str) -> String {
    format!("SELECT {EPOCH}, CAST(max(id) + 1 AS TEXT), CAST(made AS TEXT) FROM {LOG}")
}

pub(super) fn poll(_schema: &str, cursor: &Cursor, limit: usize) -> String {
    let last = cursor.next.saturating_sub(1);
    format!(include_str!("poll.sql"), epoch = EPOCH, last = last, next = cursor.next, limit = limit)
}

pub(super) fn backlog(_schema: &str, cursor: &Cursor, sources: &str) -> String {
    format!(
        "SELECT CAST(count(*) AS TEXT), CAST({} - min(made) AS TEXT) FROM {LOG} WHERE source IN ({sources}) AND {}",
        now(),
        unread_ids(cursor)
    )
}
