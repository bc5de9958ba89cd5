//! Finds the equalities that every row must meet to pass a condition.

use sqlparser::ast::{BinaryOperator, DataType, Expr, InTarget, UnaryOperator, Value};

use super::parsing::has_alternatives;
use crate::argument::Argument;
use crate::dialect::Dialect;

/// What a column is compared with.
#[derive(Clone, PartialEq)]
pub(crate) enum Operand {
    Literal(Argument),
    /// Counted from zero.
    Parameter(usize),
    /// Each item of a parameter that is a list.
    Items(usize),
    /// Cast to a type that the user has defined.
    Label(Box<Operand>),
}

pub(super) enum Equality<'a> {
    /// The expression equals one of these.
    Values(&'a Expr, Vec<Operand>),
    /// The first equals the second.
    Expressions(&'a Expr, &'a Expr),
}

pub(super) fn equalities(dialect: Dialect, condition: &Expr) -> Vec<Equality<'_>> {
    let mut found = Vec::new();
    let mut conditions =
        Vec::from_iter(Some(condition).filter(|whole| !has_alternatives(dialect, whole)));
    while let Some(condition) = conditions.pop() {
        match condition {
            Expr::Nested(inner) if !has_alternatives(dialect, inner) => conditions.push(inner),
            Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
                conditions.extend([&**right, &**left])
            }
            Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => match (&**left, &**right) {
                (Expr::Tuple(lefts), Expr::Tuple(rights)) => {
                    found.extend(
                        lefts
                            .iter()
                            .zip(rights)
                            .flat_map(|(left, right)| both_ways(dialect, left, right)),
                    );
                }
                _ => found.extend(both_ways(dialect, left, right)),
            },
            Expr::In { expr, target, negated: false, .. } => {
                found.extend(in_list(dialect, target).map(|values| Equality::Values(expr, values)));
            }
            Expr::AnyOp { left, compare_op: BinaryOperator::Eq, right, .. } => {
                found.extend(array(dialect, right).map(|values| Equality::Values(left, values)));
            }
            _ => {}
        }
    }
    found
}

fn both_ways<'a>(dialect: Dialect, left: &'a Expr, right: &'a Expr) -> [Equality<'a>; 2] {
    [(left, right), (right, left)].map(|(one, other)| match operand(dialect, other) {
        Some(value) => Equality::Values(one, vec![value]),
        None => Equality::Expressions(one, other),
    })
}

pub(super) fn unwrapped(mut expr: &Expr) -> &Expr {
    while let Expr::Nested(inner) = expr {
        expr = inner;
    }
    expr
}

fn in_list(dialect: Dialect, target: &InTarget) -> Option<Vec<Operand>> {
    match target {
        InTarget::List(items) => items.iter().map(|item| operand(dialect, item)).collect(),
        // SQLite has no arrays, and this is the usual way round that.
        InTarget::Subquery(query) if dialect == Dialect::Sqlite => {
            let text = query.to_string().to_lowercase();
            let placeholder =
                text.strip_prefix("select value from json_each(")?.strip_suffix(')')?;
            Some(vec![Operand::Items(parameter(placeholder)?)])
        }
        _ => None,
    }
}

fn array(dialect: Dialect, expr: &Expr) -> Option<Vec<Operand>> {
    if let Expr::Array(items) = unwrapped(expr) {
        return items.elem.iter().map(|item| operand(dialect, item)).collect();
    }
    match operand(dialect, expr)? {
        Operand::Parameter(at) => Some(vec![Operand::Items(at)]),
        _ => None,
    }
}

fn parameter(placeholder: &str) -> Option<usize> {
    placeholder.strip_prefix(['$', '?'])?.parse::<usize>().ok()?.checked_sub(1)
}

fn operand(dialect: Dialect, expr: &Expr) -> Option<Operand> {
    let expr = match unwrapped(expr) {
        Expr::Cast { expr, data_type: DataType::Custom(..), .. }
            if dialect == Dialect::Postgres =>
        {
            return operand(dialect, expr).map(|inner| Operand::Label(inner.into()));
        }
        Expr::Cast { expr, data_type, .. }
            if dialect == Dialect::Postgres && keeps_the_value(data_type) =>
        {
            expr
        }
        other => other,
    };
    let literal = match expr {
        Expr::UnaryOp { op: UnaryOperator::Minus, .. } => {
            Argument::Integer(expr.to_string().parse().ok()?)
        }
        Expr::Value(value) => match &value.value {
            Value::Placeholder(text) => return parameter(text).map(Operand::Parameter),
            Value::Number(digits, _) => Argument::Integer(digits.parse::<i64>().ok()?.into()),
            Value::Boolean(truth) => Argument::Integer((*truth).into()),
            Value::Null => Argument::Null,
            // What a backslash means depends on the settings.
            Value::SingleQuotedString(text) if dialect != Dialect::MySql || is_plain(text) => {
                Argument::Text(text.clone())
            }
            _ => return None,
        },
        _ => return None,
    };
    Some(Operand::Literal(literal))
}

fn is_plain(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || " -_.@".contains(c))
}

/// PostgreSQL compares no text with a number, so a cast to these changes no value that is then compared.
fn keeps_the_value(data_type: &DataType) -> bool {
    let types =
        ["smallint", "int", "integer", "bigint", "int2", "int4", "int8", "text", "varchar", "uuid"];
    types.contains(&data_type.to_string().to_lowercase().trim_end_matches("[]"))
}
