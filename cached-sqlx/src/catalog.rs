//! Reads the schema from the database's catalog.

use std::collections::HashMap;

use crate::connection::{Connection, Fields};
use crate::dialect::{Dialect, Truncation, normalized, only};
use crate::error::Error;
use crate::mapping::Mapping;
use crate::schema::{Cascade, Collation, Column, Installed, KeyPart, Schema, Table, tag_of};

type Tables = HashMap<String, Table>;

const OTHERWISE: &str = "; or call `never_truncated` if nobody runs it";

/// While this stays the same, so does the schema.
pub(crate) async fn version(db: &mut Connection, mapping: &Mapping) -> Result<Vec<Fields>, Error> {
    let queries = db.dialect.catalog(&[], mapping.truncation);
    db.rows(&queries.version).await.map_err(explain_refusal)
}

pub(crate) async fn read(db: &mut Connection, mapping: &Mapping) -> Result<Schema, Error> {
    let dialect = db.dialect;
    let queries = dialect.catalog(&mapping.schemas(), mapping.truncation);
    let rows = db.rows(&queries.tables).await?;
    let mut tables = Tables::from_iter(rows.iter().map(|row| (row.text(0).into(), table(row))));
    for row in db.rows(&queries.columns).await? {
        if let Some(table) = tables.get_mut(row.text(0)) {
            table.columns.push(column(dialect, &row));
        }
    }
    let mut schema = Schema::default();
    for row in db.rows(&queries.installed).await? {
        let installed = Installed {
            definition: normalized(row.text(2)),
            version: row.text(3).into(),
            has_other_definer: row.has(4),
        };
        schema.installed.insert((row.text(0).into(), row.text(1).into()), installed);
    }
    if dialect == Dialect::Sqlite {
        add_unique_keys(&mut tables, &db.rows(only::UNIQUE_KEYS).await?);
    }
    if dialect == Dialect::MySql {
        schema.cascades = cascades(&mut tables, &db.rows(only::CASCADES).await?);
        if mapping.truncation == Truncation::Watched {
            add_innodb_ids(&mut tables, &db.rows(only::INNODB_IDS).await.map_err(explain_refusal)?);
        }
    }
    if mapping.is_watching() {
        add_views(&mut tables, &db.rows(&queries.views).await?);
        add_indexes(&mut tables, &db.rows(&queries.indexes).await?);
        add_functions(&mut schema, &db.rows(queries.functions).await?);
    }
    schema.tables = tables.into_values().collect();
    schema.tables.sort_by(|a, b| a.sql.cmp(&b.sql));
    Ok(schema)
}

fn table(row: &Fields) -> Table {
    Table {
        sql: row.text(0).into(),
        name: row.text(1).into(),
        schema: row.text(2).into(),
        visibility: row.get(3).and_then(|place| place.parse().ok()),
        obstacle: row.get(4).map(String::from),
        identity: row.text(5).into(),
        root: row.get(6).filter(|root| *root != row.text(0)).map(String::from),
        ..Table::default()
    }
}

fn column(dialect: Dialect, row: &Fields) -> Column {
    Column {
        name: row.text(1).into(),
        tag: tag_of(row.text(1)),
        type_name: row.text(2).into(),
        kind: dialect.kind(row.text(2)),
        is_generated: row.has(3),
        version: row.text(4).into(),
        collation: match row.text(5) {
            "" => Collation::Strict,
            "loose" => Collation::Loose,
            _ => Collation::Unknown,
        },
    }
}

/// The rows that have their first two fields in common.
fn groups(rows: &[Fields]) -> impl Iterator<Item = &[Fields]> {
    rows.chunk_by(|a, b| a.get(0) == b.get(0) && a.get(1) == b.get(1))
}

fn add_views(tables: &mut Tables, rows: &[Fields]) {
    for row in rows {
        if let Some(table) = tables.get_mut(row.text(0)) {
            table.definition = row.get(1).map(String::from);
            table.has_row_security = row.has(2);
            table.is_someone_elses = row.has(3);
        }
    }
}

/// A row has the table, the index, a column or `NULL` for an expression, and whether the index is unique.
fn add_indexes(tables: &mut Tables, rows: &[Fields]) {
    let unique = groups(rows).filter(|index| index[0].has(3));
    for index in unique.chain(groups(rows).map(|index| &index[..1])) {
        if let Some(table) = tables.get_mut(index[0].text(0))
            && let Some(columns) = index.iter().map(|row| row.get(2).map(String::from)).collect()
            && !table.indexed.contains(&columns)
        {
            table.indexed.push(columns);
        }
    }
}

fn add_functions(schema: &mut Schema, rows: &[Fields]) {
    for row in rows {
        let names =
            if row.has(1) { &mut schema.immutable_functions } else { &mut schema.user_functions };
        names.insert(row.text(0).into());
    }
}

fn add_unique_keys(tables: &mut Tables, rows: &[Fields]) {
    for key in groups(rows) {
        let Some(table) = tables.get_mut(key[0].text(0)) else { continue };
        if let Some(flaw) = key.iter().find_map(|part| part.get(6)) {
            table.obstacle = Some(format!(
                "its unique index \"{}\" {flaw}, so the rows that `REPLACE` deletes cannot be found",
                key[0].text(1)
            ));
        }
        let part = |row: &Fields| KeyPart {
            column: row.text(2).into(),
            collation: row.text(3).into(),
            default: row.get(4).map(String::from),
            identifies_row: row.has(5),
        };
        table.unique_keys.push(key.iter().map(part).collect());
    }
}

fn cascades(tables: &mut Tables, rows: &[Fields]) -> Vec<Cascade> {
    let mut all = Vec::new();
    for key in groups(rows) {
        let first = &key[0];
        if let Some(parent) = first.get(2) {
            all.push(Cascade {
                name: format!("{}.{}", first.text(1), first.text(0)),
                child: first.text(1).into(),
                parent: parent.into(),
                columns: key.iter().map(|row| (row.text(3).into(), row.text(4).into())).collect(),
                on_delete: first.has(5),
                on_update: first.has(6),
            });
        } else if let Some(table) = tables.get_mut(first.text(1)) {
            let name = first.text(0);
            table.obstacle = Some(format!(
                "its foreign key {name} cascades from another database, which fires no trigger"
            ));
        }
    }
    all
}

fn add_innodb_ids(tables: &mut Tables, rows: &[Fields]) {
    let ids = HashMap::<&str, &str>::from_iter(rows.iter().map(|row| (row.text(0), row.text(1))));
    for table in tables.values_mut().filter(|table| table.obstacle.is_none()) {
        if let Some(id) = ids.get(&*table.name) {
            table.identity += id;
        } else {
            let name = &table.name;
            table.obstacle = Some(format!(
                "`TRUNCATE` fires no trigger, and to see it \"{name}\" must use InnoDB{OTHERWISE}"
            ));
        }
    }
}

fn explain_refusal(error: Error) -> Error {
    if !error.to_string().contains("PROCESS") {
        return error;
    }
    Error::Mapping(format!(
        "`TRUNCATE` fires no trigger, and to see it this user needs `GRANT PROCESS ON *.*`{OTHERWISE}"
    ))
}

/// On MySQL a trigger runs as the account that has made it, and fails every write without it.
pub(crate) async fn has_lost_its_definer(db: &mut Connection) -> bool {
    if db.dialect != Dialect::MySql {
        return false;
    }
    let Err(Error::Database(sqlx::Error::Database(refusal))) = db.run(only::DEFINER_PROBE).await
    else {
        return false;
    };
    ["1449 ", "1045 "].iter().any(|code| refusal.to_string().starts_with(code))
}
