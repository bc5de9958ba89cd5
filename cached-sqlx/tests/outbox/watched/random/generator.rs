//! Makes up schemas, statements and writes, over so few values that they often meet.

use fastrand::Rng;
use test_servers::Engine;

const TEXTS: [&str; 6] = ["a", "A", "á", "a ", "b", "1"];
const NUMBERS: [&str; 4] = ["id", "a", "b", "n"];

#[derive(Clone, Debug)]
pub enum Bound {
    Number(i32),
    Text(String),
}

pub struct Generator {
    pub random: Rng,
    engine: Engine,
    aliases: usize,
    bound: Vec<Bound>,
}

impl Generator {
    pub fn new(engine: Engine, seed: u64) -> Self {
        Self { random: Rng::with_seed(seed), engine, aliases: 0, bound: Vec::new() }
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    fn table(&mut self) -> String {
        format!("t{}", self.random.u8(..3))
    }

    pub fn schema(&mut self) -> String {
        let mut statements = vec!["DROP VIEW IF EXISTS v".to_owned()];
        statements.extend((0..3).rev().map(|at| format!("DROP TABLE IF EXISTS t{at}")));
        let is_binary = self.engine == Engine::MySql && self.random.bool();
        for at in 0..3 {
            let text = self.pick(match self.engine {
                Engine::Postgres => &["TEXT", "citext", "CHAR(3)"],
                // Across two collations, MariaDB's own answer to `EXISTS` changes with its plan.
                Engine::MySql if is_binary => &["VARCHAR(3) COLLATE utf8mb4_bin"; 3],
                Engine::MySql => &["VARCHAR(3)", "VARCHAR(3)", "CHAR(3)"],
                Engine::Sqlite => &["TEXT", "TEXT COLLATE NOCASE", "TEXT COLLATE RTRIM"],
            });
            let mut keys =
                if at == 0 { "id" } else { self.pick(&["id", "b, id"]) }.to_owned() + ")";
            if at > 0 && self.random.bool() {
                let action = self.pick(&["CASCADE", "SET NULL"]);
                keys += &format!(
                    ", FOREIGN KEY (a) REFERENCES t0 (id) ON DELETE {action} ON UPDATE {action}"
                );
            }
            statements.push(format!("CREATE TABLE t{at} (id INTEGER NOT NULL, a INTEGER, b INTEGER NOT NULL, n INTEGER, s {text}, PRIMARY KEY ({keys})"));
            for (name, columns) in ["a", "b, n", "s"].into_iter().enumerate() {
                if self.random.u8(..4) > 0 {
                    statements.push(format!("CREATE INDEX i{at}{name} ON t{at} ({columns})"));
                }
            }
        }
        let view = self.pick(&[
            "SELECT * FROM t0 WHERE id IN (1, 2, 3)",
            "SELECT x.id, x.a, y.b, y.n, x.s FROM t1 x LEFT JOIN t2 y ON y.id = x.a",
            "SELECT * FROM t0 ORDER BY id LIMIT 2",
        ]);
        statements.push(format!("CREATE VIEW v AS {view}"));
        statements.join(";\n")
    }

    fn literal(&mut self, column: &str) -> String {
        match column {
            "a" | "n" | "s" if self.random.u8(..8) == 0 => "NULL".into(),
            "s" => format!("'{}'", self.pick(&TEXTS)),
            _ => self.random.i32(1..=4).to_string(),
        }
    }

    pub fn write(&mut self) -> String {
        let table = self.table();
        let [target, filter] = [(); 2].map(|()| self.pick(&["id", "a", "b", "n", "s"]));
        let condition = format!("{filter} = {}", self.literal(filter));
        let row = ["id", "a", "b", "n", "s"].map(|column| self.literal(column)).join(", ");
        match self.random.u8(..10) {
            0 => format!("DELETE FROM {table} WHERE {condition}"),
            1 if self.engine != Engine::Postgres => format!("REPLACE INTO {table} VALUES ({row})"),
            1..=4 => format!("INSERT INTO {table} VALUES ({row})"),
            _ => {
                format!("UPDATE {table} SET {target} = {} WHERE {condition}", self.literal(target))
            }
        }
    }

    /// It has one column of text. Each piece is made in the order of the text, for the placeholders' sake.
    pub fn statement(&mut self) -> (String, Vec<Bound>) {
        self.aliases = 0;
        let with = match self.random.u8(..10) {
            0 => "WITH t1 AS (SELECT id, b AS a, a AS b, n, s FROM t0) ",
            _ => "",
        };
        let mut sql = with.to_owned() + &self.select();
        if self.random.u8(..10) == 0 {
            sql = format!("{sql} UNION ALL {}", self.select());
        }
        (sql, std::mem::take(&mut self.bound))
    }

    fn alias(&mut self) -> String {
        self.aliases += 1;
        format!("x{}", self.aliases)
    }

    fn select(&mut self) -> String {
        let aliases = Vec::from_iter((0..self.pick(&[1, 1, 2, 2, 3])).map(|_| self.alias()));
        let mut outputs = Vec::new();
        for _ in 0..self.random.u8(1..4) {
            let alias = self.pick(&aliases);
            outputs.push(match self.random.u8(..8) {
                0 => format!("coalesce({alias}.s, '-')"),
                1 => format!("({})", self.subquery("count(*)", &aliases, 1)),
                _ => format!("coalesce({alias}.{}, 0)", self.pick(&NUMBERS)),
            });
        }
        let mut from = self.source(&aliases[0]);
        for count in 2..=aliases.len() {
            let full = if self.engine == Engine::MySql { "LEFT JOIN" } else { "FULL JOIN" };
            let join = self.pick(&["JOIN", "JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", full]);
            from += &format!(" {join} {}", self.source(&aliases[count - 1]));
            if aliases.len() == 2 && self.random.u8(..5) == 0 {
                from += &format!(" USING ({})", self.pick(&NUMBERS));
                continue;
            }
            from += &format!(" ON {}", self.link(&aliases[count - 1], &aliases[..count - 1]));
            if self.random.bool() {
                from += &format!(" AND {}", self.atom(&aliases[..count], 1));
            }
        }
        let filter = if self.random.u8(..6) == 0 {
            String::new()
        } else {
            format!(" WHERE {}", self.condition(&aliases))
        };
        format!("SELECT concat_ws('|', {}, '') FROM {from}{filter}", outputs.join(", "))
    }

    fn source(&mut self, alias: &str) -> String {
        let table = self.table();
        match self.random.u8(..14) {
            0 => format!("v {alias}"),
            1 => format!("(SELECT * FROM {table} ORDER BY id, b, a, n LIMIT 2) {alias}"),
            2 => format!("(SELECT id, a, b, count(*) OVER () AS n, s FROM {table}) {alias}"),
            _ => format!("{table} {alias}"),
        }
    }

    fn link(&mut self, own: &str, others: &[String]) -> String {
        let other = self.pick(others);
        if self.random.u8(..5) == 0 {
            return format!("{own}.s = {other}.s");
        }
        format!("{own}.{} = {other}.{}", self.pick(&NUMBERS), self.pick(&NUMBERS))
    }

    fn subquery(&mut self, output: &str, outer: &[String], depth: u8) -> String {
        // Sometimes it hides an outer alias.
        let alias = if self.random.u8(..8) == 0 { self.pick(outer) } else { self.alias() };
        let source = self.source(&alias);
        let condition = if self.random.bool() {
            self.link(&alias, outer)
        } else {
            self.atom(&[alias], depth + 1)
        };
        format!("SELECT {output} FROM {source} WHERE {condition}")
    }

    fn condition(&mut self, aliases: &[String]) -> String {
        let forms = [
            "@",
            "@",
            "@",
            "@ AND @",
            "@ AND @",
            "@ OR @",
            "@ AND @ OR @",
            "@ AND (@ OR @)",
            "NOT @",
            "NOT (@ AND @)",
        ];
        let form = self.pick(&forms);
        form.chars().map(|c| if c == '@' { self.atom(aliases, 0) } else { c.to_string() }).collect()
    }

    fn value(&mut self, column: &str) -> String {
        if self.random.bool() {
            return self.literal(column);
        }
        let value = if column == "s" {
            Bound::Text(self.pick(&TEXTS).into())
        } else {
            Bound::Number(self.random.i32(1..=4))
        };
        self.bound.push(value);
        "?".into()
    }

    fn atom(&mut self, aliases: &[String], depth: u8) -> String {
        let name = self.pick(&["id", "id", "a", "b", "n", "s"]);
        let alias = self.pick(aliases);
        let column = if self.aliases == 1 && self.random.bool() {
            name.into()
        } else {
            format!("{alias}.{name}")
        };
        match self.random.u8(..if depth < 2 { 14 } else { 12 }) {
            0 => format!("{column} IS NULL"),
            1 => format!("{column} <> {}", self.value(name)),
            2 => format!("{column} NOT IN ({})", self.value(name)),
            3 if self.engine == Engine::Postgres && name != "s" => {
                format!("{column} = ANY (ARRAY[{}, 2])", self.value(name))
            }
            3 if self.engine == Engine::Sqlite && name != "s" => {
                self.bound.push(Bound::Text(format!("[{}, 2]", self.random.i32(1..=4))));
                format!("{column} IN (SELECT value FROM json_each(?))")
            }
            3 | 4 => format!("{column} IN ({}, {})", self.value(name), self.value(name)),
            // Only PostgreSQL refuses to compare text with a number.
            5 if self.engine != Engine::Postgres => {
                format!("{column} = {}", self.pick(&["1", "0", "'1'", "'1a'", "1.0"]))
            }
            6 => self.link(&alias, aliases),
            12 => format!("EXISTS ({})", self.subquery("1", aliases, depth)),
            13 => format!("NOT EXISTS ({})", self.subquery("1", aliases, depth)),
            _ => format!("{column} = {}", self.value(name)),
        }
    }
}
