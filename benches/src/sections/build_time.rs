//! What each attribute adds to the build of a program with 200 cached functions.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::bench::{Bench, Sampler};
use crate::report::{Table, Target, figure, times};

const HERE: &str = env!("CARGO_MANIFEST_DIR");
/// Functions that return the same type, and so share its generic code.
const FUNCTIONS_PER_TYPE: u64 = 10;

/// A program's name, and the attribute on its functions; `$n` is the function's number.
const PROGRAMS: [(&str, &str); 4] = [
    ("plain", ""),
    (
        "ours",
        r#"#[cached_runtime::two_level_cached(key = "f$n:<id>", l1_ttl = "5s", l2_ttl = "30m")]"#,
    ),
    (
        "cached-on-redis",
        "#[cached::macros::concurrent_cached(redis = true, ttl_secs = 1800, \
         map_error = |error| error.to_string())]",
    ),
    ("cached-in-memory", "#[cached::macros::concurrent_cached(max_size = 10000, ttl_secs = 5)]"),
];

/// A program that calls each function, since an async function that nobody awaits is not compiled.
fn source(attribute: &str, functions: u64) -> String {
    let (mut items, mut calls) = (String::new(), String::new());
    for n in 0..functions {
        let row = format!("Row{}", n / FUNCTIONS_PER_TYPE);
        if n % FUNCTIONS_PER_TYPE == 0 {
            items += &format!(
                "#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
                 struct {row} {{ id: u64, name: String, tags: Vec<String> }}\n"
            );
        }
        items += &attribute.replace("$n", &n.to_string());
        items += &format!(
            "async fn f{n}(id: u64) -> Result<{row}, String> {{
                 Ok({row} {{ id, name: id.to_string(), tags: Vec::new() }})
             }}\n"
        );
        calls += &format!("poll(f{n}({n}));\n");
    }
    format!(
        "{items}
         fn poll(future: impl Future) {{
             let mut context = std::task::Context::from_waker(std::task::Waker::noop());
             let _ = std::pin::pin!(future).poll(&mut context);
         }}
         fn main() {{ {calls} }}"
    )
}

/// A package under `target/`, where its dependencies stay built from one run to the next.
fn package() -> Result<PathBuf> {
    let folder = Path::new(HERE).join("target/build-time");
    fs::create_dir_all(folder.join("src/bin"))?;
    let manifest = r#"
        [package]
        name = "build-time"
        edition = "2024"
        [workspace]
        [dependencies]
        cached-runtime = { path = "../../../cached-runtime" }
        cached = { version = "4", features = ["redis_tokio"] }
        serde = { version = "1", features = ["derive"] }
    "#;
    fs::write(folder.join("Cargo.toml"), manifest)?;
    // The same versions as everywhere else in the benchmark.
    fs::copy(Path::new(HERE).join("Cargo.lock"), folder.join("Cargo.lock"))?;
    Ok(folder)
}

/// Seconds to build `source`. Writing the file is what makes cargo build it again.
fn build(package: &Path, name: &str, source: &str) -> Result<f64> {
    fs::write(package.join(format!("src/bin/{name}.rs")), source)?;
    let start = Instant::now();
    let output = Command::new("cargo")
        .args(["build", "--quiet", "--bin", name])
        .env("CARGO_INCREMENTAL", "0")
        .current_dir(package)
        .output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{name} does not build:\n{errors}");
    Ok(start.elapsed().as_secs_f64())
}

pub fn run(bench: &Bench) -> Result<()> {
    let (package, functions) = (&package()?, bench.scaled(200));
    bench.begin("building dependencies", 0);
    build(package, "plain", &source("", 1))?;
    let mut samplers = PROGRAMS.map(|(name, attribute)| -> Sampler<1> {
        let source = source(attribute, functions);
        Box::new(move || Ok([build(package, name, &source)?]))
    });
    let seconds = bench.interleave("building", 3, &mut samplers)?.concat();

    let mut table = Table::new(
        "Build time",
        &format!(
            "Seconds to compile and link {functions} cached functions, ten for each return type: \
             debug profile, not incremental, dependencies already built."
        ),
        &["Program", "Time", "Added", "Ours / theirs", "Target"],
    );
    let added = |place: usize| seconds[place] - seconds[0];
    for (place, (name, _)) in PROGRAMS.into_iter().enumerate() {
        let mut cells = vec![name.into(), figure(seconds[place]), figure(added(place))];
        if name.starts_with("cached") {
            let ratio = added(1) / added(place);
            cells.extend([times(ratio), bench.judge(ratio, Target::AtMost(0.5))]);
        }
        table.row(cells);
    }
    bench.print(&table);
    Ok(())
}
