//! The values that a statement is given.

#[derive(Clone, Debug, PartialEq)]
pub enum Argument {
    Null,
    /// Also a boolean.
    Integer(i128),
    Text(String),
    /// Also a UUID.
    Bytes(Vec<u8>),
    /// Of a type that the user has defined on PostgreSQL. It is certain only if that is an enum.
    Label(String),
    List(Vec<Argument>),
    /// It cannot be read for certain, so a lookup by it depends on the whole table.
    Unknown,
}

impl Argument {
    /// As a key shows it.
    pub(crate) fn shown(&self) -> Option<String> {
        match self {
            Self::Integer(number) => Some(number.to_string()),
            Self::Text(text) => Some(text.clone()),
            Self::Bytes(bytes) => Some(uuid::Uuid::from_slice(bytes).ok()?.to_string()),
            _ => None,
        }
    }

    /// The items of an array, or of the JSON list that SQLite's `json_each` is given.
    pub(crate) fn items(&self) -> Vec<Self> {
        let item = |item: serde_json::Value| match item {
            serde_json::Value::Null => Self::Null,
            serde_json::Value::String(text) => Self::Text(text),
            other => other.as_i64().map_or(Self::Unknown, |number| Self::Integer(number.into())),
        };
        match self {
            Self::Null => Vec::new(),
            Self::List(items) => items.clone(),
            Self::Text(json) if let Ok(items) = serde_json::from_str::<Vec<_>>(json) => {
                items.into_iter().map(item).collect()
            }
            _ => vec![Self::Unknown],
        }
    }
}
