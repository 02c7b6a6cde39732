//! Accounting: what the visits in the log have used.

use serde::Serialize;

use super::Line;

#[derive(Debug, Clone, Copy, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Period {
    Hour,
    Day,
    Month,
    Year,
    All,
}

impl Period {
    pub const NAMES: [&str; 5] = ["hour", "day", "month", "year", "all"];

    /// The one that `line` falls in, in UTC.
    pub fn of(self, line: &Line) -> String {
        let example = match self {
            Self::Hour => "2001-02-03T04",
            Self::Day => "2001-02-03",
            Self::Month => "2001-02",
            Self::Year => "2001",
            Self::All => return "all".to_owned(),
        };
        line.time.to_string()[..example.len()].to_owned()
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Sums {
    pub visits: u64,
    pub cpu_seconds: f64,
    pub wall_seconds: f64,
    /// Of the largest visit.
    pub peak_memory_bytes: u64,
    /// Each visit's peak times its wall time.
    pub memory_byte_seconds: f64,
    pub output_bytes: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

impl Sums {
    /// Adds a visit's `end` line.
    pub fn add(&mut self, line: &Line) {
        let number = |key| line.detail.get(key).and_then(|value| value.as_f64()).unwrap_or(0.0);
        self.visits += 1;
        self.cpu_seconds += number("cpu_seconds");
        self.wall_seconds += number("wall_seconds");
        self.peak_memory_bytes = self.peak_memory_bytes.max(number("peak_memory_bytes") as u64);
        self.memory_byte_seconds += number("peak_memory_bytes") * number("wall_seconds");
        self.output_bytes += number("output_bytes") as u64;
        self.sent_bytes += number("sent_bytes") as u64;
        self.received_bytes += number("received_bytes") as u64;
    }
}
