//! A write drops the entries that it can change, and leaves the rest.

use cached_sqlx::Scope;
use test_servers::Engine;

use super::{SHOP, all_tables, has_loaded, placeholders, watch};
use crate::stage::connect;

/// Each is given the number 1.
const READERS: [(&str, &str); 9] = [
    ("key", "SELECT * FROM product WHERE id = ?"),
    ("absent", "SELECT * FROM product WHERE id IN (9, 10) AND price < ?"),
    ("slug", "SELECT id FROM product WHERE slug = 'two' AND price < ?"),
    (
        "join",
        "SELECT p.price, b.name FROM product p JOIN brand b ON b.id = p.category_id WHERE p.id = ?",
    ),
    (
        "left",
        "SELECT r.stars FROM product p LEFT JOIN review r ON r.product_id = p.id WHERE p.id = ?",
    ),
    (
        "inner",
        "SELECT (SELECT count(*) FROM review WHERE product_id = p.id) FROM product p WHERE p.id = ?",
    ),
    ("pair", "SELECT count FROM stock WHERE shop = 1 AND product_id = ?"),
    ("scan", "SELECT count(*) FROM product WHERE category_id > ?"),
    ("view", "SELECT * FROM cheap WHERE id > ?"),
];

on_each_database! {
    async fn each_write_drops_only_what_it_can_change(stage) {
        stage.db.sql(SHOP);
        let (cache, db) = watch(&stage, &all_tables()).await;
        let loaded = async |cache| {
            let mut names = Vec::new();
            for (name, sql) in READERS {
                let query = async || {
                    sqlx::query(placeholders(stage.db.engine, sql)).bind(1_i32).fetch_all(&db).await.unwrap();
                };
                if has_loaded(cache, name, query).await {
                    names.push(name);
                }
            }
            names.join(" ")
        };
        assert_eq!(loaded(&cache).await, READERS.map(|reader| reader.0).join(" "));
        let other = connect(&stage.redis.url()).await;
        assert_eq!(loaded(&other).await, "", "a first load reaches Redis");

        let steps = [
            ("UPDATE product SET price = 1 WHERE id = 3", "view"),
            ("UPDATE product SET price = 1 WHERE id = 2", "slug view"),
            ("UPDATE product SET category_id = 8 WHERE id = 1", "key join left inner scan"),
            ("INSERT INTO product VALUES (9, 'nine', 7, 0)", "absent scan view"),
            ("UPDATE brand SET motto = 'new'", ""),
            ("UPDATE brand SET name = 'new' WHERE id = 8", "join"),
            ("INSERT INTO review VALUES (1, 2, 5)", ""),
            ("UPDATE review SET product_id = 1", "left inner"),
            ("UPDATE stock SET count = 1 WHERE product_id = 2", ""),
            ("DELETE FROM stock WHERE product_id = 1", "pair"),
        ];
        for (step, expected) in steps {
            stage.db.sql(step);
            db.catch_up().await.unwrap();
            assert_eq!(loaded(&cache).await, expected, "{step}");
        }

        let report = db.report();
        let brand = &report.functions["statement:<name>"].tables["brand"];
        assert!(matches!(brand.scopes.first(), Some(Scope::Table(_))) && brand.invalidations == 1, "{report}");
        assert!(report.to_string().contains("review: by row (product_id); invalidations: 1"), "{report}");

        stage.db.sql("DROP VIEW cheap; CREATE VIEW cheap AS SELECT id, stars AS price FROM review");
        db.catch_up().await.unwrap();
        let after = loaded(&cache).await;
        assert!(after == "view" || (stage.db.engine == Engine::Sqlite && after.ends_with("view")), "{after}");
        stage.db.sql("UPDATE review SET stars = 1, product_id = 3");
        db.catch_up().await.unwrap();
        assert_eq!(loaded(&cache).await, "left inner view");
    }

    async fn statements_that_are_easy_to_misread(stage) {
        stage.db.sql("CREATE TABLE note (id INTEGER PRIMARY KEY, text TEXT); INSERT INTO note VALUES (1, 'a'), (2, 'a')");
        let mut cases = vec![
            ("SELECT id, text \"text!\" FROM note", "UPDATE note SET text = 'b'", true),
            ("SELECT text FROM note WHERE (id, text) = (1, 'b')", "UPDATE note SET text = 'c' WHERE id = 2", false),
        ];
        match stage.db.engine {
            Engine::Postgres => {
                stage.db.sql("CREATE TYPE state AS ENUM ('new', 'old'); CREATE TABLE job (state state); CREATE INDEX ON job (state)");
                cases.push(("SELECT * FROM job WHERE state = 'new'::state", "INSERT INTO job VALUES ('old')", false));
                cases.push(("SELECT * FROM job WHERE state = CAST('new' AS state)", "INSERT INTO job VALUES ('new')", true));
            }
            Engine::MySql => {
                stage.db.sql("CREATE TABLE part (k INTEGER, v INTEGER) PARTITION BY HASH (k) PARTITIONS 2; INSERT INTO part VALUES (1, 1)");
                cases.push(("SELECT v FROM part PARTITION (p1)", "UPDATE part SET k = 2", true));
            }
            Engine::Sqlite => cases.push((
                "SELECT c.text FROM product a, product b JOIN note c USING (id) WHERE b.id = 1",
                "UPDATE note SET text = 'd' WHERE id = 2",
                true,
            )),
        }
        let (cache, db) = watch(&stage, &all_tables()).await;
        for (read, write, is_dropped) in cases {
            let query = async || drop(sqlx::raw_sql(read).fetch_all(&db).await.unwrap());
            assert_eq!([has_loaded(&cache, read, &query).await, has_loaded(&cache, read, &query).await], [true, false], "{read}");
            stage.db.sql(write);
            db.catch_up().await.unwrap();
            assert_eq!(has_loaded(&cache, read, &query).await, is_dropped, "{read}");
        }
    }

    async fn text_and_uuids_are_looked_up_as_the_database_compares_them(stage) {
        let (id_type, text) = match stage.db.engine {
            Engine::Postgres => ("UUID", "citext"),
            Engine::MySql => ("BINARY(16)", "VARCHAR(20)"),
            Engine::Sqlite => ("BLOB", "TEXT COLLATE NOCASE"),
        };
        if stage.db.engine == Engine::Postgres {
            stage.db.sql("CREATE EXTENSION citext");
        }
        stage.db.sql(&format!("CREATE TABLE account (id {id_type} PRIMARY KEY, name {text} UNIQUE)"));
        let (cache, db) = watch(&stage, &all_tables()).await;
        let sql = |sql| placeholders(stage.db.engine, sql);
        let loaded = async || {
            let by_id = sqlx::query(sql("SELECT * FROM account WHERE id = ?")).bind(uuid::Uuid::from_u128(2));
            let by_name = sqlx::query("SELECT * FROM account WHERE name = 'secret-token'");
            [
                has_loaded(&cache, "id", async || drop(by_id.fetch_optional(&db).await.unwrap())).await,
                has_loaded(&cache, "name", async || drop(by_name.fetch_optional(&db).await.unwrap())).await,
            ]
        };
        loaded().await;
        let accent = stage.db.engine != Engine::Sqlite;
        for (id, name, expected) in [(1, "other", [false; 2]), (2, "é", [true, accent]), (3, "Secret-Token", [false, true])] {
            let insert = sqlx::query(sql("INSERT INTO account VALUES (?, ?)")).bind(uuid::Uuid::from_u128(id)).bind(name);
            insert.execute(&db).await.unwrap();
            assert_eq!(loaded().await, expected, "{name}");
        }
        assert!(!stage.redis.command(&["KEYS", "*"]).to_lowercase().contains("secret"));
    }
}
