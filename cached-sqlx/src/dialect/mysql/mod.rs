//! MySQL and MariaDB. Ids are not in the order of commits, so a cursor has gaps.

use std::collections::BTreeSet;
use std::ops::Range;

use super::objects::{LOG, Object, PRUNE, Recording, images, quoted, unread_ids};
use super::{CatalogQueries, Truncation};
use crate::cursor::Cursor;
use crate::kind::Kind;
use crate::schema::{Cascade, Column, number_of};

pub(crate) const CASCADES: &str = include_str!("cascades.sql");
pub(crate) const INNODB_IDS: &str = include_str!("innodb_ids.sql");
pub(crate) const LOCK: &str = "DO GET_LOCK('cached_outbox', 31536000)";
/// Gives the connection's id.
pub(crate) const SESSION: &str = "SELECT CONNECTION_ID()";
/// A statement that waits for a table holds up everyone behind it. MySQL's least wait is a second.
pub(crate) const NO_WAIT: &str = "SET lock_wait_timeout = /*M! 0 * */ 1";
pub(crate) const SHORT_WAIT: &str = "SET lock_wait_timeout = 1";
/// Fails if the account that has installed the outbox is gone.
pub(crate) const DEFINER_PROBE: &str = "CALL cached_changes_prune(0, @more)";
/// Gives 1 if there is more to prune.
pub(crate) const PRUNE_CALL: &str = "CALL cached_changes_prune(20, @more); SELECT @more";
/// Gives a row if a transaction has been open for over a second. It needs `PROCESS`.
pub(crate) const LONG_TRANSACTION: &str = "SELECT 1 FROM information_schema.innodb_trx WHERE trx_started < CONVERT_TZ(NOW(), @@time_zone, 'SYSTEM') - INTERVAL 1 SECOND LIMIT 1";

const EPOCH: &str = "CONCAT_WS(' ', @@hostname, @@port, @@server_id, DATABASE())";
const SNAPSHOT: &str =
    "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION READ ONLY;";

fn quote(name: &str) -> String {
    quoted(name, "`")
}

pub(super) fn log_table(_schema: &str) -> String {
    LOG.into()
}

pub(super) fn now() -> &'static str {
    "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)"
}

fn first_word(type_name: &str) -> &str {
    type_name.split(['(', ' ']).next().unwrap_or_default()
}

pub(super) fn kind(type_name: &str) -> Option<Kind> {
    match first_word(type_name) {
        _ if type_name == "tinyint(1)" => Some(Kind::Boolean),
        _ if type_name == "binary(16)" => Some(Kind::Bytes),
        "tinyint" | "smallint" | "mediumint" | "int" | "bigint" => Some(Kind::Integer),
        "decimal" => Some(Kind::Decimal),
        "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" | "enum" => {
            Some(Kind::Text)
        }
        "uuid" => Some(Kind::Uuid),
        "date" | "datetime" | "timestamp" => Some(Kind::Time),
        _ => None,
    }
}

pub(super) fn catalog(_schemas: &[&str], truncation: Truncation) -> CatalogQueries {
    let ids = if truncation == Truncation::Watched { INNODB_IDS } else { "DO 0" };
    CatalogQueries {
        version: format!("{};\n{ids}", include_str!("version.sql")),
        tables: include_str!("tables.sql").into(),
        columns: include_str!("columns.sql").into(),
        installed: include_str!("installed.sql").into(),
        views: include_str!("views.sql").into(),
        indexes: include_str!("indexes.sql").into(),
        functions: "SELECT LOWER(routine_name) FROM information_schema.routines \
                    WHERE routine_schema = DATABASE() AND routine_type = 'FUNCTION'",
    }
}

pub(super) fn log_objects(schema: &str) -> Vec<Object> {
    let log = format!(include_str!("log.sql"), now = now());
    let prune = vec![
        format!("DROP PROCEDURE IF EXISTS {PRUNE}"),
        format!("DROP EVENT IF EXISTS {PRUNE}"),
        // The procedure is last, since only that is looked for.
        include_str!("event.sql").into(),
        format!(include_str!("prune.sql"), now = now()),
    ];
    vec![Object::named(schema, LOG, vec![log]), Object::named(schema, PRUNE, prune)]
}

pub(super) fn image_entry(row: &str, column: &Column) -> String {
    entry_from(&format!("{row}.{}", quote(&column.name)), column)
}

fn entry_from(value: &str, column: &Column) -> String {
    let value = match first_word(&column.type_name) {
        "binary" => format!("HEX({value})"),
        // Its text would be in the writer's time zone.
        "timestamp" => format!("UNIX_TIMESTAMP({value})"),
        _ => value.into(),
    };
    format!("'{}', CAST({value} AS CHAR CHARACTER SET utf8mb4)", column.tag)
}

/// Text is compared as bytes, since a collation may ignore a change of case.
fn is_unchanged(column: &Column) -> String {
    let name = quote(&column.name);
    let is_number = matches!(first_word(&column.type_name), "float" | "double");
    if is_number || matches!(column.kind, Some(Kind::Integer | Kind::Decimal)) {
        return format!("OLD.{name} <=> NEW.{name}");
    }
    format!("CAST(OLD.{name} AS BINARY) <=> CAST(NEW.{name} AS BINARY)")
}

/// What one trigger puts into the log.
struct Action {
    event: &'static str,
    entries: Vec<Vec<String>>,
    changed: String,
    /// The condition on which it logs nothing.
    unless: String,
}

impl Action {
    fn new(event: &'static str, entries: Vec<Vec<String>>) -> Self {
        Self { event, entries, changed: "NULL".into(), unless: "FALSE".into() }
    }

    fn trigger(self, name: String, table: &str, source: u64) -> Object {
        let body = format!(
            include_str!("trigger.sql"),
            images = images("JSON_ARRAY", "JSON_OBJECT", &self.entries),
            changed = self.changed,
            unless = self.unless,
            source = source,
        );
        let mut essentials = self.entries.concat();
        essentials.push(format!("SET cached_is_needless = {};", self.unless));
        let create = vec![
            drop_trigger("", &name),
            format!(
                "CREATE TRIGGER {name} AFTER {} ON {table} FOR EACH ROW {}",
                self.event,
                body.trim_end()
            ),
        ];
        Object { place: table.into(), name, definition: body, essentials, create }
    }
}

pub(super) fn triggers(recording: &Recording<'_>) -> Vec<Object> {
    let Recording { table, stem, source, .. } = recording;
    let tag_if_changed =
        |column: &Column| format!("IF({}, NULL, '{}')", is_unchanged(column), column.tag);
    let changed = Vec::from_iter(recording.compared().map(tag_if_changed)).join(",\n      ");
    let action = |event, rows: &[&str]| Action::new(event, recording.entries(rows, image_entry));
    let actions = [
        action("INSERT", &["NEW"]),
        Action {
            changed: format!("CONCAT_WS(' ', {changed})"),
            ..action("UPDATE", &["OLD", "NEW"])
        },
        action("DELETE", &["OLD"]),
    ];
    let own = actions.into_iter().enumerate();
    let own = own.map(|(at, action)| action.trigger(format!("{stem}_{at}"), &table.sql, *source));
    own.chain(cascade_triggers(recording)).collect()
}

/// A foreign key's action fires no trigger, so triggers on the parents record it.
fn cascade_triggers(recording: &Recording<'_>) -> Vec<Object> {
    let Recording { schema, table, stem, source, .. } = recording;
    let mut parents = BTreeSet::new();
    let mut children = vec![&table.sql];
    let mut cascades = Vec::new();
    while let Some(child) = children.pop() {
        for cascade in schema.cascades.iter().filter(|cascade| cascade.child == *child) {
            cascades.push(cascade);
            if parents.insert(&cascade.parent) && cascade.parent != table.sql {
                children.push(&cascade.parent);
            }
        }
    }
    let mut triggers = Vec::new();
    for cascade in cascades {
        // Of rows that are further away, no value is known.
        let is_direct = cascade.child == table.sql && !parents.contains(&table.sql);
        let known = if is_direct { &recording.columns[..] } else { &[] };
        let name = format!("{stem}_{:08x}", number_of(&cascade.name) >> 31);
        for (at, action) in cascade_actions(cascade, known) {
            triggers.push(action.trigger(format!("{name}_{at}"), &cascade.parent, *source));
        }
    }
    triggers
}

/// They record those of `columns` that are in the foreign key. `SET NULL` makes them `NULL`.
fn cascade_actions(cascade: &Cascade, columns: &[&Column]) -> Vec<(usize, Action)> {
    let entries = |row: Option<&str>| {
        let entry = |(own, parent): &(String, String)| {
            let column = columns.iter().find(|column| column.name == *own)?;
            let value = row.map_or("NULL".into(), |row| format!("{row}.{}", quote(parent)));
            Some(entry_from(&value, column))
        };
        Vec::from_iter(cascade.columns.iter().filter_map(entry))
    };
    let mut actions = Vec::new();
    if cascade.on_update {
        let same = |(_, parent): &(String, String)| {
            format!("CAST(OLD.{0} AS BINARY) <=> CAST(NEW.{0} AS BINARY)", quote(parent))
        };
        let unless = Vec::from_iter(cascade.columns.iter().map(same)).join(" AND ");
        let rows = [Some("OLD"), Some("NEW"), None].map(entries);
        actions.push((1, Action { unless, ..Action::new("UPDATE", rows.into()) }));
    }
    if cascade.on_delete {
        actions.push((2, Action::new("DELETE", [Some("OLD"), None].map(entries).into())));
    }
    actions
}

pub(super) fn drop_trigger(_schema: &str, name: &str) -> String {
    format!("DROP TRIGGER IF EXISTS {}", quote(name))
}

/// Gives a row if the connection with this id is waiting for a table.
pub(crate) fn is_waiting(id: &str) -> String {
    format!(
        "SELECT 1 FROM information_schema.processlist WHERE id = {id} AND state LIKE 'Waiting for%lock'"
    )
}

pub(super) fn present(_schema: &str) -> String {
    format!("{SNAPSHOT} {}; COMMIT", format_args!(include_str!("present.sql"), epoch = EPOCH))
}

pub(super) fn poll(_schema: &str, cursor: &Cursor, limit: usize) -> String {
    let last = cursor.next.saturating_sub(1);
    let unread = unread_ids(cursor);
    let queries = format!(
        include_str!("poll.sql"),
        epoch = EPOCH,
        last = last,
        unread = unread,
        limit = limit
    );
    format!("{SNAPSHOT} {queries}; COMMIT")
}

/// Gives a 1 for each gap that has a row, committed or not, and else a 0.
pub(crate) fn occupied_gaps(gaps: &[Range<u64>]) -> String {
    let has_row = |gap: &Range<u64>| {
        format!("EXISTS (SELECT 1 FROM {LOG} WHERE id BETWEEN {} AND {})", gap.start, gap.end - 1)
    };
    let all = Vec::from_iter(gaps.iter().map(has_row)).join(", ");
    format!(
        "SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED; START TRANSACTION READ ONLY; SELECT CONCAT({all}); COMMIT"
    )
}

pub(super) fn backlog(_schema: &str, cursor: &Cursor, sources: &str) -> String {
    let unread = unread_ids(cursor);
    format!(
        "SELECT COUNT(*), {} - MIN(made) FROM {LOG} WHERE source IN ({sources}) AND {unread}",
        now()
    )
}
