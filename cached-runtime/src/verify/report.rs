//! What is known of a hit that was outdated.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use crate::l1::Level;

/// A hit that differed from its loader's value, with no invalidation to explain it. It never has
/// the value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct OutdatedHit {
    /// The function's key template.
    pub template: &'static str,
    /// The function's name.
    pub function: &'static str,
    /// Its source file.
    pub file: &'static str,
    /// The line of its attribute.
    pub line: u32,
    /// The rendered key.
    pub key: String,
    /// Where the entry was found.
    pub level: Level,
    /// How long it had been there, if the entry says.
    pub age: Option<Duration>,
    /// The names that it depends on. Invalidating one of them, or the key, would have dropped it.
    pub dependencies: Vec<String>,
    /// The path of the first field that differs, such as `lines[2].price`. `None` if the value
    /// differs as a whole, or is not `Serialize`.
    pub field: Option<String>,
    /// Whether the loader has returned an error, as for a row that has gone.
    pub has_failed: bool,
    /// Whether a second load on this instance has agreed with the first. Until then, the value
    /// may be one that changes by itself.
    pub is_confirmed: bool,
}

impl fmt::Display for OutdatedHit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { function, file, line, key, .. } = self;
        write!(f, "`{function}` ({file}:{line}) is outdated for \"{key}\"")?;
        self.field.iter().try_for_each(|field| write!(f, ", in `{field}`"))?;
        if self.has_failed {
            write!(f, ", whose loader now fails")?;
        }
        if !self.is_confirmed {
            write!(f, " (unconfirmed)")?;
        }
        match &self.dependencies[..] {
            [] => Ok(()),
            names => write!(f, "; it depends on {names:?}"),
        }
    }
}
