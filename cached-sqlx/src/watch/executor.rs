//! Lets sqlx's queries run on a watched pool.

use std::fmt::Debug;
use std::sync::Arc;

use futures_util::future::{BoxFuture, ready};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use sqlx::error::BoxDynError;
use sqlx::{Arguments, Describe, Either, Execute, Executor, SqlStr};

use super::watcher::{Lesson, Watcher};
use super::{Watched, bound};
use crate::connection::Database;
use crate::statement::Effect;

type Step<DB> = Either<<DB as sqlx::Database>::QueryResult, <DB as sqlx::Database>::Row>;

/// A query that has been taken apart, to be looked at.
struct Parts<DB: Database> {
    sql: SqlStr,
    arguments: Result<Option<DB::Arguments>, BoxDynError>,
    is_persistent: bool,
}

impl<DB: Database> Execute<'_, DB> for Parts<DB> {
    fn sql(self) -> SqlStr {
        self.sql
    }

    fn statement(&self) -> Option<&DB::Statement> {
        None
    }

    fn take_arguments(&mut self) -> Result<Option<DB::Arguments>, BoxDynError> {
        std::mem::replace(&mut self.arguments, Ok(None))
    }

    fn persistent(&self) -> bool {
        self.is_persistent
    }
}

impl<DB: Database> Watched<DB>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
    DB::Arguments: Debug,
{
    fn examine<'q>(&self, mut query: impl Execute<'q, DB>) -> (Parts<DB>, Effect, Option<Lesson>) {
        let parts = Parts {
            arguments: query.take_arguments(),
            is_persistent: query.persistent(),
            sql: query.sql(),
        };
        let arguments = || match &parts.arguments {
            Ok(Some(all)) => bound::read(DB::DIALECT, &format!("{all:?}"), Arguments::len(all)),
            _ => Vec::new(),
        };
        let (effect, lesson) = self.watcher.examine(parts.sql.as_str(), arguments);
        (parts, effect, lesson)
    }

    /// A write settles before its stream ends, and before it gives an error.
    fn run<'e>(
        &self,
        parts: Parts<DB>,
        effect: Effect,
        lesson: Option<Lesson>,
    ) -> BoxStream<'e, sqlx::Result<Step<DB>>> {
        let mut steps = self.pool.fetch_many(parts);
        if let Some(lesson) = lesson {
            let watcher = self.watcher.clone();
            steps =
                async move { watcher.learn(lesson).map(|()| steps).await }.flatten_stream().boxed();
        }
        if effect == Effect::None {
            return steps;
        }
        let next = move |running: Option<(BoxStream<'e, _>, Arc<Watcher>)>| async move {
            let (mut steps, watcher) = running?;
            let step = steps.next().await;
            if let Some(Ok(step)) = step {
                return Some((Ok(step), Some((steps, watcher))));
            }
            // This frees the connection, which may be the pool's only one.
            drop(steps);
            watcher.settle(effect).await;
            Some((step?, None))
        };
        stream::unfold(Some((steps, self.watcher.clone())), next).fuse().boxed()
    }
}

impl<'p, DB: Database> Executor<'p> for &'_ Watched<DB>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
    DB::Arguments: Debug,
{
    type Database = DB;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, sqlx::Result<Step<DB>>>
    where
        E: 'q + Execute<'q, DB>,
    {
        let (parts, effect, lesson) = self.examine(query);
        let returns_rows =
            effect != Effect::None && parts.sql.as_str().to_lowercase().contains("returning");
        let steps = self.run(parts, effect, lesson);
        if !returns_rows {
            return steps;
        }
        // Its caller may take the first row, and read on.
        steps.collect::<Vec<_>>().map(stream::iter).flatten_stream().boxed()
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, sqlx::Result<Option<DB::Row>>>
    where
        E: 'q + Execute<'q, DB>,
    {
        let (parts, effect, lesson) = self.examine(query);
        // A driver may give the first row before the statement has committed.
        if effect != Effect::None {
            let keep_first =
                |first: Option<DB::Row>, step: Step<DB>| ready(Ok(first.or(step.right())));
            return self.run(parts, effect, lesson).try_fold(None, keep_first).boxed();
        }
        let row = self.pool.fetch_optional(parts);
        let Some(lesson) = lesson else { return row };
        let watcher = self.watcher.clone();
        Box::pin(async move {
            watcher.learn(lesson).await;
            row.await
        })
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        parameters: &'e [DB::TypeInfo],
    ) -> BoxFuture<'e, sqlx::Result<DB::Statement>>
    where
        'p: 'e,
    {
        self.pool.prepare_with(sql, parameters)
    }

    fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, sqlx::Result<Describe<DB>>> {
        self.pool.describe(sql)
    }
}
