//! Which functions give a value that depends on their arguments alone.

use crate::schema::Schema;

/// The built-in ones of all the databases, besides those that PostgreSQL's catalog calls immutable.
const PURE: &str = include_str!("pure_functions.txt");

/// These read the clock or the session. Some need no brackets.
const UNSTEADY: &str = "now clock_timestamp statement_timestamp transaction_timestamp timeofday curdate curtime \
    sysdate utc_date utc_time utc_timestamp random rand randomblob uuid gen_random_uuid current_setting version";
const UNSTEADY_WORDS: &str = "current_date current_time current_timestamp localtime localtimestamp current_user \
    session_user current_role current_schema utc_date utc_time utc_timestamp";

/// With fewer arguments than this, these read the clock.
const CLOCK_BY_DEFAULT: [(&str, usize); 7] = [
    ("date", 1),
    ("time", 1),
    ("datetime", 1),
    ("julianday", 1),
    ("unixepoch", 1),
    ("unix_timestamp", 1),
    ("strftime", 2),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purity {
    Pure,
    Unsteady,
    /// It may read any table, or write.
    Unknown,
}

fn lists(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|listed| listed == name)
}

pub(super) fn is_unsteady_word(word: &str) -> bool {
    lists(UNSTEADY_WORDS, word) || word.starts_with('@')
}

/// A database takes these for a time when it meets them as one.
pub(crate) fn means_the_clock(text: &str) -> bool {
    let words = ["now", "today", "tomorrow", "yesterday", "subsec", "subsecond"];
    let mut own = text.split_whitespace().filter(|part| part.starts_with(char::is_alphabetic));
    own.next().is_some_and(|first| words.iter().any(|word| first.eq_ignore_ascii_case(word)))
}

pub(super) fn takes_a_time(name: &str) -> bool {
    CLOCK_BY_DEFAULT.iter().any(|(own, _)| *own == name)
}

/// `name` is in lower case.
pub(super) fn purity(schema: &Schema, name: &str, arguments: usize) -> Purity {
    let uses_clock = (name == "age" && arguments < 2)
        || CLOCK_BY_DEFAULT.iter().any(|(own, least)| *own == name && arguments < *least);
    if schema.user_functions.contains(name) {
        Purity::Unknown
    } else if uses_clock || lists(UNSTEADY, name) || is_unsteady_word(name) {
        Purity::Unsteady
    } else if lists(PURE, name) || schema.immutable_functions.contains(name) {
        Purity::Pure
    } else {
        Purity::Unknown
    }
}
