//! The constraints of Lambda's service model, with its words for a breach.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use regex_lite::Regex;

use crate::error::{ApiError, Kind};

/// A regular expression and its source.
pub type Pattern = LazyLock<(&'static str, Regex)>;

/// A pattern that must match all of a text.
pub fn whole(source: &'static str) -> (&'static str, Regex) {
    (source, Regex::new(&format!("^(?:{source})$")).expect("every pattern is a valid constant"))
}

pub fn required<T>(value: Option<T>, field: &str) -> Result<T, ApiError> {
    value.ok_or_else(|| ApiError::constraint("null", field, "not be null"))
}

pub fn within(value: i64, field: &str, range: RangeInclusive<u32>) -> Result<u32, ApiError> {
    u32::try_from(value).ok().filter(|value| range.contains(value)).ok_or_else(|| {
        let (side, bound) = match value < i64::from(*range.start()) {
            true => ("greater", range.start()),
            false => ("less", range.end()),
        };
        ApiError::constraint(value, field, format!("have value {side} than or equal to {bound}"))
    })
}

pub fn no_longer(text: &str, field: &str, max: usize) -> Result<(), ApiError> {
    if text.chars().count() <= max {
        return Ok(());
    }
    Err(ApiError::constraint(text, field, format!("have length less than or equal to {max}")))
}

/// A list of at most `count` texts, each of at most `length` characters.
pub fn short_list(
    list: &[String],
    field: &str,
    count: usize,
    length: usize,
) -> Result<(), ApiError> {
    if list.len() > count {
        let must = format!("have length less than or equal to {count}");
        return Err(ApiError::constraint(format!("{list:?}"), field, must));
    }
    list.iter().try_for_each(|text| no_longer(text, field, length))
}

pub fn matching(text: &str, field: &str, pattern: &Pattern) -> Result<(), ApiError> {
    let (source, regex) = &**pattern;
    if regex.is_match(text) {
        return Ok(());
    }
    Err(ApiError::constraint(text, field, format!("satisfy regular expression pattern: {source}")))
}

pub fn one_of(text: &str, field: &str, choices: &[&'static str]) -> Result<&'static str, ApiError> {
    choices.iter().copied().find(|&choice| choice == text).ok_or_else(|| {
        ApiError::constraint(
            text,
            field,
            format!("satisfy enum value set: [{}]", choices.join(", ")),
        )
    })
}

/// Refuses a caller who means to change another revision than the `current` one.
pub fn revision(given: Option<&str>, current: impl ToString) -> Result<(), ApiError> {
    if given.is_none_or(|given| given == current.to_string()) {
        return Ok(());
    }
    Err(Kind::PreconditionFailed.because(
        "The Revision Id provided does not match the latest Revision Id. Call the \
         GetFunction/GetAlias API to retrieve the latest Revision Id",
    ))
}
