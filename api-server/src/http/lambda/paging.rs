//! Lists that come a page at a time.
//!
//! A marker is the key of the first item that was left out, so paging is sound while items come
//! and go.

use std::fmt::Display;
use std::str::FromStr;

use serde_json::{Value, json};

use super::{Answer, Asked};
use crate::catalog::Entry;
use crate::error::ApiError;
use crate::function::{Attached, Target};

/// The most items in a page, however many are asked for.
pub const PAGE: usize = 50;

/// Where the caller wants to begin.
pub fn marker<K: FromStr>(asked: &Asked) -> Result<Option<K>, ApiError> {
    asked.parameter("Marker").map(|text| text.parse()).transpose().map_err(|_| bad_marker())
}

pub fn bad_marker() -> ApiError {
    ApiError::invalid("Invalid Marker")
}

/// A page of `items`, which begin at the marker, under the name `list`.
pub fn page<K: Display>(
    asked: &Asked,
    list: &str,
    mut items: impl Iterator<Item = (K, Value)>,
) -> Answer {
    let count = match asked.parameter("MaxItems").map(|text| (text.parse(), text)) {
        None => PAGE,
        Some((Ok(count @ 1..=10_000), _)) => PAGE.min(count),
        Some((_, text)) => return Err(ApiError::constraint(text, "maxItems", "be 1 to 10000")),
    };
    let shown = Value::from_iter(items.by_ref().take(count).map(|(_, item)| item));
    Ok(json!({list: shown, "NextMarker": items.next().map(|(key, _)| key.to_string())}))
}

/// The same for what a function's qualifiers have. `show` passes over those that have none.
pub fn attached(
    asked: &Asked,
    list: &str,
    show: impl Fn(&Entry, &Target, &Attached) -> Option<Value>,
) -> Answer {
    let target = asked.whole()?;
    let (entry, first) = (asked.entry(&target)?, marker::<String>(asked)?.unwrap_or_default());
    let onward = entry.family.attached.range(first..);
    page(asked, list, onward.filter_map(|(at, it)| Some((at, show(&entry, &target.at(at), it)?))))
}
