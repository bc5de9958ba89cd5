//! Removes what release 0.2 has installed, once its followers have stopped.
//!
//! Until then they take their own rows, from their own triggers. A new follower starts by
//! invalidating all that it covers, so the rows that they leave behind are not needed.

use std::time::Duration;

use super::installer::Step;
use crate::connection::Connection;
use crate::dialect::{Dialect, only};
use crate::error::Error;
use crate::schema::{Schema, number_of};

const MAPPINGS: &str = "cached_outbox_mappings";

/// Tells a follower of 0.2 that comes back that it has missed writes.
const INCOMPLETE: u8 = 1;

fn is_old_trigger(name: &str) -> bool {
    name.strip_prefix("cached_").is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

pub(crate) fn has_old_triggers(schema: &Schema) -> bool {
    schema.installed.keys().any(|(_, name)| is_old_trigger(name))
}

/// For the mappings of the outbox `name` that nobody has followed for `idle`.
pub(super) async fn retirement(
    db: &mut Connection,
    schema: &Schema,
    name: &str,
    idle: Duration,
) -> Result<Vec<Step>, Error> {
    if !has_old_triggers(schema) {
        return Ok(Vec::new());
    }
    let dialect = db.dialect;
    // Without their table they fail every write.
    if !schema.tables.iter().any(|table| table.shown() == MAPPINGS) {
        let stems = (0..10).map(|digit| format!("cached_{digit}"));
        return Ok(stems.flat_map(|stem| Step::dropping(dialect, schema, &stem)).collect());
    }
    let text = if dialect == Dialect::MySql { "CHAR" } else { "TEXT" };
    let idle_ones = format!(
        "SELECT CAST(id AS {text}) FROM {MAPPINGS} WHERE outbox = {} AND seen <= {} - {}",
        number_of(name),
        dialect.now(),
        idle.as_millis()
    );
    let mut steps = Vec::new();
    for row in db.rows(&idle_ones).await? {
        let id = row.number(0);
        let drops = Step::dropping(dialect, schema, &format!("cached_{id}_"));
        if drops.is_empty() {
            continue;
        }
        let own = |statement| Step::new(vec![statement]);
        steps.push(own(format!(
            "UPDATE {MAPPINGS} SET state = {INCOMPLETE}, namespace = NULL WHERE id = {id}"
        )));
        steps.extend(drops);
        // The timeout is for tables that others use.
        let no_timeout =
            if dialect == Dialect::Postgres { "SET LOCAL statement_timeout = 0; " } else { "" };
        steps.push(own(format!("{no_timeout}DELETE FROM cached_outbox WHERE mapping = {id}")));
    }
    Ok(steps)
}

/// On PostgreSQL, every role may run its functions.
pub(super) fn closing(schema: &Schema) -> Vec<Step> {
    let open = schema.installed.iter().filter(|((place, name), found)| {
        is_old_trigger(name) && schema.table(place).is_none() && !found.definition.is_empty()
    });
    let step = |(place, name): &(String, String)| Step::new(only::close_functions(place, name));
    open.map(|(key, _)| step(key)).collect()
}
