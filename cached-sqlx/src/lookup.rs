//! The names on which a statement's reader depends, and which changes invalidate.
//!
//! A reader that looks rows up by an index depends on the values that it looks for. Any other
//! depends on the table's set of rows, and on the columns that it names.

use cached_runtime::Key;

use crate::argument::Argument;
use crate::change::Image;
use crate::kind::Kind;
use crate::schema::{Collation, Column};

/// No key that a template renders starts like this.
pub(crate) fn outbox_prefix(stem: &str) -> String {
    format!("%sql:{}:", stem.trim_start_matches("cached_log_").trim_end_matches('_'))
}

/// The names of one table or view.
#[derive(Clone)]
pub(crate) struct TableNames(String);

impl TableNames {
    pub fn new(outbox_stem: &str, source: u64) -> Self {
        Self(format!("{}{source:x}:", outbox_prefix(outbox_stem)))
    }

    pub fn prefix(&self) -> Key {
        Key::from(&self.0)
    }

    fn name(&self, rest: &str) -> Key {
        [&self.0, rest].concat().into()
    }

    /// Goes with every change.
    pub fn any(&self) -> Key {
        self.name("any")
    }

    /// Goes with an insert, a delete, or an update whose columns are not known.
    pub fn rows(&self) -> Key {
        self.name("rows")
    }

    pub fn column(&self, tag: &str) -> Key {
        self.name(tag)
    }

    /// Goes with a change of a row that may have any values in these columns.
    pub fn unknown_row(&self, lookup: &Lookup) -> Key {
        self.name(&format!("{}=?", lookup.tag))
    }

    /// Goes with a change of a row that has these values. They are hashed, since one may be a secret.
    pub fn row(&self, lookup: &Lookup, values: &[String]) -> Key {
        let hash = blake3::hash(values.join("\0").as_bytes()).to_hex();
        self.name(&format!("{}={}", lookup.tag, &hash[..16]))
    }

    /// `None` if a column is `NULL`, which nothing equals.
    pub fn of_image(&self, lookup: &Lookup, image: &Image<'_>) -> Option<Key> {
        let mut values = Vec::new();
        for column in &lookup.columns {
            let Some(recorded) = image.value(column) else { return Some(self.unknown_row(lookup)) };
            let Some(value) = comparable(column, &recorded?) else {
                return Some(self.unknown_row(lookup));
            };
            values.push(value);
        }
        Some(self.row(lookup, &values))
    }
}

/// Columns by which rows are looked up: a unique key, or the first of an index or a foreign key.
#[derive(Clone)]
pub(crate) struct Lookup {
    pub columns: Vec<Column>,
    tag: String,
}

impl Lookup {
    pub fn new(columns: Vec<Column>) -> Self {
        Self { tag: Vec::from_iter(columns.iter().map(|column| &*column.tag)).join("+"), columns }
    }

    pub fn tag(&self) -> &str {
        &self.tag
    }

    pub fn shown(&self) -> String {
        Vec::from_iter(self.columns.iter().map(|column| &*column.name)).join(", ")
    }
}

/// Whether it is certain when two of its values are equal.
pub(crate) fn is_comparable(column: &Column) -> bool {
    let is_exact = !matches!(column.kind, None | Some(Kind::Decimal | Kind::Time));
    is_exact && column.collation != Collation::Unknown
}

/// Whether values that a join finds equal have one comparable text.
pub(crate) fn compare_alike(a: &Column, b: &Column) -> bool {
    is_comparable(a) && a.kind == b.kind && a.collation == b.collation
}

/// A text that is the same for all values that the database finds equal. `None` if this one may
/// equal values with any text.
fn comparable(column: &Column, value: &str) -> Option<String> {
    let kind = column.kind?;
    if kind != Kind::Text {
        return Some(kind.canonical(value).unwrap_or_default());
    }
    let is_plain = value.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    if column.collation == Collation::Loose && !is_plain {
        return None;
    }
    // SQLite's `NOCASE` stops at a NUL.
    Some(value.split('\0').next()?.trim_end_matches(' ').to_ascii_lowercase())
}

/// The same for what a statement compares `column` with. `None` also if the database would convert
/// it in a way that is not known here.
pub(crate) fn comparable_argument(column: &Column, argument: &Argument) -> Option<String> {
    let text = match (column.kind?, argument) {
        (Kind::Integer | Kind::Boolean, Argument::Integer(number)) => number.to_string(),
        // MySQL compares these as floats, which are exact up to 15 digits.
        (Kind::Integer, Argument::Text(text)) if text.len() <= 15 => {
            text.parse::<i64>().ok()?.to_string()
        }
        (Kind::Text, Argument::Text(text)) => text.clone(),
        (Kind::Text, Argument::Label(label)) if column.type_name == "enum" => label.clone(),
        (Kind::Uuid, Argument::Text(text)) => {
            text.parse::<uuid::fmt::Hyphenated>().ok()?.to_string()
        }
        (Kind::Uuid, Argument::Bytes(_)) => argument.shown()?,
        (Kind::Bytes, Argument::Bytes(bytes)) => {
            bytes.iter().map(|byte| format!("{byte:02x}")).collect()
        }
        _ => return None,
    };
    comparable(column, &text)
}
