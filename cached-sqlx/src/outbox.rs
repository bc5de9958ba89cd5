//! The builder that users hold.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use cached_runtime::{Cache, Key};
use sqlx::Pool;

use crate::connection::Database;
use crate::dialect::Truncation;
use crate::error::Error;
use crate::follower::Follower;
use crate::install;
use crate::mapping::Mapping;
use crate::template::{Row, Template};
use crate::watch::Watched;

/// Says which tables' changes invalidate a cache: for readers that learn what they depend on from
/// their SQL, or by key templates.
#[derive(Clone)]
#[must_use]
pub struct Outbox(Mapping);

impl Default for Outbox {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Outbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox")
            .field("name", &self.0.name)
            .field("tables", &self.0.tables.keys())
            .finish()
    }
}

impl Outbox {
    /// With no tables.
    pub fn new() -> Self {
        Self::named("")
    }

    /// An outbox with triggers of its own, so that another service's `uninstall` leaves them alone.
    /// All instances of a service share one name.
    pub fn named(name: impl Into<String>) -> Self {
        Self(Mapping::named(name.into()))
    }

    /// Lets statements on a [`Watched`] pool depend on any table in the search path. `install` leaves
    /// out those that cannot have triggers, and on PostgreSQL those of other roles.
    pub fn all_tables(mut self) -> Self {
        self.0.watches_all_tables = true;
        self
    }

    /// The same for these tables. A reader of any other is not cached.
    pub fn tables<T: Into<String>>(mut self, tables: impl IntoIterator<Item = T>) -> Self {
        for table in tables {
            self.0.tables.entry(table.into()).or_default().is_watched = true;
        }
        self
    }

    /// A change of a row invalidates these templates, whose placeholders are its columns, with the
    /// old values and with the new. One with no placeholder is invalidated by every change.
    pub fn table<T: Into<String>>(
        mut self,
        table: impl Into<String>,
        templates: impl IntoIterator<Item = T>,
    ) -> Self {
        let templates =
            templates.into_iter().map(|text| Template { text: text.into(), compute: None });
        self.0.tables.entry(table.into()).or_default().templates.extend(templates);
        self
    }

    /// Like [`table`](Self::table), for a key that `compute` makes from the template's columns.
    /// The key must start as the template does.
    ///
    /// ```
    /// # use cached_runtime::{hashed, key};
    /// let outbox = cached_sqlx::Outbox::new().computed("session", "session:<token>", |row| {
    ///     let token = row.get("token").map(hashed);
    ///     key!("session:<token>")
    /// });
    /// ```
    pub fn computed(
        mut self,
        table: impl Into<String>,
        template: impl Into<String>,
        compute: impl Fn(&Row<'_>) -> Key + Send + Sync + 'static,
    ) -> Self {
        let template = Template { text: template.into(), compute: Some(Arc::new(compute)) };
        self.0.tables.entry(table.into()).or_default().templates.push(template);
        self
    }

    /// An update that changes only these columns, such as a counter of downloads, invalidates nothing.
    pub fn ignore<T: Into<String>>(
        mut self,
        table: impl Into<String>,
        columns: impl IntoIterator<Item = T>,
    ) -> Self {
        let columns = columns.into_iter().map(Into::into);
        self.0.tables.entry(table.into()).or_default().ignored.extend(columns);
        self
    }

    /// Each invalidation is made again after this long, for a read replica that lags. Zero turns
    /// that off. Default: one second. At most an hour.
    pub fn again_after(mut self, time: Duration) -> Self {
        self.0.again_after = time.min(Duration::from_secs(3600));
        self
    }

    /// How often the log is read. Default: 20 ms. From 1 ms to 5 seconds.
    pub fn poll_every(mut self, time: Duration) -> Self {
        self.0.poll_every = time.clamp(Duration::from_millis(1), Duration::from_secs(5));
        self
    }

    /// How long the triggers of release 0.2 may go unfollowed before they are removed. Default: ten minutes.
    pub fn retire_after(mut self, time: Duration) -> Self {
        self.0.retire_after = time.min(Duration::from_secs(1 << 40));
        self
    }

    /// On MySQL, does without the `PROCESS` privilege. A `TRUNCATE` may then invalidate nothing.
    pub fn never_truncated(mut self) -> Self {
        self.0.truncation = Truncation::Never;
        self
    }

    /// Creates the log and the triggers, or whatever of them is missing or out of date. Several
    /// instances may call it at once. It gives way to other sessions, and tries again.
    ///
    /// # Errors
    /// If the mapping does not fit the schema, a table stays in use for a minute, or the database fails.
    pub async fn install<DB: Database>(&self, pool: &Pool<DB>) -> Result<(), Error> {
        install::install(&self.0, pool).await
    }

    /// The statements of a first [`install`](Self::install), for a migration. `pool` is only read.
    ///
    /// # Errors
    /// If the mapping does not fit the schema, or the database fails.
    pub async fn sql<DB: Database>(&self, pool: &Pool<DB>) -> Result<String, Error> {
        install::script(&self.0, pool).await
    }

    /// Removes this outbox's triggers from every table. The log stays, since others may use it.
    ///
    /// # Errors
    /// If a table stays in use for a minute, or the database fails.
    pub async fn uninstall<DB: Database>(&self, pool: &Pool<DB>) -> Result<(), Error> {
        install::uninstall(&self.0, pool).await
    }

    /// Starts turning the recorded changes into invalidations. It opens one connection beside those of `pool`.
    ///
    /// # Errors
    /// If the triggers are missing or do not match, if a template cannot give its reader's keys, or
    /// if the database fails.
    pub async fn follow<DB: Database>(
        &self,
        cache: &Cache,
        pool: Pool<DB>,
    ) -> Result<Follower<DB>, Error> {
        Follower::start(self.0.clone(), cache, pool).await
    }

    /// Like [`follow`](Self::follow), and gives the pool to run queries on.
    ///
    /// # Errors
    /// As `follow`, or if no table is watched.
    pub async fn watch<DB: Database>(
        &self,
        cache: &Cache,
        pool: Pool<DB>,
    ) -> Result<Watched<DB>, Error> {
        Watched::start(self.0.clone(), cache, pool).await
    }

    /// [`watch`](Self::watch) for SeaORM. Give `install` its pool, as from `get_postgres_connection_pool`.
    ///
    /// # Errors
    /// As `watch`.
    #[cfg(feature = "sea-orm")]
    pub async fn watch_orm(
        &self,
        cache: &Cache,
        db: sea_orm::DatabaseConnection,
    ) -> Result<crate::watch::WatchedOrm, Error> {
        crate::watch::WatchedOrm::start(self.0.clone(), cache, db).await
    }
}
