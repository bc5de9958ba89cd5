//! The crate's error.

use std::fmt;

/// Why a call has failed.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The mapping does not fit the schema, the triggers or the cache.
    #[error("{0}")]
    Mapping(String),
    /// The database has failed, or refused a statement.
    #[error(transparent)]
    Database(#[from] sqlx::Error),
}

/// The message itself, since `main` and `unwrap` print an error this way.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub(crate) fn timed_out(what: impl Into<String>) -> Error {
    sqlx::Error::Io(std::io::Error::new(std::io::ErrorKind::TimedOut, what.into())).into()
}
