//! Numbers, ids and flags, in the spellings that labelling tools give them.
//!
//! The visitors are written out because serde's untagged enums copy each value first, and a large file has 50 million.

use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, Error, Visitor};

/// NaN and Infinity have become null by the time that they are parsed.
pub(super) const NO_NUMBER: &str = "it holds NaN, Infinity or null where a value is needed";
const MAX_SHOWN: usize = 60;

pub(super) enum Scalar {
    Whole(i128),
    Real(f64),
    Text(String),
}

struct ScalarVisitor;

impl Visitor<'_> for ScalarVisitor {
    type Value = Scalar;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number or a string")
    }

    fn visit_u64<E>(self, value: u64) -> Result<Scalar, E> {
        Ok(Scalar::Whole(value.into()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Scalar, E> {
        Ok(Scalar::Whole(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Scalar, E> {
        Ok(Scalar::Real(value))
    }

    fn visit_str<E>(self, value: &str) -> Result<Scalar, E> {
        Ok(Scalar::Text(value.trim().into()))
    }

    fn visit_unit<E: Error>(self) -> Result<Scalar, E> {
        Err(E::custom(NO_NUMBER))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Scalar, E> {
        Ok(Scalar::Text(value.to_string()))
    }
}

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ScalarVisitor)
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole(number) => number.fmt(f),
            Self::Real(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}

/// `64`, `64.0` or `"64"`.
#[derive(Clone, Copy)]
pub(super) struct Number(pub(super) f64);

impl Number {
    pub(super) fn read(text: &str) -> Result<f64, String> {
        let value = text.trim().parse().ok().filter(|value: &f64| value.is_finite());
        value.ok_or_else(|| format!("`{}` is not a number", String::from_iter(text.escape_debug().take(MAX_SHOWN))))
    }

    pub(super) fn parse<E: Error>(text: &str) -> Result<Self, E> {
        Self::read(text).map(Self).map_err(E::custom)
    }
}

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Scalar::deserialize(deserializer)? {
            Scalar::Whole(number) => Ok(Self(number as f64)),
            Scalar::Real(number) => Ok(Self(number)),
            Scalar::Text(text) => Self::parse(&text),
        }
    }
}

/// `1`, `true` or either in quotes, and their opposites.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Scalar")]
pub(super) struct Flag(pub(super) bool);

impl TryFrom<Scalar> for Flag {
    type Error = String;

    fn try_from(scalar: Scalar) -> Result<Self, String> {
        match scalar.to_string().to_lowercase().as_str() {
            "0" | "0.0" | "false" => Ok(Self(false)),
            "1" | "1.0" | "true" => Ok(Self(true)),
            other => Err(format!("iscrowd is `{}`, not 0 or 1", other.escape_debug())),
        }
    }
}

/// `7`, `7.0` and `"7"` are one id. Numbers sort by value, before any text.
#[derive(Clone, Deserialize, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[serde(from = "Scalar")]
pub(super) enum Id {
    Number(i128),
    Text(Box<str>),
}

impl From<Scalar> for Id {
    fn from(scalar: Scalar) -> Self {
        if let Scalar::Whole(number) = scalar {
            return Self::Number(number);
        }
        let text = scalar.to_string();
        text.strip_suffix(".0").unwrap_or(&text).parse().map_or(Self::Text(text.into()), Self::Number)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}
