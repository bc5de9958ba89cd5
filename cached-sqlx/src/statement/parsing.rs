//! From text to one query.

use std::collections::HashSet;

use sqlparser::ast::{Expr, Query, Statement};
use sqlparser::dialect::{MySqlDialect, PostgreSqlDialect, SQLiteDialect};
use sqlparser::keywords::Keyword;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use super::WRITES;
use crate::dialect::Dialect;
use crate::schema::Table;

const MAX_BYTES: usize = 64 << 10;

/// The cause never quotes the statement, which may hold a secret.
pub(super) fn not_understood(why: &str) -> String {
    format!(
        "its statement is not understood: {why}; reword it, or read through the plain pool with a template"
    )
}

fn grammar(dialect: Dialect) -> &'static dyn sqlparser::dialect::Dialect {
    match dialect {
        Dialect::Postgres => &PostgreSqlDialect {},
        Dialect::MySql => &MySqlDialect {},
        Dialect::Sqlite => &SQLiteDialect {},
    }
}

pub(super) fn query(dialect: Dialect, sql: &str) -> Result<Box<Query>, String> {
    match statement(dialect, sql)? {
        Statement::Query(query) => Ok(query),
        _ => Err(WRITES.into()),
    }
}

pub(super) fn view(dialect: Dialect, view: &Table) -> Result<Box<Query>, String> {
    match statement(dialect, view.definition.as_deref().unwrap_or_default()) {
        Ok(Statement::Query(query)) => Ok(query),
        Ok(Statement::CreateView(create)) => Ok(create.query),
        _ => {
            Err(not_understood(&format!("the view \"{}\" cannot be read or parsed", view.shown())))
        }
    }
}

fn statement(dialect: Dialect, sql: &str) -> Result<Statement, String> {
    if sql.len() > MAX_BYTES {
        return Err(not_understood("it is longer than 64 KiB"));
    }
    if dialect == Dialect::MySql && (sql.contains("/*!") || sql.contains("/*M!")) {
        return Err(not_understood("it has a comment that MySQL runs"));
    }
    let unparsed = || not_understood("it cannot be parsed");
    let mut tokens =
        Tokenizer::new(grammar(dialect), sql).tokenize_with_location().map_err(|_| unparsed())?;
    number_placeholders(&mut tokens);
    let mut parser = Parser::new(grammar(dialect)).with_tokens_with_locations(tokens);
    let statements = parser.parse_statements().map_err(|_| unparsed())?;
    // The parser stops early at a stray `END`.
    if parser.peek_token().token != Token::EOF {
        return Err(unparsed());
    }
    let [only] = statements.try_into().map_err(|_| not_understood("it is several statements"))?;
    Ok(only)
}

/// The syntax tree is not in the order of the text. If `?` is mixed with numbers, it stays unknown.
fn number_placeholders(tokens: &mut [TokenWithSpan]) {
    let mut all = Vec::from_iter(tokens.iter_mut().filter_map(|token| match &mut token.token {
        Token::Placeholder(text) => Some(text),
        _ => None,
    }));
    if all.iter().all(|text| *text == "?") {
        all.iter_mut().zip(1..).for_each(|(text, number)| **text = format!("${number}"));
    }
}

/// Whether it has an operator that may bind more loosely than `AND`, outside any brackets. This goes
/// by the text, since the parser and the database could differ on precedence.
pub(super) fn has_alternatives(dialect: Dialect, condition: &Expr) -> bool {
    let Ok(tokens) = Tokenizer::new(grammar(dialect), &condition.to_string()).tokenize() else {
        return true;
    };
    let mut depth = 0;
    tokens.iter().any(|token| {
        depth += i32::from(*token == Token::LParen) - i32::from(*token == Token::RParen);
        match token {
            _ if depth != 0 => false,
            Token::Word(word) => matches!(word.keyword, Keyword::OR | Keyword::XOR),
            // Depending on `sql_mode`, it means `OR`.
            Token::StringConcat => dialect == Dialect::MySql,
            _ => false,
        }
    })
}

/// The words and operators of a query, in lower case. The parser takes some columns for something
/// else, such as `date "day"` for a date, so this goes by the text too.
#[derive(Default)]
pub(super) struct Words {
    /// Those that may be a column's name with nothing before it.
    pub alone: HashSet<String>,
    pub after_dot: HashSet<String>,
    pub operators: HashSet<String>,
}

pub(super) fn words(dialect: Dialect, query: &Query) -> Result<Words, String> {
    let tokens = Tokenizer::new(grammar(dialect), &query.to_string()).tokenize();
    let mut tokens = tokens.map_err(|_| not_understood("it cannot be parsed"))?;
    tokens.retain(|token| !matches!(token, Token::Whitespace(_)));
    tokens.push(Token::EOF);
    let mut words = Words::default();
    for [before, token, after] in tokens.array_windows() {
        match (before, token, after) {
            (Token::Period, Token::Word(word), _) => {
                words.after_dot.insert(word.value.to_lowercase())
            }
            (Token::Word(before), Token::Word(_), _) if before.keyword == Keyword::AS => continue,
            (_, Token::Word(_), Token::Period | Token::LParen) => continue,
            (_, Token::Word(word), _) => words.alone.insert(word.value.to_lowercase()),
            _ => words.operators.insert(token.to_string()),
        };
    }
    Ok(words)
}
