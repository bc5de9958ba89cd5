//! One table of a mapping: its triggers, and what its changes invalidate.

use std::collections::BTreeSet;

use crate::change::{Change, Names};
use crate::dialect::{Dialect, Object, Recording, normalized};
use crate::schema::{Column, Schema, Table, number_of};
use crate::template::BoundTemplate;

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
    pub triggers: Triggers,
    /// The triggers that `install` would leave it with.
    pub wanted: Vec<Object>,
    /// If it changes, so may any row have.
    pub fingerprint: u64,
}

impl Followed {
    /// `outbox_stem` is how the names of all the outbox's triggers start.
    pub fn new(table: &Table, outbox_stem: &str) -> Self {
        let stem = format!("{outbox_stem}{:016x}", number_of(&table.sql));
        Self {
            table: table.clone(),
            source: number_of(&stem),
            stem,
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
        // Another release's mapping may need what is recorded already.
        let wanted = triggers_for(&|column| {
            needed.contains(&*column.name) || has(&least[0], &dialect.image_entry("NEW", column))
        });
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
        self.fingerprint =
            number_of(&serde_json::json!([self.table.identity, versions, columns]).to_string());
        self.triggers = if wanted.iter().all(is_exact) {
            Triggers::Exact
        } else if least.iter().all(will_do) {
            Triggers::Outdated
        } else {
            Triggers::Missing
        };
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
    }

    /// Names everything that any change of it could.
    pub fn add_all(&self, names: &mut Names) {
        self.templates.iter().for_each(|template| template.add_all(names));
    }
}
