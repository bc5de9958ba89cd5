//! What the user has asked an outbox for.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::dialect::Truncation;
use crate::schema::number_of;
use crate::template::Template;

#[derive(Clone)]
pub(crate) struct Mapping {
    pub name: String,
    pub tables: BTreeMap<String, TableMapping>,
    pub watches_all_tables: bool,
    pub truncation: Truncation,
    pub retire_after: Duration,
    pub again_after: Duration,
    pub poll_every: Duration,
}

#[derive(Clone, Default)]
pub(crate) struct TableMapping {
    pub templates: Vec<Template>,
    pub ignored: BTreeSet<String>,
    pub is_watched: bool,
}

impl Mapping {
    pub fn named(name: String) -> Self {
        Self {
            name,
            tables: BTreeMap::new(),
            watches_all_tables: false,
            truncation: Truncation::Watched,
            retire_after: Duration::from_secs(600),
            again_after: Duration::from_secs(1),
            poll_every: Duration::from_millis(20),
        }
    }

    /// Followers share their progress only if they turn each change into the same names.
    pub fn id(&self) -> u64 {
        let describe = |(name, table): (&String, &TableMapping)| {
            let templates = table.templates.iter().map(|own| (&own.text, own.compute.is_some()));
            serde_json::json!([
                name,
                BTreeSet::from_iter(templates),
                table.ignored,
                table.is_watched
            ])
        };
        let tables = Vec::from_iter(self.tables.iter().map(describe));
        number_of(&serde_json::json!([self.name, tables, self.watches_all_tables]).to_string())
    }

    /// Whether readers learn their dependencies from their statements.
    pub fn is_watching(&self) -> bool {
        self.watches_all_tables || self.tables.values().any(|table| table.is_watched)
    }

    /// The schemas that its tables' names may mean.
    pub fn schemas(&self) -> Vec<&str> {
        self.tables.keys().filter_map(|name| Some(name.split_once('.')?.0)).collect()
    }
}
