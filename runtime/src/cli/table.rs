//! Columns of text.

use std::time::Duration;

use dago_common::text::printable;

/// Lines up `rows`. Whatever a cell holds, it stays text and on its line.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<String>> =
        rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect()).collect();
    let width =
        |column: usize| rows.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max();
    let widths: Vec<usize> = (0..).map_while(width).collect();
    let line = |row: &Vec<String>| {
        let (last, others) = row.split_last()?;
        let padded: String =
            others.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        Some(format!("{padded}{last}").trim_end().to_owned() + "\n")
    };
    rows.iter().filter_map(line).collect()
}

pub fn row<const N: usize>(cells: [&dyn ToString; N]) -> Vec<String> {
    cells.iter().map(|cell| cell.to_string()).collect()
}

/// A length of time, to two or three figures.
pub fn brief(time: Duration) -> String {
    match time.as_secs() {
        0 => format!("{}ms", time.as_millis()),
        1..60 => format!("{:.1}s", time.as_secs_f64()),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ 3600..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86_400, seconds / 3600 % 24),
    }
}
