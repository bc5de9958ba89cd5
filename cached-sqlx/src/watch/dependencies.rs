//! From what a statement reads, and its arguments, to the names that its reader depends on.

use cached_runtime::Key;

use crate::argument::Argument;
use crate::followed::Followed;
use crate::lookup::{Lookup, comparable_argument};
use crate::statement::{Operand, TableUse};
use crate::usage::Scope;

/// The most values in one lookup, and the most for all entries of a batch together.
const MAX_VALUES: usize = 2_000;
const MAX_LINKS: usize = 20_000;

pub(super) struct Dependencies {
    pub scope: Scope,
    /// Those of every entry that is being loaded.
    pub shared: Vec<Key>,
    /// For a batch, one further name for each entry.
    pub own: Vec<Key>,
}

/// The entries that are being loaded.
pub(super) struct Entries {
    pub count: usize,
    /// The id of each, if a statement that is given just these can only have them from the batch.
    pub ids: Option<Vec<String>>,
}

pub(super) fn of(
    table: &Followed,
    read: &TableUse,
    arguments: &[Argument],
    entries: &Entries,
) -> Dependencies {
    let mut reason = "no condition fixes the value of an indexed column";
    for (at, operands) in &read.lookups {
        match by_rows(table, &table.lookups[*at], operands, arguments, entries) {
            Ok(dependencies) => return dependencies,
            Err(why) => reason = why,
        }
    }
    let shared = match &read.columns {
        Some(tags) => {
            tags.iter().map(|tag| table.names.column(tag)).chain([table.names.rows()]).collect()
        }
        None => vec![table.names.any()],
    };
    Dependencies { scope: Scope::Table(reason), shared, own: Vec::new() }
}

fn values(operands: &[Operand], arguments: &[Argument]) -> Vec<Argument> {
    let given = |at: &usize| arguments.get(*at).unwrap_or(&Argument::Unknown);
    let of_operand = |operand: &Operand| match operand {
        Operand::Literal(value) => vec![value.clone()],
        Operand::Parameter(at) => vec![given(at).clone()],
        Operand::Items(at) => given(at).items(),
        Operand::Label(inner) => match &values(std::slice::from_ref(inner), arguments)[..] {
            [Argument::Text(label) | Argument::Label(label)] => {
                vec![Argument::Label(label.clone())]
            }
            _ => vec![Argument::Unknown],
        },
    };
    operands.iter().flat_map(of_operand).filter(|value| *value != Argument::Null).collect()
}

fn by_rows(
    table: &Followed,
    lookup: &Lookup,
    operands: &[Vec<Operand>],
    arguments: &[Argument],
    entries: &Entries,
) -> Result<Dependencies, &'static str> {
    const TOO_MANY: &str = "it looks up too many values";
    let mut rows = vec![Vec::new()];
    let mut is_by_entry = false;
    for (column, operands) in lookup.columns.iter().zip(operands) {
        let values = values(operands, arguments);
        if rows.len() * values.len() > MAX_VALUES {
            return Err(TOO_MANY);
        }
        let is_given = !operands.iter().any(|operand| matches!(operand, Operand::Literal(_)));
        let shown = || values.iter().map(Argument::shown).collect::<Option<Vec<_>>>();
        is_by_entry |= is_given && entries.ids.is_some() && entries.ids == shown();
        let texts = values
            .iter()
            .map(|value| comparable_argument(column, value))
            .collect::<Option<Vec<_>>>();
        let texts = texts.ok_or("it is not certain which values equal the one that it looks up")?;
        let extend = |start: &Vec<String>| {
            Vec::from_iter(texts.iter().map(|text| [start, std::slice::from_ref(text)].concat()))
        };
        rows = rows.iter().flat_map(extend).collect();
    }
    let names = Vec::from_iter(rows.iter().map(|values| table.names.row(lookup, values)));
    let mut dependencies = Dependencies {
        scope: Scope::Rows(lookup.shown()),
        shared: vec![table.names.unknown_row(lookup)],
        own: Vec::new(),
    };
    if is_by_entry && names.len() == entries.count {
        dependencies.own = names;
    } else if names.len() * entries.count <= MAX_LINKS {
        dependencies.shared.extend(names);
    } else {
        return Err(TOO_MANY);
    }
    Ok(dependencies)
}
