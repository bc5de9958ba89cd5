//! One row of the log, and the names that changes invalidate.

use std::collections::HashMap;

use cached_runtime::Key;
use serde_json::Value;

use crate::schema::Column;

pub(crate) struct Change {
    pub position: u64,
    /// Its table's number, or zero for a row that the log has made itself.
    pub source: u64,
    /// For an update, the tags of the columns that it has changed.
    pub changed: Option<String>,
    /// A JSON list of the rows before and after.
    pub images: Option<String>,
}

/// The recorded values of a row, by their columns' tags.
#[derive(Default, PartialEq, serde::Deserialize)]
pub(crate) struct Image<'a>(#[serde(borrow)] HashMap<&'a str, Value>);

impl Change {
    /// If nothing is recorded, there is one with no values, which stands for any row.
    pub fn images(&self) -> Vec<Image<'_>> {
        let parsed = self.images.as_deref().and_then(|json| serde_json::from_str(json).ok());
        let mut images = parsed.unwrap_or_else(|| vec![Image::default()]);
        images.dedup();
        images
    }
}

impl Image<'_> {
    /// `None` if it is not recorded, and `Some(None)` for `NULL`.
    pub fn value(&self, column: &Column) -> Option<Option<String>> {
        Some(match self.0.get(&*column.tag)? {
            Value::Null => None,
            Value::String(text) => Some(text.clone()),
            other => Some(other.to_string()),
        })
    }
}

#[derive(Default)]
pub(crate) struct Names {
    pub keys: Vec<Key>,
    pub prefixes: Vec<Key>,
}

impl Names {
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.prefixes.is_empty()
    }
}
