//! A database, and its own command-line client. Its user `app` is no superuser.

use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::{Port, wait_until};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Engine {
    /// The system's, unless `POSTGRES_BIN` names a folder with its programs.
    Postgres,
    /// MariaDB, unless `MYSQL_BIN` names a folder with `mysqld` and `mysql`.
    MySql,
    Sqlite,
}

pub struct SqlServer {
    pub engine: Engine,
    port: Port,
    directory: TempDir,
    process: Option<Child>,
}

impl SqlServer {
    pub fn start(engine: Engine) -> Self {
        let directory = tempfile::tempdir().expect("a temporary directory");
        let mut server = Self { engine, port: Port::reserve(), directory, process: None };
        let data = server.path("data");
        let set_up: &[&str] = match engine {
            Engine::Postgres => {
                run(server.program("initdb").args([
                    "-D",
                    &data,
                    "-U",
                    "root",
                    "-A",
                    "trust",
                    "-E",
                    "UTF8",
                    "--no-sync",
                ]));
                &["CREATE USER app", "CREATE DATABASE app OWNER app"]
            }
            Engine::MySql => {
                let (mut program, options): (_, &[&str]) = match mysql_program("mysqld") {
                    Some(mysqld) => {
                        (Command::new(mysqld), &["--initialize-insecure", "--user=root"])
                    }
                    None => (
                        server.program("mariadb-install-db"),
                        &["--auth-root-authentication-method=normal", "--skip-test-db"],
                    ),
                };
                run(program.arg("--no-defaults").args(options).arg(format!("--datadir={data}")));
                &[
                    "CREATE DATABASE app CHARSET utf8mb4; CREATE USER app; GRANT ALL ON app.* TO app; GRANT PROCESS ON *.* TO app",
                ]
            }
            Engine::Sqlite => &["PRAGMA journal_mode = WAL"],
        };
        server.restart();
        set_up.iter().for_each(|sql| _ = server.sql_as_root(sql));
        server
    }

    pub fn url(&self) -> String {
        match self.engine {
            Engine::Postgres => format!("postgres://app@127.0.0.1:{}/app", self.port),
            Engine::MySql => format!("mysql://app@127.0.0.1:{}/app", self.port),
            Engine::Sqlite => format!("sqlite://{}", self.path("app.db")),
        }
    }

    /// Runs statements in the database's own client, and gives what it has printed. Names are
    /// quoted with `"` on all three.
    pub fn sql(&self, sql: &str) -> String {
        run(&mut self.client("app", sql))
    }

    /// As the superuser, outside the database `app`.
    pub fn sql_as_root(&self, sql: &str) -> String {
        run(&mut self.client("root", sql))
    }

    /// Like [`sql`](Self::sql), for the text of a migration.
    pub fn script(&self, sql: &str) {
        let mut client = self.client("app", sql);
        if self.engine == Engine::MySql {
            client.arg("--delimiter=#end");
        }
        run(&mut client);
    }

    /// With the database's own tool.
    pub fn back_up(&self) {
        let file = self.path("backup");
        let port = self.port.to_string();
        match self.engine {
            Engine::Postgres => {
                run(self.program("pg_dump").args(["-Fc", "-f", &file, &self.url()]))
            }
            Engine::MySql => run(Command::new(
                mysql_program("mysqldump").unwrap_or("mariadb-dump".into()),
            )
            .args([
                "--no-defaults",
                "-h127.0.0.1",
                "-P",
                &port,
                "-uapp",
                "--hex-blob",
                "-r",
                &file,
                "app",
            ])),
            Engine::Sqlite => self.sql(&format!(".backup {file}")),
        };
    }

    pub fn restore(&self) {
        let file = self.path("backup");
        match self.engine {
            Engine::Postgres => {
                run(self.program("pg_restore").args(["--clean", "-d", &self.url(), &file]))
            }
            Engine::MySql => self.sql(&std::fs::read_to_string(file).expect("there is a backup")),
            Engine::Sqlite => self.sql(&format!(".restore {file}")),
        };
    }

    /// Stops it as a crash would, and starts it again.
    pub fn restart(&mut self) {
        self.kill();
        let (data, port) = (self.path("data"), self.port.to_string());
        let mut command;
        match (self.engine, mysql_program("mysqld")) {
            (Engine::Sqlite, _) => return,
            (Engine::Postgres, _) => {
                command = self.program("postgres");
                command.args(["-D", &data, "-p", &port, "-k", "", "-h", "127.0.0.1"]);
            }
            (Engine::MySql, Some(mysqld)) => {
                command = Command::new(mysqld);
                command.args([
                    "--no-defaults",
                    "--user=root",
                    "--mysqlx=off",
                    "--log-bin-trust-function-creators",
                ]);
            }
            (Engine::MySql, None) => {
                command = self.program("mariadbd");
                command.args(["--no-defaults", "--skip-name-resolve"]);
            }
        }
        if self.engine == Engine::MySql {
            command.args([
                "--bind-address=127.0.0.1".into(),
                format!("--datadir={data}"),
                format!("--port={port}"),
                format!("--socket={}", self.path("socket")),
            ]);
        }
        self.process =
            Some(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().expect("it starts"));
        wait_until("the database is ready", || {
            self.client("root", "SELECT 1").output().is_ok_and(|out| out.status.success())
        });
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            // PostgreSQL has to take its children with it.
            let signal = if self.engine == Engine::Postgres { "QUIT" } else { "KILL" };
            run(Command::new("sh").args(["-c", &format!("kill -{signal} {}", process.id())]));
            let _ = process.wait();
        }
    }

    fn path(&self, name: &str) -> String {
        self.directory.path().join(name).display().to_string()
    }

    /// A server's program. Neither runs as root, so root has `nobody` run it.
    fn program(&self, name: &str) -> Command {
        const NOBODY: u32 = 65_534;
        let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let folders =
            versions.map(|version| version.path().join("bin")).chain(["/usr/sbin".into()]);
        let found = folders.map(|folder| folder.join(name)).filter(|path| path.exists()).max();
        let chosen = std::env::var("POSTGRES_BIN").map(|folder| PathBuf::from(folder).join(name));
        let found = chosen.ok().filter(|path| path.exists()).or(found);
        let mut command = Command::new(found.unwrap_or(PathBuf::from(name)));
        if [0, NOBODY].contains(&self.directory.path().metadata().expect("it exists").uid()) {
            chown(&self.directory, Some(NOBODY), Some(NOBODY)).expect("root may");
            command.uid(NOBODY).gid(NOBODY);
        }
        // MariaDB deletes the temporary tables that it finds when it starts.
        command.current_dir(&self.directory).env("TMPDIR", self.directory.path());
        command
    }

    fn client(&self, user: &str, sql: &str) -> Command {
        let (port, is_app, file) = (self.port.to_string(), user == "app", self.path("app.db"));
        let quoting = format!("SET sql_mode = CONCAT(@@sql_mode, ',ANSI_QUOTES'); {sql}");
        let mysql = mysql_program("mysql").unwrap_or("mariadb".into());
        let words: Vec<&str> = match self.engine {
            Engine::Postgres => {
                let database = if is_app { "app" } else { "postgres" };
                vec![
                    "psql",
                    "-XAtq",
                    "-h",
                    "127.0.0.1",
                    "-p",
                    &port,
                    "-U",
                    user,
                    "-d",
                    database,
                    "-c",
                    sql,
                ]
            }
            Engine::MySql => {
                let database = if is_app { "app" } else { "mysql" };
                vec![
                    &mysql,
                    "--no-defaults",
                    "--default-character-set=utf8mb4",
                    "-N",
                    "-h127.0.0.1",
                    "-P",
                    &port,
                    "-u",
                    user,
                    database,
                    "-e",
                    &quoting,
                ]
            }
            Engine::Sqlite => vec![
                "sqlite3",
                "-bail",
                "-cmd",
                ".timeout 30000",
                "-cmd",
                "PRAGMA foreign_keys = ON",
                &file,
                sql,
            ],
        };
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).env("PGCLIENTENCODING", "UTF8");
        command
    }
}

impl Drop for SqlServer {
    fn drop(&mut self) {
        self.kill();
    }
}

fn mysql_program(name: &str) -> Option<String> {
    Some(format!("{}/{name}", std::env::var("MYSQL_BIN").ok()?))
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| {
        panic!("cannot run {command:?} ({error}); `tests/run` installs it")
    });
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().into()
}
