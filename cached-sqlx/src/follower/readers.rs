//! Sees to it that a reader's names are ones that the templates can give.

use std::sync::{Once, Weak};

use cached_runtime::Key;
use cached_runtime::feed::{Coverage, Unreachable};
use futures_util::future::BoxFuture;

use super::engine::{Depth, Engine, SharedPlan};
use crate::error::Error;
use crate::plan::Plan;

/// Refuses a template whose reader computes its key in a way that the database does not.
pub(super) fn check(plan: &Plan) -> Result<(), Error> {
    // Canonical texts make up for these.
    let harmless = ["to_string", "to_ascii_", "to_lowercase", "to_uppercase", "trim"];
    for template in plan.templates().filter(|template| template.compute.is_none()) {
        if let Some(mismatch) = template.key.mismatch(&harmless) {
            return Err(Error::Mapping(format!(
                "the outbox's \"{}\" would not invalidate {mismatch}; make the same key with `computed`",
                template.key
            )));
        }
    }
    Ok(())
}

pub(super) fn unmatched(plan: &Plan) -> Vec<String> {
    let report = |key: &cached_runtime::feed::KeyTemplate| {
        Some(format!(
            "the outbox names \"{key}\", which no cached function uses; {}",
            key.advice()?
        ))
    };
    plan.templates().filter_map(|template| report(&template.key)).collect()
}

pub(super) struct Covered {
    pub plan: SharedPlan,
    pub engine: Weak<Engine>,
    pub warning: Once,
}

impl Coverage for Covered {
    fn prefixes(&self) -> Vec<Key> {
        let names = self.plan.read().everything();
        [names.keys, names.prefixes].concat()
    }

    /// If it fails, the cache stops serving or the assertion finds what is outdated.
    fn catch_up(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            if let Some(engine) = self.engine.upgrade() {
                let _ = engine.read_up_to_now(Depth::LogAndSchema).await;
            }
        })
    }

    fn aliases(&self, name: &str) -> Result<Vec<Key>, Unreachable> {
        let plan = self.plan.read();
        let mut aliases = Vec::new();
        let mut misfit = None;
        for template in plan.templates() {
            match template.canonical(name) {
                Some(Ok(canonical)) => aliases.push(canonical),
                Some(Err(column)) if !template.key.overlaps_another() => {
                    misfit = Some((template, column))
                }
                _ => {}
            }
        }
        let Some((template, column)) = misfit.filter(|_| aliases.is_empty()) else {
            return Ok(aliases);
        };
        self.warning.call_once(|| {
            tracing::warn!(
                "a call is not cached, because its key has no value of type \"{}\" for <{}> in \"{}\"; give the \
                 reader the column's own value with `with`, or make the reader's key with `computed`",
                column.type_name,
                column.name,
                template.key
            );
        });
        Err(Unreachable)
    }
}
