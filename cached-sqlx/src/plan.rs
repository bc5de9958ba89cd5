//! A mapping, checked against the schema.

use std::collections::BTreeMap;

use cached_runtime::feed::KeyTemplate;

use crate::catalog;
use crate::change::Names;
use crate::connection::Connection;
use crate::dialect::{Dialect, Object};
use crate::error::Error;
use crate::followed::{Followed, MAX_RECORDED, Triggers, source_of};
use crate::lookup::outbox_prefix;
use crate::mapping::{Mapping, TableMapping};
use crate::schema::{Column, Schema, Table, number_of};
use crate::template::{BoundTemplate, Template};

/// The outbox's own, of this release and the last.
const OWN_TABLES: [&str; 4] =
    ["cached_changes", "cached_changes_state", "cached_outbox", "cached_outbox_mappings"];

pub(crate) struct Plan {
    pub dialect: Dialect,
    pub schema: Schema,
    pub log_schema: String,
    /// How its triggers' names start.
    pub stem: String,
    pub is_watching: bool,
    /// Of its tables, and of the views that statements may read, by their numbers.
    pub fingerprints: BTreeMap<u64, u64>,
    /// By their numbers in the log.
    pub tables: BTreeMap<u64, Followed>,
    pub has_lost_its_definer: bool,
}

impl Plan {
    pub async fn read(db: &mut Connection, mapping: &Mapping) -> Result<Self, Error> {
        let schema = catalog::read(db, mapping).await?;
        let log_schema = log_schema(&schema, mapping);
        if log_schema.is_empty() && mapping.tables.is_empty() {
            return Err(Error::Mapping(
                "the database has no tables; run your migrations first".into(),
            ));
        }
        let stem = trigger_stem(mapping, db.dialect, &log_schema);
        let mut tables = BTreeMap::new();
        for (name, own) in &mapping.tables {
            let new = Followed::new(find_table(&schema, name)?, &stem);
            bind(tables.entry(new.source).or_insert(new), own)?;
        }
        if mapping.watches_all_tables {
            for table in schema.tables.iter().filter(|table| is_among_all(table)) {
                let new = Followed::new(table, &stem);
                tables.entry(new.source).or_insert(new).is_for_statements = true;
            }
        }
        let mut fingerprints = BTreeMap::new();
        for table in tables.values_mut() {
            table.inspect(db.dialect, &schema, &log_schema);
            fingerprints.insert(table.source, table.fingerprint);
        }
        for view in schema.tables.iter().filter(|table| table.definition.is_some()) {
            let all = serde_json::json!([view.definition, view.visibility.is_some()]);
            fingerprints.insert(source_of(view, &stem), number_of(&all.to_string()));
        }
        Ok(Self {
            dialect: db.dialect,
            is_watching: mapping.is_watching(),
            has_lost_its_definer: catalog::has_lost_its_definer(db).await,
            schema,
            log_schema,
            stem,
            fingerprints,
            tables,
        })
    }

    pub fn source_of(&self, table: &Table) -> u64 {
        source_of(table, &self.stem)
    }

    /// The tables that `install` sees to.
    pub fn installable(&self) -> impl Iterator<Item = &Followed> {
        self.tables.values().filter(|own| own.is_required || !own.table.is_someone_elses)
    }

    /// Those of the log's own tables and routines that are not as they should be.
    pub fn missing_log_objects(&self) -> Vec<Object> {
        let mut objects = self.dialect.log_objects(&self.log_schema);
        objects.retain(|object| {
            let found = self.schema.installed(&object.place, &object.name);
            found.is_none_or(|found| found.definition != object.definition)
        });
        objects
    }

    /// Fails if a change could go unrecorded.
    pub fn check(&self) -> Result<(), Error> {
        let is_gone =
            |object: &Object| self.schema.installed(&object.place, &object.name).is_none();
        let cause = if let Some(own) =
            self.tables.values().find(|own| own.is_required && own.triggers == Triggers::Missing)
        {
            format!(
                "the outbox's triggers are missing from \"{}\", or do not match its mapping",
                own.table.shown()
            )
        } else if let Some(object) = self.missing_log_objects().into_iter().find(is_gone) {
            format!("the outbox's \"{}\" is missing, or this user has no right to it", object.name)
        } else if self.has_lost_its_definer {
            "the account that installed the outbox has been dropped, so writes fail".into()
        } else {
            return Ok(());
        };
        Err(Error::Mapping(format!("{cause}; run `install`, or the statements from `sql`")))
    }

    pub fn templates(&self) -> impl Iterator<Item = &BoundTemplate> {
        self.tables.values().flat_map(|table| &table.templates)
    }

    /// Names everything that any change could.
    pub fn everything(&self) -> Names {
        let mut names = Names::default();
        self.tables.values().for_each(|table| table.add_all(&mut names));
        if self.is_watching {
            names.prefixes.push(outbox_prefix(&self.stem).into());
        }
        names
    }
}

fn is_among_all(table: &Table) -> bool {
    let is_own = OWN_TABLES.contains(&&*table.name);
    table.visibility.is_some() && table.root.is_none() && table.obstacle.is_none() && !is_own
}

/// Each schema with tables of its own gets a log of its own, wherever the search path goes on to.
pub(crate) fn log_schema(schema: &Schema, mapping: &Mapping) -> String {
    let mut tables = Vec::from_iter(mapping.tables.keys().filter_map(|name| named(schema, name)));
    if tables.is_empty() || mapping.watches_all_tables {
        tables.extend(&schema.tables);
    }
    let first = tables.into_iter().min_by_key(|table| table.visibility.unwrap_or(usize::MAX));
    first.map(|table| table.schema.clone()).unwrap_or_default()
}

/// How the names of an outbox's triggers start.
pub(crate) fn trigger_stem(mapping: &Mapping, dialect: Dialect, log_schema: &str) -> String {
    let outbox = serde_json::json!([mapping.name, dialect.log_table(log_schema)]);
    format!("cached_log_{:08x}_", number_of(&outbox.to_string()) >> 31)
}

/// A partition stands for its whole table, so that later partitions are followed too.
fn named<'a>(schema: &'a Schema, name: &str) -> Option<&'a Table> {
    let table =
        schema.tables.iter().find(|table| table.shown() == name || table.qualified() == name)?;
    table.root.as_ref().map_or(Some(table), |root| schema.table(root))
}

fn find_table<'a>(schema: &'a Schema, name: &str) -> Result<&'a Table, Error> {
    let known = schema.tables.iter().map(Table::shown);
    let table = named(schema, name).ok_or_else(|| unknown("there is no table", name, known))?;
    match &table.obstacle {
        Some(obstacle) => {
            Err(Error::Mapping(format!("the table \"{name}\" cannot be followed: {obstacle}")))
        }
        None => Ok(table),
    }
}

fn find_column<'a>(table: &'a Table, name: &str) -> Result<&'a Column, Error> {
    table.column(name).ok_or_else(|| {
        let known = table.columns.iter().map(|column| column.name.clone());
        unknown(&format!("the table \"{}\" has no column", table.shown()), name, known)
    })
}

fn unknown(lack: &str, name: &str, known: impl Iterator<Item = String>) -> Error {
    let nearest = known.min_by_key(|known| strsim::osa_distance(known, name));
    let hint = nearest.map(|known| format!("; the nearest is \"{known}\"")).unwrap_or_default();
    Error::Mapping(format!("{lack} \"{name}\"{hint}"))
}

fn bind(followed: &mut Followed, mapping: &TableMapping) -> Result<(), Error> {
    let table = &followed.table;
    let templates = mapping.templates.iter().map(|template| bind_template(table, template));
    let mut templates = templates.collect::<Result<Vec<_>, _>>()?;
    let all_columns = Vec::from_iter(templates.iter().flat_map(|own| own.columns.clone()));
    for template in templates.iter_mut().filter(|template| template.compute.is_some()) {
        template.columns.clone_from(&all_columns);
    }
    followed.templates.extend(templates);
    followed.is_required = true;
    followed.is_for_statements |= mapping.is_watched;
    for name in &mapping.ignored {
        followed.ignored.push(find_column(table, name)?.tag.clone());
    }
    if followed.needed().len() > MAX_RECORDED {
        let name = table.shown();
        return Err(Error::Mapping(format!(
            "the templates of \"{name}\" name over {MAX_RECORDED} columns"
        )));
    }
    Ok(())
}

fn bind_template(
    table: &Table,
    Template { text, compute }: &Template,
) -> Result<BoundTemplate, Error> {
    let key = KeyTemplate::parse(text).ok_or_else(|| {
        Error::Mapping(format!("\"{text}\" is not a template; write one like \"product:<id>\""))
    })?;
    let with_kind = |name: &str| {
        let column = find_column(table, name)?;
        let kind = column.kind.ok_or_else(|| {
            Error::Mapping(format!(
                "\"{}\".\"{name}\" is of type \"{}\", which cannot go into a key; use a column with an exact \
                 number, text, an enum, a UUID, a boolean or a time, or a template with no placeholder",
                table.shown(),
                column.type_name
            ))
        })?;
        Ok((column.clone(), kind))
    };
    let columns = key.placeholders().map(with_kind).collect::<Result<_, Error>>()?;
    Ok(BoundTemplate { key, compute: compute.clone(), columns })
}
