//! Markdown tables, and the targets that their figures are held to.

use std::fmt::{self, Display, Formatter};

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

impl Target {
    pub fn is_met_by(self, value: f64) -> bool {
        match self {
            Self::AtLeast(bound) => value >= bound,
            Self::AtMost(bound) => value <= bound,
        }
    }
}

impl Display for Target {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::AtLeast(bound) => write!(f, "≥ {bound}"),
            Self::AtMost(bound) => write!(f, "≤ {bound}"),
        }
    }
}

/// A figure with about three significant digits. NaN stands for a peer that failed.
pub fn figure(value: f64) -> String {
    if value.is_nan() {
        return "failed".into();
    }
    let decimals = match value.abs() {
        100.0.. => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}

pub fn times(ratio: f64) -> String {
    if ratio.is_nan() { figure(ratio) } else { format!("{}x", figure(ratio)) }
}

pub struct Table {
    title: String,
    note: String,
    /// The first one is the header.
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(title: &str, note: &str, header: &[&str]) -> Self {
        Self {
            title: title.to_owned(),
            note: note.to_owned(),
            rows: vec![header.iter().map(|&name| name.to_owned()).collect()],
        }
    }

    /// Adds a row. Cells left out at its end stay empty.
    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        let mut row = Vec::from_iter(cells);
        row.resize(self.rows[0].len(), String::new());
        self.rows.push(row);
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let widths: Vec<usize> = (0..self.rows[0].len())
            .map(|column| self.rows.iter().map(move |row| row[column].chars().count()))
            .map(|lengths| lengths.fold(3, usize::max))
            .collect();
        let rule = widths.iter().map(|&width| "-".repeat(width)).collect();
        writeln!(f, "## {}\n\n{}", self.title, self.note)?;
        for row in [&self.rows[0], &rule].into_iter().chain(&self.rows[1..]) {
            write!(f, "\n|")?;
            for (cell, width) in row.iter().zip(&widths) {
                write!(f, " {cell:width$} |")?;
            }
        }
        Ok(())
    }
}
