//! Each test runs on a real PostgreSQL, MariaDB or MySQL, and SQLite, beside a real Redis.

macro_rules! on_each_database {
    ($($(#[$attribute:meta])? async fn $name:ident($stage:ident) $body:block)*) => {$(
        mod $name {
            use super::*;
            on_each_database!(@one postgres Postgres $stage $body $($attribute)?);
            on_each_database!(@one mysql MySql $stage $body $($attribute)?);
            on_each_database!(@one sqlite Sqlite $stage $body $($attribute)?);
        }
    )*};
    (@one $test:ident $engine:ident $stage:ident $body:block $($attribute:meta)?) => {
        $(#[$attribute])?
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $test() {
            #[allow(unused_mut, reason = "only some tests restart a server")]
            let mut $stage = $crate::stage::Stage::<sqlx::$engine>::new(test_servers::Engine::$engine).await;
            $body
        }
    };
}

mod costs;
mod faults;
mod harmless;
mod hidden;
mod history;
mod installing;
mod spellings;
mod stage;
mod upgrade;
mod watched;
mod writes;
