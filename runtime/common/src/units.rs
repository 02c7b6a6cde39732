//! Sizes, lengths of time and shares of a CPU as people type them, in flags and in TOML.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Error, Result, ensure};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Reads a string or a bare number through the type's `FromStr`.
pub fn parse_text<'de, T: FromStr<Err = Error>, D: Deserializer<'de>>(
    input: D,
) -> Result<T, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a number")]
    enum Typed {
        Text(String),
        Number(f64),
    }
    let text = match Typed::deserialize(input)? {
        Typed::Text(text) => text,
        Typed::Number(number) => number.to_string(),
    };
    text.parse().map_err(|error| de::Error::custom(format!("{error:#}")))
}

/// Stores a type as the text that its `Display` writes and its `FromStr` reads.
#[macro_export]
macro_rules! stored_as_text {
    ($($type:ty),+) => {$(
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
                output.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                $crate::units::parse_text(input)
            }
        }
    )+};
}

stored_as_text!(Size, Span, Cores);

/// A number of bytes. Every unit is a power of 1024, as in Docker.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub struct Size(pub u64);

const UNITS: [(&str, u32); 5] = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10), ("B", 0)];

impl Size {
    /// The largest that can be written, and more than any disk holds.
    pub const ANY: Self = Self(1 << 50);

    pub const fn mebibytes(count: u64) -> Self {
        Self(count << 20)
    }

    /// For tables and progress: not exact, but short.
    pub fn rounded(self) -> String {
        match UNITS.iter().find(|(_, shift)| *shift > 0 && self.0 >> shift > 0) {
            Some((unit, shift)) => format!("{:.1}{unit}", self.0 as f64 / (1u64 << shift) as f64),
            None => self.to_string(),
        }
    }
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let problem = || format!("{text:?} is not a size; write it like 256MiB or 1.5G");
        let lower = text.trim().to_ascii_lowercase();
        let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
        let shift = match unit {
            "" | "b" => 0,
            "k" | "kb" | "ki" | "kib" => 10,
            "m" | "mb" | "mi" | "mib" => 20,
            "g" | "gb" | "gi" | "gib" => 30,
            "t" | "tb" | "ti" | "tib" => 40,
            _ => return Err(Error::msg(problem())),
        };
        let bytes =
            number.trim().parse::<f64>().ok().with_context(problem)? * (1u64 << shift) as f64;
        ensure!((0.0..=Self::ANY.0 as f64).contains(&bytes), "{text} is not between 0 and 1024TiB");
        Ok(Self(bytes as u64))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let exact = UNITS.iter().find(|(_, shift)| self.0 > 0 && self.0.trailing_zeros() >= *shift);
        let (unit, shift) = exact.unwrap_or(&("B", 0));
        write!(out, "{}{unit}", self.0 >> shift)
    }
}

/// A length of time. A bare number is seconds.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub struct Span(pub Duration);

impl Span {
    pub const fn seconds(count: u64) -> Self {
        Self(Duration::from_secs(count))
    }
}

impl FromStr for Span {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let span = match lower.parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            Err(_) => humantime::parse_duration(&lower).ok(),
        };
        let span =
            span.with_context(|| format!("{text:?} is not a time; write it like 90s or 2h"))?;
        ensure!(!span.is_zero(), "a time must be above zero; there is no \"unlimited\"");
        ensure!(span.as_secs() <= 3650 * 86_400, "{text} is over ten years");
        Ok(Self(span))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_duration(self.0).fmt(out)
    }
}

/// A share of the machine's CPUs: 1 is one whole core.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub struct Cores(pub f64);

impl FromStr for Cores {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let cores = text.trim().parse().ok().filter(|cores| (0.01..=4096.0).contains(cores));
        cores
            .map(Self)
            .with_context(|| format!("{text:?} is not a number of cores from 0.01 to 4096"))
    }
}

impl fmt::Display for Cores {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// A moment by the wall clock, stored as RFC 3339 text.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub SystemTime);

impl Time {
    pub fn now() -> Self {
        Self(SystemTime::now().max(UNIX_EPOCH))
    }

    /// Zero if `earlier` is later: the clocks of hosts differ.
    pub fn since(self, earlier: Self) -> Duration {
        self.0.duration_since(earlier.0).unwrap_or_default()
    }

    pub fn age(self) -> Duration {
        Self::now().since(self)
    }
}

impl fmt::Display for Time {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_rfc3339_seconds(self.0).fmt(out)
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(&humantime::format_rfc3339_millis(self.0))
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        humantime::parse_rfc3339(&String::deserialize(input)?).map(Self).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_the_same_however_it_is_spelled() {
        for text in ["256M", "256m", "256MiB", "256 MB", " 0.25g ", "268435456", "256Mi"] {
            assert_eq!(text.parse::<Size>().unwrap().to_string(), "256MiB", "{text}");
        }
        for text in ["", "M", "-1M", "1,5G", "12 parsecs", "1e30", "99999999T", "nan"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_time_is_the_same_however_it_is_spelled() {
        for text in ["90", "90s", "1.5m", "1m 30s", "1M30S", "90 seconds"] {
            assert_eq!(text.parse::<Span>().unwrap(), Span::seconds(90), "{text}");
        }
        for text in ["", "0", "-1", "soon", "inf", "100years"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }
}
