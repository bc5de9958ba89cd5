//! The kinds of columns that can go into a key, and when two texts mean the same value.

use jiff::civil::{Date, DateTime};
use jiff::tz::Offset;
use jiff::{RoundMode, Timestamp, TimestampRound, Unit};
use uuid::Uuid;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Integer,
    Decimal,
    /// Also an enum.
    Text,
    Boolean,
    Uuid,
    /// It comes in hexadecimal. Sixteen bytes are a UUID, as sqlx stores it.
    Bytes,
    /// A date or a timestamp.
    Time,
}

impl Kind {
    /// How a key usually shows the value that a trigger has recorded.
    pub fn usual(self, recorded: &str) -> String {
        match self {
            Self::Text | Self::Decimal | Self::Time => recorded.into(),
            _ => self.canonical(recorded).unwrap_or_else(|| recorded.into()),
        }
    }

    /// One text for all spellings of a value. Different values may share it, which only costs a
    /// load. `None` if `text` cannot be a value of this kind.
    pub fn canonical(self, text: &str) -> Option<String> {
        let text = text.trim().to_lowercase();
        match self {
            Self::Integer | Self::Decimal => number(&text),
            Self::Boolean => match text.as_str() {
                "t" | "f" => Some((text == "t").to_string()),
                _ => Some((number(&text)? != "0").to_string()),
            },
            Self::Uuid => uuid(&text),
            Self::Bytes => Some(uuid(&text).unwrap_or(text)),
            Self::Time => time(&text).or_else(|| time(&unix_time(&text)?)),
            // A collation may ignore case and accents, and SQLite keeps other types as text.
            Self::Text => Some(
                uuid(&text)
                    .or_else(|| time(&text))
                    .unwrap_or_else(|| deunicode::deunicode(&text).to_lowercase()),
            ),
        }
    }

    /// The canonical texts of the readers that mean this recorded value.
    pub fn spellings(self, recorded: &str) -> Vec<String> {
        let canonical = self.canonical(recorded).unwrap_or_else(|| recorded.into());
        let is_words =
            canonical.starts_with(char::is_alphabetic) && canonical.contains(WORD_BREAKS);
        if self == Self::Text && is_words {
            // A Rust enum shows `in_progress` as `InProgress`.
            return vec![canonical.replace(WORD_BREAKS, ""), canonical];
        }
        vec![canonical]
    }
}

const WORD_BREAKS: [char; 3] = ['_', '-', ' '];

fn number(text: &str) -> Option<String> {
    let whole = match text.split_once('.') {
        Some((whole, fraction)) if fraction.bytes().all(|digit| digit == b'0') => whole,
        _ => text,
    };
    match (whole.parse::<i128>(), text) {
        (Ok(integer), _) => Some(integer.to_string()),
        (_, "true") => Some("1".into()),
        (_, "false") => Some("0".into()),
        _ => Some(text.parse::<f64>().ok()?.to_string()),
    }
}

fn uuid(text: &str) -> Option<String> {
    Some(Uuid::try_parse(text).ok()?.to_string())
}

fn unix_time(text: &str) -> Option<String> {
    let seconds = text.split('.').next()?.parse().ok()?;
    Some(Timestamp::from_second(seconds).ok()?.to_string())
}

/// In UTC and whole seconds, or a date at midnight.
fn time(text: &str) -> Option<String> {
    if !text.starts_with(|c: char| c.is_ascii_digit()) || !text.contains(['-', ',']) {
        return None;
    }
    let text = text.replace(" +", "+").replace(" -", "-");
    let civil = || Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let instant = text.parse().ok().or_else(civil).or_else(|| time_from_fields(&text))?;
    let seconds = TimestampRound::new().smallest(Unit::Second).mode(RoundMode::Floor);
    Some(instant.round(seconds).ok()?.to_string().trim_end_matches("T00:00:00Z").into())
}

/// The `time` crate serializes the year and its day, then the time, and then the offset.
fn time_from_fields(text: &str) -> Option<Timestamp> {
    let mut fields =
        text.split(',').map(|field| field.parse().ok()).collect::<Option<Vec<i32>>>()?;
    if ![2, 6, 9].contains(&fields.len()) {
        return None;
    }
    fields.resize(9, 0);
    let seconds = |fields: &[i32]| fields.iter().fold(0, |sum, field| 60 * sum + i64::from(*field));
    let new_year = Date::new(fields[0].try_into().ok()?, 1, 1).ok()?;
    let start = Offset::UTC.to_timestamp(new_year.into()).ok()?.as_second();
    let days = i64::from(fields[1]) - 1;
    Timestamp::from_second(start + 86_400 * days + seconds(&fields[2..5]) - seconds(&fields[6..]))
        .ok()
}

#[cfg(test)]
mod tests {
    use super::Kind;

    #[test]
    fn spellings_of_one_value_have_one_canonical_text() {
        let noon = [
            "2024-02-29 13:00:00.25+01",
            "2024-02-29 12:00:00",
            "2024-02-29T12:00:00.250Z",
            "2024-02-29 07:00:00.0 -05:00:00",
            "2024,60,12,0,0,0",
            "2024,60,13,30,0,0,1,30,0",
            "1709208000.250",
        ];
        let cases: [(Kind, &str, &[&str]); 7] = [
            (Kind::Integer, "42", &["00042", "42.0", "+42"]),
            (Kind::Decimal, "1.5", &["1.50", "01.5"]),
            (Kind::Boolean, "true", &["t", "1", "2", "TRUE"]),
            (Kind::Text, "strasse", &["Straße  ", "STRASSE"]),
            (Kind::Text, "zoe", &["Zoë", "ZOÉ"]),
            (Kind::Time, "2024-02-29", &["2024,60", "2024-02-29 00:00:00"]),
            (Kind::Time, "2024-02-29T12:00:00Z", &noon),
        ];
        for (kind, canonical, spellings) in cases {
            for text in spellings.iter().chain([&canonical]) {
                assert_eq!(kind.canonical(text).as_deref(), Some(canonical), "{text}");
            }
        }
        assert_eq!(Kind::Integer.canonical("Open"), None);
    }
}
