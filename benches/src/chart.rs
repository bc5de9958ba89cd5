//! Horizontal bar charts, as SVG.

use std::fmt::{self, Display, Formatter};

use crate::report::figure;

const WIDTH: usize = 720;
const TITLE_HEIGHT: usize = 44;
const ROW_HEIGHT: usize = 28;
const LABEL_WIDTH: f64 = 210.0;
const LONGEST_BAR: f64 = 440.0;

pub struct Chart<'a> {
    pub title: &'a str,
    /// The first one is ours, and is highlighted.
    pub bars: Vec<(&'a str, f64)>,
}

impl Display for Chart<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let height = TITLE_HEIGHT + ROW_HEIGHT * self.bars.len() + 8;
        let largest = self.bars.iter().map(|bar| bar.1).fold(f64::MIN, f64::max);
        // The background is painted so that the text can be read on a dark page.
        writeln!(
            f,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="14">
<rect width="100%" height="100%" fill="white"/>
<text x="12" y="26" font-weight="bold">{}</text>"#,
            self.title,
        )?;
        for (row, &(label, value)) in self.bars.iter().enumerate() {
            let top = TITLE_HEIGHT + ROW_HEIGHT * row;
            let length = LONGEST_BAR * value / largest;
            let colour = if row == 0 { "#0969da" } else { "#afb8c1" };
            writeln!(
                f,
                r#"<g transform="translate({LABEL_WIDTH} {top})">
  <text x="-8" y="15" text-anchor="end">{label}</text>
  <rect width="{length:.1}" height="20" fill="{colour}"/>
  <text x="{length:.1}" dx="6" y="15">{}</text>
</g>"#,
                figure(value),
            )?;
        }
        writeln!(f, "</svg>")
    }
}
