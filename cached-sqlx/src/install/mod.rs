//! Works out what the database lacks, and puts it there.

mod installer;
mod upgrade;

use std::time::Duration;

pub(crate) use upgrade::has_old_triggers;

use crate::catalog;
use crate::connection::{Connection, Pool};
use crate::dialect::{Dialect, LOG, Object};
use crate::error::Error;
use crate::followed::{Followed, Triggers};
use crate::mapping::Mapping;
use crate::plan::{Plan, log_schema, trigger_stem};
use installer::{Installer, Step};

/// With nothing to do it takes no lock, and writes nothing.
pub(crate) async fn install(mapping: &Mapping, pool: &dyn Pool) -> Result<(), Error> {
    if missing(&mut pool.borrow().await?, mapping).await?.is_empty() {
        return Ok(());
    }
    let mut installer = Installer::begin(pool).await?;
    for step in missing(&mut installer.db, mapping).await? {
        installer.run(&step).await?;
    }
    installer.finish().await
}

/// Only removes the triggers of release 0.2 that nobody follows.
pub(crate) async fn retire(mapping: &Mapping, pool: &dyn Pool) -> Result<(), Error> {
    let mut installer = Installer::begin(pool).await?;
    let db = &mut installer.db;
    let schema = catalog::read(db, mapping).await?;
    for step in upgrade::retirement(db, &schema, &mapping.name, mapping.retire_after).await? {
        installer.run(&step).await?;
    }
    installer.finish().await
}

pub(crate) async fn uninstall(mapping: &Mapping, pool: &dyn Pool) -> Result<(), Error> {
    let mut installer = Installer::begin(pool).await?;
    let db = &mut installer.db;
    let schema = catalog::read(db, mapping).await?;
    let stem = trigger_stem(mapping, db.dialect, &log_schema(&schema, mapping));
    let mut steps = Step::dropping(db.dialect, &schema, &stem);
    steps.extend(upgrade::retirement(db, &schema, &mapping.name, Duration::ZERO).await?);
    for step in steps {
        installer.run(&step).await?;
    }
    installer.finish().await
}

/// All that a first installation runs.
pub(crate) async fn script(mapping: &Mapping, pool: &dyn Pool) -> Result<String, Error> {
    let plan = Plan::read(&mut pool.borrow().await?, mapping).await?;
    let log = plan.dialect.log_objects(&plan.log_schema);
    let mut steps = Vec::from_iter(log.iter().map(creating));
    steps.extend(first_row(plan.dialect));
    steps.extend(plan.installable().flat_map(|table| replacing_triggers(&plan, table)));
    // MySQL's client would split a trigger at its semicolons, and takes this comment as a delimiter.
    let end = if plan.dialect == Dialect::MySql { ";#end\n" } else { ";\n" };
    let statements = steps.iter().flat_map(|step| &step.statements);
    Ok(statements.flat_map(|statement| [statement.trim(), end]).collect())
}

async fn missing(db: &mut Connection, mapping: &Mapping) -> Result<Vec<Step>, Error> {
    let plan = Plan::read(db, mapping).await?;
    let mut log = plan.missing_log_objects();
    let mut tables =
        Vec::from_iter(plan.installable().filter(|own| own.triggers != Triggers::Exact));
    // On MySQL all runs as one account, so that one call shows whether that is still there.
    let has_other_definer = plan.schema.installed.values().any(|found| found.has_other_definer);
    let has_work = !log.is_empty() || !tables.is_empty();
    if plan.has_lost_its_definer || (has_work && has_other_definer) {
        log = plan.dialect.log_objects(&plan.log_schema);
        tables = plan.installable().collect();
    }
    let mut steps = Vec::from_iter(log.iter().map(creating));
    if let Some(step) = first_row(plan.dialect) {
        let is_new = plan.schema.installed(&plan.log_schema, LOG).is_none();
        if is_new || !db.first(&format!("SELECT '' FROM {LOG} LIMIT 1")).await?.has(0) {
            steps.push(step);
        }
    }
    steps.extend(tables.into_iter().flat_map(|table| replacing_triggers(&plan, table)));
    if plan.dialect == Dialect::Postgres {
        steps.extend(upgrade::closing(&plan.schema));
    }
    steps.extend(upgrade::retirement(db, &plan.schema, &mapping.name, mapping.retire_after).await?);
    Ok(steps)
}

fn creating(object: &Object) -> Step {
    Step::new(object.create.clone())
}

/// A cursor of ids needs a row to rest on.
fn first_row(dialect: Dialect) -> Option<Step> {
    let statements = vec![format!("INSERT INTO {LOG} (source) VALUES (0)")];
    (dialect != Dialect::Postgres).then(|| Step::new(statements))
}

fn replacing_triggers(plan: &Plan, table: &Followed) -> Vec<Step> {
    let mut steps = Vec::new();
    // Some may be for a foreign key that is gone.
    if plan.dialect == Dialect::MySql {
        steps = Step::dropping(plan.dialect, &plan.schema, &table.stem);
        steps.retain(|step| !table.wanted.iter().any(|own| own.create[..1] == step.statements));
    }
    for triggers in table.wanted.chunk_by(|a, b| a.place == b.place) {
        let statements = triggers.iter().flat_map(|trigger| trigger.create.clone()).collect();
        steps.push(Step { table: Some(triggers[0].place.clone()), statements });
    }
    steps
}
