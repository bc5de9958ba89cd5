//! Works out what a statement reads. A dependency that is too wide costs a load, and one that is
//! too narrow is a wrong answer, so any doubt widens it.

mod conditions;
mod functions;
mod parsing;
mod scopes;
mod survey;

use std::ops::ControlFlow;

use sqlparser::ast::{Query, Visit};

pub(crate) use conditions::Operand;
pub(crate) use functions::means_the_clock;

use crate::followed::Followed;
use crate::plan::Plan;
use crate::schema::Table;
use scopes::Scopes;
use survey::Survey;

const MAX_VIEW_DEPTH: usize = 16;

/// What a statement may change.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effect {
    None,
    Rows,
    Schema,
}

pub(crate) struct Analysis {
    pub effect: Effect,
    /// The error says why that cannot be known, and what to do.
    pub reads: Result<Reads, String>,
}

#[derive(Default)]
pub(crate) struct Reads {
    pub tables: Vec<TableUse>,
    /// Their numbers.
    pub views: Vec<u64>,
    /// Whether it may take an argument such as `now` for a time.
    pub converts_text: bool,
}

/// One place where a statement reads a table.
pub(crate) struct TableUse {
    pub source: u64,
    /// The table's lookups that cover every row that matters, the best first: each one's place,
    /// and what each of its columns must equal one of.
    pub lookups: Vec<(usize, Vec<Vec<Operand>>)>,
    /// The tags of the columns that it names, or `None` if any may matter.
    pub columns: Option<Vec<String>>,
}

fn starts_with_any(mut sql: &str, words: &[&str]) -> bool {
    loop {
        sql = sql.trim_start();
        let after_block = sql.strip_prefix("/*").and_then(|rest| rest.split_once("*/"));
        let after_line = sql.strip_prefix("--").and_then(|rest| rest.split_once('\n'));
        let Some((_, rest)) = after_block.or(after_line) else { break };
        sql = rest;
    }
    let first = sql.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default();
    words.iter().any(|word| first.eq_ignore_ascii_case(word))
}

/// Such a statement needs no parsing.
pub(crate) fn is_plain_write(sql: &str) -> bool {
    starts_with_any(sql, &["insert", "update", "delete", "replace", "merge"])
        && !sql.trim_end().trim_end_matches(';').contains(';')
}

/// Whether it may give the tables' names another meaning on its connection.
pub(crate) fn changes_the_search_path(sql: &str) -> bool {
    sql.to_lowercase().split(';').any(|statement| {
        let is_set = starts_with_any(statement, &["set"]) && !statement.contains("local");
        let is_about_it = statement.contains("search_path") || statement.contains("schema");
        starts_with_any(statement, &["use"])
            || ((is_set || statement.contains("set_config")) && is_about_it)
    })
}

pub(crate) const WRITES: &str =
    "its statement writes or locks; do that outside the cached function";

pub(crate) fn analyse(plan: &Plan, sql: &str) -> Analysis {
    let query = match parsing::query(plan.dialect, sql) {
        Ok(query) => query,
        Err(cause) => return Analysis { effect: Effect::Schema, reads: Err(cause) },
    };
    let mut reads = Reads::default();
    let mut effect = Effect::None;
    let outcome = add_query(plan, &query, 0, &mut reads, &mut effect);
    Analysis { effect, reads: outcome.map(|()| reads) }
}

fn add_query(
    plan: &Plan,
    query: &Query,
    depth: usize,
    reads: &mut Reads,
    effect: &mut Effect,
) -> Result<(), String> {
    let survey = Survey::of(plan, query, parsing::words(plan.dialect, query)?);
    reads.converts_text |= survey.converts_text;
    *effect = survey.effect.max(*effect);
    if let Some(cause) = survey.cause {
        return Err(cause);
    }
    let mut scopes = Scopes::new(plan, &survey);
    if let ControlFlow::Break(cause) = query.visit(&mut scopes) {
        return Err(cause);
    }
    if scopes.relations != survey.relations {
        return Err(parsing::not_understood("a table stands in an unusual place"));
    }
    reads.tables.extend(scopes.tables);
    for view in scopes.views {
        let source = plan.source_of(view);
        if depth >= MAX_VIEW_DEPTH {
            return Err(parsing::not_understood("its views are nested too deeply"));
        }
        if !reads.views.contains(&source) {
            reads.views.push(source);
            let definition = parsing::view(plan.dialect, view)?;
            add_query(plan, &definition, depth + 1, reads, effect)?;
        }
    }
    Ok(())
}

/// The error says why the changes of `table` are not seen.
fn watched<'a>(plan: &'a Plan, table: &'a Table) -> Result<&'a Followed, String> {
    let name = table.shown();
    let root = table.root.as_ref().and_then(|root| plan.schema.table(root)).unwrap_or(table);
    if let Some(cause) = root.obstacle.as_ref() {
        return Err(format!("\"{name}\" cannot be watched: {cause}"));
    }
    if table.has_row_security || root.has_row_security {
        return Err(format!(
            "\"{name}\" has row-level security, so sessions see different rows; read it through the plain pool, \
             with the viewer in the key and a template"
        ));
    }
    let found = plan.tables.get(&plan.source_of(root)).filter(|followed| followed.is_watched());
    found.ok_or_else(|| {
        format!("\"{name}\" has no triggers; add it to the outbox, and run `install`")
    })
}
