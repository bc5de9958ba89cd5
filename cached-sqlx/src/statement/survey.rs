//! A first look at a whole query: the names that it uses, and whatever makes it unfit for caching.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::ops::ControlFlow;

use sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, InTarget, ObjectName, Query,
    Select, SelectItem, SelectItemQualifiedWildcardKind, SetExpr, Statement, TableFactor, Value,
    ValueWithSpan, Visit, Visitor,
};

use super::functions::{Purity, is_unsteady_word, means_the_clock, purity, takes_a_time};
use super::parsing::{Words, not_understood};
use super::{Effect, WRITES};
use crate::plan::Plan;

/// All names are in lower case, and scopes are ignored. Both can only widen.
pub(super) struct Survey<'a> {
    plan: &'a Plan,
    pub effect: Effect,
    pub cause: Option<String>,
    /// How many tables, views and CTEs it reads.
    pub relations: usize,
    pub ctes: HashSet<String>,
    /// How many things in any `FROM` go by each name.
    pub aliases: HashMap<String, usize>,
    pub words: Words,
    /// The names that are whole expressions. An alias among them stands for its row.
    pub identifiers: HashSet<String>,
    pub converts_text: bool,
    /// By alias, the names that stand after it. `*` is among them.
    pub qualified: HashMap<String, HashSet<String>>,
}

pub(super) fn lower(ident: &Ident) -> String {
    ident.value.to_lowercase()
}

pub(super) fn last_word(name: &ObjectName) -> String {
    name.0.last().and_then(|part| part.as_ident()).map(lower).unwrap_or_default()
}

/// The name by which the rest of the query refers to it.
pub(super) fn alias_of(factor: &TableFactor) -> String {
    match factor {
        TableFactor::Table { alias: Some(alias), .. }
        | TableFactor::Derived { alias: Some(alias), .. }
        | TableFactor::Function { alias: Some(alias), .. }
        | TableFactor::UNNEST { alias: Some(alias), .. }
        | TableFactor::JsonTable { alias: Some(alias), .. } => lower(&alias.name),
        TableFactor::Table { name, .. } | TableFactor::Function { name, .. } => last_word(name),
        _ => String::new(),
    }
}

impl<'a> Survey<'a> {
    pub fn of(plan: &'a Plan, query: &Query, words: Words) -> Self {
        let mut survey = Self {
            plan,
            effect: Effect::None,
            cause: None,
            relations: 0,
            ctes: HashSet::new(),
            aliases: HashMap::new(),
            words,
            identifiers: HashSet::new(),
            converts_text: false,
            qualified: HashMap::new(),
        };
        let _ = query.visit(&mut survey);
        survey.note_hidden_calls();
        survey
    }

    /// On PostgreSQL, an operator or `row.total` may call a user's function.
    fn note_hidden_calls(&mut self) {
        let schema = &self.plan.schema;
        let columns = schema.tables.iter().flat_map(|table| &table.columns);
        let words = self.words.after_dot.iter().chain(&self.words.operators);
        let call = words
            .filter(|word| schema.user_functions.contains(*word))
            .find(|word| !columns.clone().any(|column| column.name.eq_ignore_ascii_case(word)));
        if let Some(name) = call.cloned() {
            self.refuse_call(&name);
        }
    }

    fn refuse_call(&mut self, name: &str) {
        let remedy = "write its query out, or read through the plain pool with a template";
        self.refuse(
            format!("its statement calls `{name}`, which may read any table; {remedy}"),
            Effect::Rows,
        );
    }

    /// It goes on looking, since a later part may write.
    fn refuse(&mut self, cause: String, effect: Effect) {
        self.cause.get_or_insert(cause);
        self.effect = self.effect.max(effect);
    }

    fn refuse_unsteady(&mut self, what: &str) {
        let remedy = "pass the value in as an argument, or apply it to the cached result";
        self.refuse(
            format!("its statement uses {what}, which changes with no write; {remedy}"),
            Effect::None,
        );
    }

    fn note_qualified(&mut self, alias: String, column: String) {
        self.qualified.entry(alias).or_default().insert(column);
    }

    fn note_call(&mut self, name: &ObjectName, arguments: &[FunctionArg]) {
        let own = last_word(name);
        let is_builtin = name.0.len() == 1 || name.0[0].to_string() == "pg_catalog";
        match purity(&self.plan.schema, &own, arguments.len()) {
            Purity::Pure if is_builtin => {}
            Purity::Unsteady if is_builtin => self.refuse_unsteady(&format!("`{own}`")),
            _ => self.refuse_call(&name.to_string()),
        }
        self.converts_text |= takes_a_time(&own);
        for argument in arguments {
            let (FunctionArg::Named { arg, .. }
            | FunctionArg::ExprNamed { arg, .. }
            | FunctionArg::Unnamed(arg)) = argument;
            if let FunctionArgExpr::QualifiedWildcard(alias) = arg {
                self.note_qualified(last_word(alias), "*".into());
            }
        }
    }

    fn note_body(&mut self, body: &SetExpr) {
        let mut parts = vec![body];
        while let Some(part) = parts.pop() {
            match part {
                SetExpr::SetOperation { left, right, .. } => parts.extend([&**left, &**right]),
                SetExpr::Table(_) => self.refuse(not_understood("it uses `TABLE`"), Effect::None),
                _ => {}
            }
        }
    }
}

impl Visitor for Survey<'_> {
    type Break = Infallible;

    fn pre_visit_statement(&mut self, _: &Statement) -> ControlFlow<Infallible> {
        self.refuse(WRITES.into(), Effect::Rows);
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<Infallible> {
        if !query.locks.is_empty() {
            self.refuse(WRITES.into(), Effect::None);
        }
        self.ctes.extend(
            query.with.iter().flat_map(|with| &with.cte_tables).map(|cte| lower(&cte.alias.name)),
        );
        self.note_body(&query.body);
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<Infallible> {
        if select.into.is_some() {
            self.refuse(WRITES.into(), Effect::Schema);
        }
        for item in &select.projection {
            if let SelectItem::QualifiedWildcard(
                SelectItemQualifiedWildcardKind::ObjectName(alias),
                _,
            ) = item
            {
                self.note_qualified(last_word(alias), "*".into());
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_relation(&mut self, _: &ObjectName) -> ControlFlow<Infallible> {
        self.relations += 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<Infallible> {
        *self.aliases.entry(alias_of(factor)).or_default() += 1;
        match factor {
            TableFactor::Table { name, args: Some(arguments), .. } => {
                self.note_call(name, &arguments.args)
            }
            TableFactor::Function { name, args, .. } => self.note_call(name, args),
            TableFactor::Table { version: None, sample: None, .. }
            | TableFactor::Derived { sample: None, .. }
            | TableFactor::NestedJoin { alias: None, .. }
            | TableFactor::UNNEST { .. }
            | TableFactor::JsonTable { .. } => {}
            _ => self.refuse(not_understood("its `FROM` has an unusual item"), Effect::None),
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<Infallible> {
        match expr {
            Expr::Identifier(word)
                if word.quote_style.is_none() && is_unsteady_word(&lower(word)) =>
            {
                self.refuse_unsteady(&format!("`{word}`"));
            }
            Expr::Identifier(word) => _ = self.identifiers.insert(lower(word)),
            Expr::Cast { .. } => self.converts_text = true,
            Expr::CompoundIdentifier(parts) if let [.., alias, column] = &parts[..] => {
                if parts[0].value.starts_with('@') {
                    self.refuse_unsteady("a variable");
                }
                self.note_qualified(lower(alias), lower(column));
            }
            Expr::QualifiedWildcard(alias, _) => self.note_qualified(last_word(alias), "*".into()),
            Expr::MatchAgainst { .. } => {
                self.refuse(
                    not_understood("the ranks of `MATCH` change with the index"),
                    Effect::None,
                );
            }
            Expr::In { target: InTarget::Table { .. }, .. } => {
                self.refuse(not_understood("it has a table after `IN`"), Effect::None);
            }
            Expr::Function(call) => match &call.args {
                FunctionArguments::List(list) => self.note_call(&call.name, &list.args),
                _ => self.note_call(&call.name, &[]),
            },
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_value(&mut self, value: &ValueWithSpan) -> ControlFlow<Infallible> {
        // Depending on the settings, it is a column's name.
        if let Value::DoubleQuotedString(word) = &value.value {
            self.words.alone.insert(word.to_lowercase());
        }
        if value.value.clone().into_string().is_some_and(|text| means_the_clock(&text)) {
            self.refuse_unsteady("a word that may mean the present time");
        }
        ControlFlow::Continue(())
    }
}
