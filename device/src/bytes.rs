use std::{fmt, str::FromStr};

use crate::Error;

const BINARY_UNITS: [(&str, usize); 4] = [("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
const DECIMAL_UNITS: [(&str, usize); 5] =
    [("TB", 1_000_000_000_000), ("GB", 1_000_000_000), ("MB", 1_000_000), ("KB", 1_000), ("B", 1)];

/// An amount of memory. It parses from text such as `"4GiB"` or `"1.5 GB"`, and prints in binary units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
pub struct Bytes(pub usize);

impl Bytes {
    /// The amount in units of 2³⁰ bytes.
    pub fn gib(self) -> f64 {
        self.mib() / 1024.0
    }

    /// The amount in units of 2²⁰ bytes.
    pub fn mib(self) -> f64 {
        self.0 as f64 / f64::from(1 << 20)
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match BINARY_UNITS.into_iter().find(|&(_, size)| self.0 >= size) {
            Some((unit, size)) => f.pad(&format!("{:.2} {unit}", self.0 as f64 / size as f64)),
            None => f.pad(&format!("{} B", self.0)),
        }
    }
}

impl FromStr for Bytes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let number = text.trim().trim_end_matches(char::is_alphabetic);
        let unit = &text.trim()[number.len()..];
        let unit = BINARY_UNITS.into_iter().chain(DECIMAL_UNITS).find(|(name, _)| name.eq_ignore_ascii_case(unit));
        let bytes = unit.zip(number.trim().parse::<f64>().ok()).map(|((_, size), number)| number * size as f64);
        match bytes {
            Some(bytes) if (0.0..usize::MAX as f64).contains(&bytes) => Ok(Self(bytes as usize)),
            _ => Err(Error::invalid(format!("{text:?} is not an amount of memory: write it like 4GiB or 512MiB"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_both_kinds_of_unit() {
        for (text, bytes) in [("4GiB", 4 << 30), (" 1.5 gb ", 1_500_000_000), ("512MiB", 512 << 20), ("7B", 7)] {
            assert_eq!(text.parse::<Bytes>().unwrap(), Bytes(bytes));
        }
    }

    #[test]
    fn refuses_what_is_ambiguous_or_absurd() {
        for text in ["", "4", "4G", "GiB", "-1GiB", "1e30GiB", "nan GiB", "4,5GiB"] {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
    }

    #[test]
    fn prints_in_binary_units() {
        assert_eq!(format!("{} {}", Bytes(3 << 29), Bytes(12)), "1.50 GiB 12 B");
    }
}
