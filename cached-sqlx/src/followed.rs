//! One table of a mapping: its triggers, and what its changes invalidate.

use std::collections::BTreeSet;

use crate::change::{Change, Image, Names};
use crate::dialect::{Dialect, Object, Recording, normalized};
use crate::lookup::{Lookup, TableNames, is_comparable};
use crate::schema::{Column, Schema, Table, number_of};
use crate::template::BoundTemplate;

/// SQLite's and PostgreSQL's functions take about twice as many arguments.
pub(crate) const MAX_RECORDED: usize = 50;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Triggers {
    Exact,
    /// They record what is needed, but may not list every column that an update changes.
    Outdated,
    Missing,
}

pub(crate) struct Followed {
    pub table: Table,
    /// Its number in the log.
    pub source: u64,
    /// How its triggers' names start.
    pub stem: String,
    pub templates: Vec<BoundTemplate>,
    /// The tags of the columns whose changes invalidate nothing.
    pub ignored: Vec<String>,
    /// Whether the mapping names it, so that the outbox fails without its triggers.
    pub is_required: bool,
    /// Whether statements are to depend on it.
    pub is_for_statements: bool,
    pub names: TableNames,
    /// Those whose columns the triggers record.
    pub lookups: Vec<Lookup>,
    pub triggers: Triggers,
    /// The triggers that `install` would leave it with.
    pub wanted: Vec<Object>,
    /// If it changes, so may any row have.
    pub fingerprint: u64,
}

fn stem_of(table: &Table, outbox_stem: &str) -> String {
    format!("{outbox_stem}{:016x}", number_of(&table.sql))
}

pub(crate) fn source_of(table: &Table, outbox_stem: &str) -> u64 {
    number_of(&stem_of(table, outbox_stem))
}

impl Followed {
    /// `outbox_stem` is how the names of all the outbox's triggers start.
    pub fn new(table: &Table, outbox_stem: &str) -> Self {
        let source = source_of(table, outbox_stem);
        Self {
            table: table.clone(),
            source,
            stem: stem_of(table, outbox_stem),
            is_required: false,
            is_for_statements: false,
            names: TableNames::new(outbox_stem, source),
            lookups: Vec::new(),
            templates: Vec::new(),
            ignored: Vec::new(),
            triggers: Triggers::Missing,
            wanted: Vec::new(),
            fingerprint: 0,
        }
    }

    /// The columns whose values the triggers must record.
    pub fn needed(&self) -> BTreeSet<&str> {
        let columns = self.templates.iter().flat_map(|template| &template.columns);
        columns.map(|(column, _)| &*column.name).collect()
    }

    pub fn is_watched(&self) -> bool {
        self.is_for_statements && self.triggers != Triggers::Missing
    }

    fn possible_lookups(&self) -> Vec<Lookup> {
        let column =
            |name: &String| self.table.column(name).filter(|column| is_comparable(column)).cloned();
        let lookups = self.table.indexed.iter().filter(|_| self.is_for_statements);
        lookups
            .filter_map(|names| Some(Lookup::new(names.iter().map(column).collect::<Option<_>>()?)))
            .collect()
    }

    /// Compares the triggers that the table has with those that it needs.
    pub fn inspect(&mut self, dialect: Dialect, schema: &Schema, log_schema: &str) {
        let triggers_for = |is_recorded: &dyn Fn(&Column) -> bool| {
            let columns = self.table.columns.iter().filter(|column| is_recorded(column)).collect();
            let Self { table, stem, source, .. } = &*self;
            dialect.triggers(&Recording {
                schema,
                log_schema,
                table,
                stem,
                source: *source,
                columns,
            })
        };
        let installed = |trigger: &Object| schema.installed(&trigger.place, &trigger.name);
        let has = |trigger: &Object, part: &str| {
            installed(trigger).is_some_and(|found| found.definition.contains(&normalized(part)))
        };
        let needed = self.needed();
        let least = triggers_for(&|column| needed.contains(&*column.name));
        let is_recorded = |column: &Column| has(&least[0], &dialect.image_entry("NEW", column));
        // Another release's mapping may need what is recorded already.
        let mut recorded = needed.clone();
        recorded
            .extend(self.table.columns.iter().filter(|own| is_recorded(own)).map(|own| &*own.name));
        let possible = self.possible_lookups();
        for column in possible.iter().flat_map(|lookup| &lookup.columns) {
            if recorded.len() < MAX_RECORDED {
                recorded.insert(&column.name);
            }
        }
        let wanted = triggers_for(&|column| recorded.contains(&*column.name));
        let lookups = Vec::from_iter(
            possible.iter().filter(|own| own.columns.iter().all(is_recorded)).cloned(),
        );
        let is_exact = |trigger: &Object| {
            installed(trigger)
                .is_some_and(|found| found.definition == normalized(&trigger.definition))
        };
        let will_do = |trigger: &Object| {
            installed(trigger).is_some() && trigger.essentials.iter().all(|part| has(trigger, part))
        };
        let versions =
            Vec::from_iter(wanted.iter().map(|own| installed(own).map(|found| &found.version)));
        let columns = Vec::from_iter(
            self.table.columns.iter().map(|own| [&own.name, &own.type_name, &own.version]),
        );
        let Table { identity, visibility, has_row_security, .. } = &self.table;
        let tags = Vec::from_iter(lookups.iter().map(Lookup::tag));
        let all = serde_json::json!([
            identity,
            visibility.is_some(),
            has_row_security,
            versions,
            columns,
            tags
        ]);
        self.fingerprint = number_of(&all.to_string());
        let triggers = if wanted.iter().all(is_exact) {
            Triggers::Exact
        } else if least.iter().all(will_do) {
            Triggers::Outdated
        } else {
            Triggers::Missing
        };
        self.triggers = triggers;
        self.lookups = lookups;
        self.wanted = wanted;
    }

    pub fn add_names(&self, change: &Change, names: &mut Names) {
        let images = change.images();
        let changed = change.changed.as_deref().filter(|_| self.triggers == Triggers::Exact);
        let is_ignored = |tag: &str| self.ignored.iter().any(|ignored| ignored == tag);
        if images.len() == 1 && changed.is_some_and(|tags| tags.split_whitespace().all(is_ignored))
        {
            return;
        }
        for image in &images {
            self.templates.iter().for_each(|template| template.add_names(image, names));
        }
        if self.is_for_statements {
            self.add_statement_names(&images, changed, names);
        }
    }

    fn add_statement_names(&self, images: &[Image<'_>], changed: Option<&str>, names: &mut Names) {
        names.keys.push(self.names.any());
        match changed {
            Some(tags) => {
                names.keys.extend(tags.split_whitespace().map(|tag| self.names.column(tag)))
            }
            None => names.keys.push(self.names.rows()),
        }
        for lookup in &self.lookups {
            names.keys.extend(images.iter().filter_map(|image| self.names.of_image(lookup, image)));
        }
    }

    /// Names every key of its templates.
    pub fn add_all(&self, names: &mut Names) {
        self.templates.iter().for_each(|template| template.add_all(names));
    }
}
