//! Templates, and the keys that they give for a changed row.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use cached_runtime::Key;
use cached_runtime::feed::KeyTemplate;

use crate::change::{Image, Names};
use crate::kind::Kind;
use crate::schema::Column;

/// The values of a template's columns, before or after a change.
pub struct Row<'a> {
    values: Vec<(&'a str, Option<String>)>,
}

impl Row<'_> {
    /// The value as a key would show it before escaping, such as `42`, `true` or `2024-02-29`.
    /// `None` for `NULL`.
    ///
    /// # Panics
    /// If no template of the table names `column`. The follower then invalidates by prefix.
    pub fn get(&self, column: &str) -> Option<&str> {
        let found = self.values.iter().find(|(name, _)| *name == column);
        found.expect("no template names this column").1.as_deref()
    }
}

pub(crate) type Compute = Arc<dyn Fn(&Row<'_>) -> Key + Send + Sync>;

/// As the user has given it.
#[derive(Clone)]
pub(crate) struct Template {
    pub text: String,
    pub compute: Option<Compute>,
}

/// A template whose placeholders are known to be columns.
pub(crate) struct BoundTemplate {
    pub key: KeyTemplate,
    pub compute: Option<Compute>,
    /// One for each placeholder. A closure gets those of all the table's templates.
    pub columns: Vec<(Column, Kind)>,
}

impl BoundTemplate {
    pub fn add_names(&self, image: &Image<'_>, names: &mut Names) {
        let values = self.columns.iter().map(|(column, _)| image.value(column));
        let Some(values) = values.collect::<Option<Vec<_>>>() else { return self.add_all(names) };
        let usual = self.columns.iter().zip(&values).map(|((column, kind), value)| {
            (&*column.name, value.as_deref().map(|value| kind.usual(value)))
        });
        let row = Row { values: usual.collect() };
        if let Some(compute) = &self.compute {
            match catch_unwind(AssertUnwindSafe(|| compute(&row))) {
                Ok(key) => names.keys.push(key),
                Err(_) => self.add_all(names),
            }
            return;
        }
        let usual = Vec::from_iter(row.values.into_iter().map(|(_, value)| value));
        names.keys.push(self.key.fill(&usual));
        for spelling in self.spellings(&values).iter().filter(|spelling| **spelling != usual) {
            names.keys.push(self.key.fill(spelling));
        }
    }

    /// Each combination of the values' canonical texts.
    fn spellings(&self, values: &[Option<String>]) -> Vec<Vec<Option<String>>> {
        let mut all = vec![Vec::new()];
        for ((_, kind), value) in self.columns.iter().zip(values) {
            let texts = match value {
                Some(value) => kind.spellings(value).into_iter().map(Some).collect(),
                None => vec![None],
            };
            let extend = |start: &Vec<Option<String>>| {
                Vec::from_iter(
                    texts.iter().map(|text| [start, std::slice::from_ref(text)].concat()),
                )
            };
            all = all.iter().flat_map(extend).collect();
        }
        all
    }

    /// Names every key that it could give.
    pub fn add_all(&self, names: &mut Names) {
        if self.key.placeholders().next().is_some() {
            names.prefixes.push(self.key.stem().into());
        } else {
            names.keys.push(self.key.stem().into());
        }
    }

    /// The canonical form of a reader's `name`, if it fits this template. The error has a column
    /// whose values cannot be spelled as `name` does.
    pub fn canonical(&self, name: &str) -> Option<Result<Key, &Column>> {
        if self.compute.is_some() {
            return None;
        }
        let mut values = self.key.values(name)?;
        for ((column, kind), value) in self.columns.iter().zip(&mut values) {
            if let Some(text) = value {
                let Some(canonical) = kind.canonical(text) else { return Some(Err(column)) };
                *text = canonical;
            }
        }
        Some(Ok(self.key.fill(&values)))
    }
}
