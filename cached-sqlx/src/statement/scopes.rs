//! For each table in each `SELECT`, finds the columns whose values are restricted.
//!
//! A column is restricted to some values if the table's other rows could be deleted with no change to
//! the result. An equality in `WHERE`, or in an inner join, shows that for both of its sides. One in a
//! left join shows it only for the table on the right. Nothing is carried into a subquery in `FROM`, a
//! CTE or a view, which may have a limit or a window.

use std::collections::HashMap;
use std::ops::{ControlFlow, Range};

use sqlparser::ast::{
    Expr, Ident, JoinConstraint, JoinOperator, ObjectName, Select, SelectItem, TableFactor,
    TableWithJoins, Visitor,
};

use super::conditions::{Equality, Operand, equalities, unwrapped};
use super::survey::{Survey, alias_of, last_word, lower};
use super::{TableUse, watched};
use crate::dialect::Dialect;
use crate::followed::Followed;
use crate::lookup::compare_alike;
use crate::plan::Plan;
use crate::schema::{Column, Table};

/// No trigger tells when these change.
const HIDDEN_COLUMNS: [&str; 9] =
    ["rowid", "_rowid_", "_rowid", "oid", "row_start", "row_end", "xmin", "xmax", "ctid"];

/// One item of a `FROM`.
struct Source<'a> {
    alias: String,
    /// `None` for a subquery, a view, a CTE or a function.
    table: Option<&'a Followed>,
    /// Whether it may have other columns or rows than the table. It then depends on all of the table.
    is_disguised: bool,
    /// By the columns' names.
    restricted: HashMap<&'a str, Vec<Operand>>,
}

/// A join's condition, or the `WHERE`.
struct Clause<'e> {
    condition: Condition<'e>,
    /// The sources that it can name, and those that it restricts.
    visible: Range<usize>,
    restricts: Range<usize>,
}

#[derive(Clone, Copy)]
enum Condition<'e> {
    Where(&'e Expr),
    On(&'e Expr),
    Using(&'e [ObjectName]),
}

#[derive(Default)]
struct Scope<'a> {
    sources: Vec<Source<'a>>,
    /// The columns that `USING` merges. With `NATURAL`, any may be.
    merged: Vec<String>,
    is_natural: bool,
    has_right_join: bool,
}

/// A column of a source, in the scope at this depth.
#[derive(Clone, Copy)]
struct Place<'a> {
    depth: usize,
    source: usize,
    column: &'a Column,
}

enum Origin<'a> {
    Values(Vec<Operand>),
    Column(Place<'a>),
}

pub(super) struct Scopes<'a> {
    plan: &'a Plan,
    survey: &'a Survey<'a>,
    /// The innermost is last.
    stack: Vec<Scope<'a>>,
    pub relations: usize,
    pub tables: Vec<TableUse>,
    pub views: Vec<&'a Table>,
}

impl<'a> Scopes<'a> {
    pub fn new(plan: &'a Plan, survey: &'a Survey<'a>) -> Self {
        Self {
            plan,
            survey,
            stack: Vec::new(),
            relations: 0,
            tables: Vec::new(),
            views: Vec::new(),
        }
    }

    fn enter(&mut self, select: &Select) -> Result<(), String> {
        let mut scope = Scope::default();
        let mut clauses = Vec::new();
        for item in &select.from {
            self.add_joins(item, &mut scope, &mut clauses)?;
        }
        let all = 0..scope.sources.len();
        let filter = |expr| Clause {
            condition: Condition::Where(expr),
            visible: all.clone(),
            restricts: all.clone(),
        };
        clauses.extend(select.selection.as_ref().map(filter));
        self.stack.push(scope);
        self.restrict(&clauses);
        let has_wildcard =
            select.projection.iter().any(|item| matches!(item, SelectItem::Wildcard(_)));
        let scope = self.scope();
        let uses = scope
            .sources
            .iter()
            .filter_map(|source| self.table_use(source, has_wildcard || scope.is_natural));
        let uses = uses.collect::<Result<Vec<_>, _>>()?;
        self.tables.extend(uses);
        Ok(())
    }

    fn scope(&self) -> &Scope<'a> {
        &self.stack[self.stack.len() - 1]
    }

    fn add_joins<'e>(
        &mut self,
        item: &'e TableWithJoins,
        scope: &mut Scope<'a>,
        clauses: &mut Vec<Clause<'e>>,
    ) -> Result<(), String> {
        use JoinOperator::{
            CrossJoin, FullOuter, Inner, Join, Left, LeftOuter, Right, RightOuter, StraightJoin,
        };
        let first = scope.sources.len();
        self.add_source(&item.relation, scope, clauses)?;
        for join in &item.joins {
            let right = scope.sources.len();
            self.add_source(&join.relation, scope, clauses)?;
            let end = scope.sources.len();
            let (constraint, restricts) = match &join.join_operator {
                Join(on) | Inner(on) | CrossJoin(on) | StraightJoin(on) => (on, first..end),
                Left(on) | LeftOuter(on) => (on, right..end),
                Right(on) | RightOuter(on) | FullOuter(on) => {
                    scope.has_right_join = true;
                    (on, end..end)
                }
                _ => return Err(super::parsing::not_understood("it has an unusual join")),
            };
            let condition = match constraint {
                JoinConstraint::On(expr) => Condition::On(expr),
                JoinConstraint::Using(names) | JoinConstraint::UsingAlias(names, _) => {
                    scope.merged.extend(names.iter().map(last_word));
                    Condition::Using(names)
                }
                JoinConstraint::Natural | JoinConstraint::None => {
                    scope.is_natural |= *constraint == JoinConstraint::Natural;
                    continue;
                }
            };
            clauses.push(Clause { condition, visible: first..end, restricts });
        }
        Ok(())
    }

    fn add_source<'e>(
        &mut self,
        factor: &'e TableFactor,
        scope: &mut Scope<'a>,
        clauses: &mut Vec<Clause<'e>>,
    ) -> Result<(), String> {
        let mut source = Source {
            alias: alias_of(factor),
            table: None,
            is_disguised: false,
            restricted: HashMap::new(),
        };
        match factor {
            TableFactor::NestedJoin { table_with_joins, .. } => {
                return self.add_joins(table_with_joins, scope, clauses);
            }
            TableFactor::Table { args: Some(_), .. } => self.relations += 1,
            TableFactor::Table { name, alias, partitions, .. } => {
                self.relations += 1;
                let may_be_cte = name.0.len() == 1 && self.survey.ctes.contains(&last_word(name));
                source.is_disguised = may_be_cte
                    || !partitions.is_empty()
                    || alias.as_ref().is_some_and(|alias| !alias.columns.is_empty());
                match self.find_table(name) {
                    Some(view) if view.definition.is_some() => self.views.push(view),
                    Some(table) => source.table = Some(watched(self.plan, table)?),
                    None if may_be_cte || name.to_string().eq_ignore_ascii_case("dual") => {}
                    None => {
                        return Err(format!(
                            "the outbox does not know {name}; add it, and run `install`"
                        ));
                    }
                }
            }
            _ => {}
        }
        scope.sources.push(source);
        Ok(())
    }

    fn is_named(&self, written: &Ident, actual: &str) -> bool {
        match self.plan.dialect {
            Dialect::Postgres if written.quote_style.is_some() => written.value == actual,
            Dialect::Postgres => written.value.to_ascii_lowercase() == actual,
            _ => written.value.eq_ignore_ascii_case(actual),
        }
    }

    fn find_table(&self, name: &ObjectName) -> Option<&'a Table> {
        let parts = name.0.iter().map(|part| part.as_ident()).collect::<Option<Vec<_>>>()?;
        let (own, qualifiers) = parts.split_last()?;
        let is_meant = |table: &&Table| {
            let is_in_schema = match qualifiers.last() {
                Some(schema) if self.plan.dialect == Dialect::MySql => schema.value == table.schema,
                Some(schema) => self.is_named(schema, &table.schema),
                None => table.visibility.is_some(),
            };
            is_in_schema && self.is_named(own, &table.name)
        };
        // MySQL may have tables whose names differ only in case.
        self.plan.schema.tables.iter().filter(is_meant).max_by_key(|table| table.name == own.value)
    }

    fn restrict(&mut self, clauses: &[Clause<'_>]) {
        let mut rules = Vec::from_iter(clauses.iter().flat_map(|clause| self.rules_of(clause)));
        // A column may get its values from one that gets its own later.
        loop {
            let next = rules
                .iter()
                .enumerate()
                .find_map(|(at, (_, origin))| Some((at, self.values_of(origin)?)));
            let Some((at, values)) = next else { return };
            let (Place { depth, source, column }, _) = rules.remove(at);
            self.stack[depth].sources[source].restricted.entry(&column.name).or_insert(values);
        }
    }

    fn values_of(&self, origin: &Origin<'a>) -> Option<Vec<Operand>> {
        match origin {
            Origin::Values(values) => Some(values.clone()),
            Origin::Column(Place { depth, source, column }) => {
                self.stack[*depth].sources[*source].restricted.get(&*column.name).cloned()
            }
        }
    }

    /// Each column that `clause` restricts, with where its values come from.
    fn rules_of(&self, clause: &Clause<'_>) -> Vec<(Place<'a>, Origin<'a>)> {
        let mut rules = Vec::new();
        match clause.condition {
            Condition::Where(expr) | Condition::On(expr) => {
                let rule = |equality| match equality {
                    Equality::Values(own, values) => {
                        Some((self.place(own, clause)?, Origin::Values(values)))
                    }
                    Equality::Expressions(own, other) => {
                        Some((self.place(own, clause)?, Origin::Column(self.place(other, clause)?)))
                    }
                };
                rules.extend(equalities(self.plan.dialect, expr).into_iter().filter_map(rule));
            }
            Condition::Using(names) => {
                for name in names.iter().filter_map(|name| name.0.last()?.as_ident()) {
                    if let [left, right] = self.candidates(name, clause.visible.clone())[..]
                        && self.has_plain_merges()
                        // On SQLite, it may mean a table before a comma.
                        && clause.visible.start == 0
                    {
                        rules
                            .extend([(left, Origin::Column(right)), (right, Origin::Column(left))]);
                    }
                }
            }
        }
        rules.retain(|(own, origin)| {
            let is_alike = !matches!(origin, Origin::Column(other) if !compare_alike(other.column, own.column));
            is_alike && own.depth + 1 == self.stack.len() && clause.restricts.contains(&own.source)
        });
        rules
    }

    /// Whether a merged column is surely that of the first table that has it.
    fn has_plain_merges(&self) -> bool {
        let scope = self.scope();
        !scope.has_right_join
            && scope.sources.iter().all(|source| source.table.is_some() && !source.is_disguised)
    }

    /// The column that `expr` is, if that is certain.
    fn place(&self, expr: &Expr, clause: &Clause<'_>) -> Option<Place<'a>> {
        match unwrapped(expr) {
            Expr::Identifier(name) => {
                let scope = self.scope();
                if (scope.is_natural || scope.merged.contains(&lower(name)))
                    && !self.has_plain_merges()
                {
                    return None;
                }
                // If something else had such a column too, the database would refuse the name as ambiguous.
                let candidates = self.candidates(name, 0..scope.sources.len());
                let is_certain =
                    candidates.len() == 1 || matches!(clause.condition, Condition::Where(_));
                candidates
                    .into_iter()
                    .next()
                    .filter(|place| is_certain && clause.visible.contains(&place.source))
            }
            Expr::CompoundIdentifier(parts) => {
                let [.., alias, name] = &parts[..] else { return None };
                let alias = lower(alias);
                let sources = self.stack.iter().enumerate().flat_map(|(depth, scope)| {
                    scope.sources.iter().enumerate().map(move |(at, source)| (depth, at, source))
                });
                let [(depth, at, _)] =
                    Vec::from_iter(sources.filter(|found| found.2.alias == alias))[..]
                else {
                    return None;
                };
                let is_own = depth + 1 == self.stack.len() && clause.visible.contains(&at);
                if !is_own && self.survey.aliases.get(&alias) != Some(&1) {
                    return None;
                }
                self.column(depth, at, name)
            }
            _ => None,
        }
    }

    fn candidates(&self, name: &Ident, sources: Range<usize>) -> Vec<Place<'a>> {
        sources.filter_map(|at| self.column(self.stack.len() - 1, at, name)).collect()
    }

    fn column(&self, depth: usize, at: usize, name: &Ident) -> Option<Place<'a>> {
        let source = &self.stack[depth].sources[at];
        let table = source.table.filter(|_| !source.is_disguised)?;
        let column = table.table.columns.iter().find(|column| self.is_named(name, &column.name))?;
        Some(Place { depth, source: at, column })
    }

    fn table_use(
        &self,
        source: &Source<'a>,
        has_wildcard: bool,
    ) -> Option<Result<TableUse, String>> {
        let followed = source.table?;
        let Survey { words, identifiers, qualified, aliases, .. } = self.survey;
        let columns = &followed.table.columns;
        let own = Vec::from_iter(qualified.get(&source.alias).into_iter().flatten());
        let is_column = |name: &str| {
            name == "*" || columns.iter().any(|column| column.name.to_lowercase() == name)
        };
        // On PostgreSQL, `p.total` may call a function `total`.
        let is_stranger = |name: &&&String| {
            !is_column(name) && aliases[&source.alias] == 1 && !source.is_disguised
        };
        let is_own = |name: &str| identifiers.contains(name) || own.iter().any(|own| *own == name);
        let hidden = HIDDEN_COLUMNS.into_iter().find(|name| is_own(name) && !is_column(name));
        if let Some(name) = own.iter().find(is_stranger).map(|name| name.as_str()).or(hidden) {
            let table = followed.table.shown();
            return Some(Err(format!(
                "\"{name}\" is no declared column of \"{table}\"; use one that is, or run `install` if it is new"
            )));
        }
        let is_named = |column: &&Column| {
            let name = column.name.to_lowercase();
            words.alone.contains(&name)
                || own.contains(&&name)
                || self.scope().merged.contains(&name)
        };
        let named = Vec::from_iter(columns.iter().filter(is_named));
        let is_whole_row = has_wildcard
            || source.is_disguised
            || own.iter().any(|name| *name == "*")
            || (identifiers.contains(&source.alias) && !is_column(&source.alias))
            || named.iter().any(|column| column.is_generated);
        let covering = followed.lookups.iter().enumerate().filter_map(|(at, lookup)| {
            let values =
                lookup.columns.iter().map(|column| source.restricted.get(&*column.name).cloned());
            Some((at, values.collect::<Option<_>>()?))
        });
        Some(Ok(TableUse {
            source: followed.source,
            lookups: covering.collect(),
            columns: (!is_whole_row)
                .then(|| named.iter().map(|column| column.tag.clone()).collect()),
        }))
    }
}

impl Visitor for Scopes<'_> {
    type Break = String;

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<String> {
        self.enter(select).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }

    fn post_visit_select(&mut self, _: &Select) -> ControlFlow<String> {
        self.stack.pop();
        ControlFlow::Continue(())
    }
}
