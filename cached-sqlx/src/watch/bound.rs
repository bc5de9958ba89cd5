//! Reads the arguments that are bound to a sqlx query.
//!
//! sqlx keeps them private, and shows them only through `Debug`. If that output is not as expected,
//! no argument is known, and a reader depends on whole tables.

use crate::argument::Argument;
use crate::dialect::Dialect;

/// `shown` is the `Debug` output of `count` arguments.
pub(super) fn read(dialect: Dialect, shown: &str, count: usize) -> Vec<Argument> {
    let read = match dialect {
        Dialect::Postgres => postgres(shown),
        Dialect::MySql => mysql(shown),
        Dialect::Sqlite => sqlite(shown),
    };
    read.filter(|all| all.len() == count).unwrap_or_default()
}

/// The list of bytes that comes after `label`.
fn bytes_after(shown: &str, label: &str) -> Option<Vec<u8>> {
    serde_json::Deserializer::from_str(shown.split_once(label)?.1).into_iter().next()?.ok()
}

fn text(bytes: &[u8]) -> Option<String> {
    String::from_utf8(bytes.into()).ok()
}

fn postgres(shown: &str) -> Option<Vec<Argument>> {
    let (types, buffer) = shown.split_once("], buffer: PgArgumentBuffer { ")?;
    let buffer = bytes_after(buffer, "buffer: ")?;
    let mut rest = &buffer[..];
    let types =
        types.split("PgTypeInfo(").skip(1).map(|name| name.trim_end_matches([')', ',', ' ']));
    let all = types.map(|name| postgres_value(name, &mut rest)).collect::<Option<_>>()?;
    rest.is_empty().then_some(all)
}

fn postgres_number(rest: &mut &[u8]) -> Option<i32> {
    Some(i32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?))
}

/// A length, and then the value in the binary format.
fn postgres_value(type_name: &str, rest: &mut &[u8]) -> Option<Argument> {
    let Ok(length) = usize::try_from(postgres_number(rest)?) else { return Some(Argument::Null) };
    let mut bytes = rest.split_off(..length)?;
    let signed = |bytes: &[u8]| {
        let (first, rest) = bytes.split_first()?;
        Some(rest.iter().fold(i128::from(*first as i8), |sum, byte| sum << 8 | i128::from(*byte)))
    };
    let value = match type_name {
        "Bool" | "Int2" | "Int4" | "Int8" => signed(bytes).map(Argument::Integer),
        "Text" | "Varchar" | "Bpchar" | "DeclareWithName(citext" => text(bytes).map(Argument::Text),
        "Uuid" => Some(Argument::Bytes(bytes.into())),
        _ if type_name.starts_with("DeclareWithName(") => text(bytes).map(Argument::Label),
        _ => type_name.strip_suffix("Array").and_then(|item| postgres_array(item, &mut bytes)),
    };
    Some(value.unwrap_or(Argument::Unknown))
}

/// The number of dimensions, flags, the items' type, their count, the first index, and then the items.
fn postgres_array(type_name: &str, rest: &mut &[u8]) -> Option<Argument> {
    let [Some(1), _, _, Some(count), _] = [(); 5].map(|()| postgres_number(rest)) else {
        return None;
    };
    (0..count).map(|_| postgres_value(type_name, rest)).collect::<Option<_>>().map(Argument::List)
}

/// The values follow each other, with none for `NULL`.
fn mysql(shown: &str) -> Option<Vec<Argument>> {
    let values = bytes_after(shown, "values: ")?;
    let nulls = bytes_after(shown, "NullBitMap { bytes: ")?;
    let mut rest = &values[..];
    let value = |(at, info): (usize, &str)| match nulls.get(at / 8)? >> (at % 8) & 1 {
        0 => mysql_value(info, &mut rest),
        _ => Some(Argument::Null),
    };
    let all = shown
        .split("MySqlTypeInfo { type: ")
        .skip(1)
        .enumerate()
        .map(value)
        .collect::<Option<_>>()?;
    rest.is_empty().then_some(all)
}

fn mysql_value(info: &str, rest: &mut &[u8]) -> Option<Argument> {
    let mut number = |width: usize| {
        Some(rest.split_off(..width)?.iter().rfold(0, |sum, byte| sum << 8 | i128::from(*byte)))
    };
    let type_name = info.split(',').next()?;
    let widths =
        [("Tiny", 1), ("Short", 2), ("Long", 4), ("LongLong", 8), ("Float", 4), ("Double", 8)];
    if let Some((_, width)) = widths.into_iter().find(|(name, _)| *name == type_name) {
        let bits = number(width)?;
        let is_negative = !info.contains("UNSIGNED") && bits >> (8 * width - 1) == 1;
        return Some(match type_name {
            "Float" | "Double" => Argument::Unknown,
            _ => Argument::Integer(if is_negative { bits - (1 << (8 * width)) } else { bits }),
        });
    }
    let length = match number(1)? {
        0xfc => number(2)?,
        0xfd => number(3)?,
        0xfe => number(8)?,
        short => short,
    };
    let bytes = rest.split_off(..length.try_into().ok()?)?;
    Some(match type_name {
        "VarString" | "String" | "Enum" => text(bytes).map_or(Argument::Unknown, Argument::Text),
        "Blob" => Argument::Bytes(bytes.into()),
        _ => Argument::Unknown,
    })
}

fn sqlite(shown: &str) -> Option<Vec<Argument>> {
    let mut rest = shown.split_once("SqliteArgumentsBuffer([")?.1;
    let mut all = Vec::new();
    while !rest.starts_with(']') {
        if let Some(after) = rest.strip_prefix("Null") {
            all.push(Argument::Null);
            rest = after.trim_start_matches(", ");
            continue;
        }
        let (variant, inside) = rest.split_once('(')?;
        // Rust escapes ordinary text as JSON does.
        let mut json = serde_json::Deserializer::from_str(inside).into_iter::<serde_json::Value>();
        let end = inside.find(')')?;
        let (value, end) = match variant {
            "Int" | "Int64" => (Argument::Integer(inside[..end].parse().ok()?), end),
            "Double" => (Argument::Unknown, end),
            "Blob" => (Argument::Bytes(serde_json::from_str(&inside[..end]).ok()?), end),
            "Text" | "TextSlice" => {
                (Argument::Text(json.next()?.ok()?.as_str()?.into()), json.byte_offset())
            }
            _ => return None,
        };
        all.push(value);
        rest = inside[end..].strip_prefix(')')?.trim_start_matches(", ");
    }
    Some(all)
}

#[cfg(test)]
mod tests {
    use sqlx::Arguments;
    use uuid::Uuid;

    use super::*;
    use crate::connection::Database;

    macro_rules! bound {
        ($database:ident $(, $more:expr)*) => {{
            let mut all = <sqlx::$database as sqlx::Database>::Arguments::default();
            all.add(-7_i16).unwrap();
            all.add(None::<i32>).unwrap();
            all.add(1.5_f64).unwrap();
            all.add(AWKWARD.repeat(9)).unwrap();
            all.add(i64::MIN).unwrap();
            all.add(true).unwrap();
            all.add(Uuid::from_u128(9)).unwrap();
            $(all.add($more).unwrap();)*
            read(sqlx::$database::DIALECT, &format!("{all:?}"), all.len())
        }};
    }

    const AWKWARD: &str = "é\"), Int(1), Null]\\\n'PgTypeInfo( values: ";

    #[test]
    fn each_drivers_arguments_are_read() {
        let expected = [
            Argument::Integer(-7),
            Argument::Null,
            Argument::Unknown,
            Argument::Text(AWKWARD.repeat(9)),
            Argument::Integer(i64::MIN.into()),
            Argument::Integer(1),
            Argument::Bytes(Uuid::from_u128(9).into()),
        ];
        let with = |last| [&expected[..], &[last]].concat();
        assert_eq!(bound!(Sqlite), expected);
        assert_eq!(bound!(MySql, u64::MAX), with(Argument::Integer(u64::MAX.into())));
        let list = Argument::List(vec![Argument::Integer(3), Argument::Null]);
        assert_eq!(bound!(Postgres, vec![Some(3_i64), None]), with(list));
    }
}
