//! Which functions give a value that depends on their arguments alone.

use crate::schema::Schema;

/// The built-in ones of all the databases, besides those that PostgreSQL's catalog calls immutable.
const PURE: &str = include_str!("pure_functions.txt");

/// These read the clock or the session. Some need no brackets.
const UNSTEADY: &str = "now clock_timestamp statement_timestamp transaction_timestamp timeofday age curdate curtime \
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
pub(super) fn means_the_clock(text: &str) -> bool {
    ["now", "today", "tomorrow", "yesterday"]
        .iter()
        .any(|word| text.trim().eq_ignore_ascii_case(word))
}

/// `name` is in lower case.
pub(super) fn purity(schema: &Schema, name: &str, arguments: usize) -> Purity {
    let uses_clock = CLOCK_BY_DEFAULT.iter().any(|(own, least)| *own == name && arguments < *least);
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
