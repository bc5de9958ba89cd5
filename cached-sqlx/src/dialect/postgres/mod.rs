//! PostgreSQL. A row of the log has its transaction's id, so a snapshot is an exact cursor.

use super::objects::{LOG, Object, PRUNE, Recording, images, quoted};
use super::{CatalogQueries, Truncation};
use crate::cursor::Cursor;
use crate::kind::Kind;
use crate::schema::{Column, number_of};

const STATE: &str = "cached_changes_state";

/// Keeps other installations out until the connection closes. It also works behind PgBouncer.
pub(crate) const LOCK: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(7305508620784263523)";

/// The follower gives way before a deadlock is detected, so it is never the application that fails.
const SETTINGS: &str = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; \
    SET LOCAL lock_timeout = 200; SET LOCAL enable_seqscan = off; SET LOCAL jit = off;";

fn quote(name: &str) -> String {
    quoted(name, "\"")
}

fn literal(text: &str) -> String {
    format!("E{}", quoted(&text.replace('\\', "\\\\"), "'"))
}

/// With a tag that no name inside it can have.
fn dollar_quoted(body: &str) -> String {
    let tag = format!("$q{:x}$", number_of(body));
    [&tag, body, &tag].concat()
}

fn qualified(schema: &str, name: &str) -> String {
    format!("{}.{}", quote(schema), quote(name))
}

pub(super) fn log_table(schema: &str) -> String {
    qualified(schema, LOG)
}

pub(super) fn now() -> &'static str {
    "CAST(date_part('epoch', clock_timestamp()) * 1000 AS BIGINT)"
}

pub(super) fn kind(type_name: &str) -> Option<Kind> {
    match type_name {
        "int2" | "int4" | "int8" => Some(Kind::Integer),
        "numeric" => Some(Kind::Decimal),
        "text" | "varchar" | "bpchar" | "citext" | "enum" => Some(Kind::Text),
        "bool" => Some(Kind::Boolean),
        "uuid" => Some(Kind::Uuid),
        "date" | "timestamp" | "timestamptz" => Some(Kind::Time),
        _ => None,
    }
}

pub(super) fn catalog(schemas: &[&str], _: Truncation) -> CatalogQueries {
    let others = Vec::from_iter(schemas.iter().map(|name| literal(name))).join(", ");
    let schemas = format!("current_schemas(false) || ARRAY[{others}]::name[]");
    CatalogQueries {
        version: include_str!("version.sql").into(),
        tables: format!(include_str!("tables.sql"), schemas = schemas),
        columns: format!(include_str!("columns.sql"), schemas = schemas),
        installed: format!(include_str!("installed.sql"), schemas = schemas),
        views: format!(include_str!("views.sql"), schemas = schemas),
        indexes: format!(include_str!("indexes.sql"), schemas = schemas),
        functions: include_str!("functions.sql"),
    }
}

/// A step that takes back what default privileges have granted on a new table or function.
fn revoke(class: &str, name: &str) -> String {
    let (catalog, prefix, id) = match class {
        "TABLE" => ("pg_class", "rel", "regclass"),
        _ => ("pg_proc", "pro", "regprocedure"),
    };
    let name = literal(name);
    format!(
        include_str!("revoke.sql"),
        class = class,
        name = name,
        catalog = catalog,
        prefix = prefix,
        id = id
    )
}

fn block(steps: &str) -> String {
    format!("DO {}", dollar_quoted(&format!("DECLARE role text; BEGIN\n{steps}END")))
}

/// Grants that an administrator has made since the first time are left alone.
fn create_once(class: &str, name: &str, create: &str) -> String {
    let find = if class == "TABLE" { "to_regclass" } else { "to_regprocedure" };
    let revoke = revoke(class, name);
    block(&format!("IF {find}({}) IS NULL THEN\n{create}{revoke}END IF;\n", literal(name)))
}

/// An unlogged table is emptied by a crash, and is not on a replica. Both change this.
fn home(schema: &str) -> String {
    let log = literal(&log_table(schema));
    format!(
        "concat(pg_relation_filenode({log}), ' ', extract(epoch FROM pg_postmaster_start_time()))"
    )
}

pub(super) fn log_objects(schema: &str) -> Vec<Object> {
    let [log, state, prune] = [LOG, STATE, PRUNE].map(|name| qualified(schema, name));
    let body = format!(include_str!("prune.sql"), log = log, state = state, home = home(schema));
    let function = format!(
        "CREATE FUNCTION {prune}(patience interval, most integer) RETURNS boolean LANGUAGE plpgsql \
         SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS {};\n",
        dollar_quoted(&body)
    );
    let signature = format!("{prune}(interval, integer)");
    let create_log = create_once("TABLE", &log, &format!(include_str!("log.sql"), log = log));
    let create_state =
        create_once("TABLE", &state, &format!(include_str!("state.sql"), state = state));
    let create_prune = vec![
        create_once("FUNCTION", &signature, &function),
        format!("REVOKE ALL ON FUNCTION {signature} FROM PUBLIC"),
    ];
    vec![
        Object::named(schema, LOG, vec![create_log]),
        Object::named(schema, STATE, vec![create_state]),
        Object::named(schema, PRUNE, create_prune),
    ]
}

/// `format` calls only the type's output function. A cast could be a user's, and run as the definer.
pub(super) fn image_entry(row: &str, column: &Column) -> String {
    let value = format!("{row}.{}", quote(&column.name));
    format!("'{}', CASE WHEN {value} IS NOT NULL THEN format('%s', {value}) END", column.tag)
}

pub(super) fn triggers(recording: &Recording<'_>) -> Vec<Object> {
    let Recording { log_schema, table, stem, source, .. } = recording;
    let images_of = |rows| {
        images("json_build_array", "json_build_object", &recording.entries(rows, image_entry))
    };
    let tag_if_changed = |column: &Column| {
        let name = quote(&column.name);
        format!(
            "CASE WHEN record_image_ne(ROW(OLD.{name}), ROW(NEW.{name})) THEN '{}' END",
            column.tag
        )
    };
    let types = Vec::from_iter(table.columns.iter().map(|column| &*column.type_name));
    let log = log_table(log_schema);
    let body = format!(
        include_str!("trigger.sql"),
        types = number_of(&types.join(",")),
        inserted = images_of(&["NEW"]),
        updated = images_of(&["OLD", "NEW"]),
        deleted = images_of(&["OLD"]),
        changed = Vec::from_iter(recording.compared().map(tag_if_changed)).join(",\n        "),
        log = log,
        log_name = literal(&log),
        source = source,
        prune = qualified(log_schema, PRUNE),
    );
    let function = format!("{}()", qualified(log_schema, stem));
    let create_function = [
        format!(
            "CREATE OR REPLACE FUNCTION {function} RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER \
             SET search_path = pg_catalog, pg_temp SET DateStyle = ISO AS {}",
            dollar_quoted(&body)
        ),
        block(
            &(revoke("FUNCTION", &function)
                + &format!(
                    include_str!("grant.sql"),
                    function = literal(&function),
                    table = literal(&table.sql)
                )),
        ),
    ];
    let mut essentials = recording.entries(&["OLD", "NEW"], image_entry).concat();
    essentials.push(format!("INSERT INTO {log} (source, changed, images) VALUES ({source},"));
    let trigger = |(at, event): (usize, &str)| {
        let name = format!("{stem}_{at}");
        let each = if event == "TRUNCATE" { "STATEMENT" } else { "ROW" };
        let mut create = if at == 0 { create_function.to_vec() } else { Vec::new() };
        create.push(format!(
            "CREATE OR REPLACE TRIGGER {name} AFTER {event} ON {} FOR EACH {each} EXECUTE FUNCTION {function}",
            table.sql
        ));
        // Also for rows that come by logical replication.
        create.push(format!("ALTER TABLE {} ENABLE ALWAYS TRIGGER {name}", table.sql));
        Object {
            place: table.sql.clone(),
            name,
            definition: body.clone(),
            essentials: essentials.clone(),
            create,
        }
    };
    ["INSERT", "UPDATE", "DELETE", "TRUNCATE"].into_iter().enumerate().map(trigger).collect()
}

/// `name` is that of its function.
pub(super) fn drop_trigger(schema: &str, name: &str) -> String {
    format!("DROP FUNCTION IF EXISTS {}() CASCADE", qualified(schema, name))
}

/// Runs `statements` so that they hold up other sessions for less than half a second. The first lock
/// on `table` holds up no reader or writer, and waits long enough to have autovacuum cancelled.
pub(crate) fn brief_transaction(table: Option<&str>, statements: &[String]) -> String {
    let lock = table.map(|table| format!("LOCK TABLE {table} IN SHARE UPDATE EXCLUSIVE MODE;"));
    format!(
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = 5000; {} \
         SET LOCAL lock_timeout = 150; SET LOCAL statement_timeout = 400; {}",
        lock.unwrap_or_default(),
        statements.join(";\n")
    )
}

/// Takes other roles' rights to these trigger functions, and fixes their `search_path`.
pub(crate) fn close_functions(schema: &str, name: &str) -> Vec<String> {
    let function = format!("{}()", qualified(schema, name));
    vec![
        block(&revoke("FUNCTION", &function)),
        format!("ALTER FUNCTION {function} SET search_path = pg_catalog, pg_temp"),
    ]
}

/// Gives `t` if there is more to prune. It also starts a new epoch if the last one is over.
pub(crate) fn prune_call(schema: &str) -> String {
    format!(
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = 200; SELECT {}('0', 20000)",
        qualified(schema, PRUNE)
    )
}

pub(super) fn present(schema: &str) -> String {
    let state = qualified(schema, STATE);
    format!(
        "{SETTINGS} {}",
        format_args!(include_str!("header.sql"), state = state, home = home(schema))
    )
}

/// It leaves out transactions that are still open, so that their rows are not read again and again.
fn unread(cursor: &Cursor) -> String {
    let gaps = Vec::from_iter(cursor.gaps.iter().map(|gap| gap.start.to_string())).join(",");
    format!(include_str!("unread.sql"), next = cursor.next, gaps = gaps)
}

/// One snapshot has to give all its rows, so there is no limit. They come as a stream.
pub(super) fn poll(schema: &str, cursor: &Cursor, _limit: usize) -> String {
    let rows = format!("SELECT xid, source, changed, images FROM {}", log_table(schema));
    format!("{}; {rows} WHERE {}", present(schema), unread(cursor))
}

pub(super) fn backlog(schema: &str, cursor: &Cursor, sources: &str) -> String {
    format!(
        "{SETTINGS} SELECT count(*), (extract(epoch FROM clock_timestamp() - min(made)) * 1000)::bigint \
         FROM {} WHERE source IN ({sources}) AND ({})",
        log_table(schema),
        unread(cursor)
    )
}
