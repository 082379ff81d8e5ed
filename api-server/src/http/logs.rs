//! A function's log, of which each node has the part that was printed there.

use axum::Extension;
use axum::extract::State;
use axum::http::Uri;
use serde::Serialize;
use utoipa::ToSchema;

use super::gatekeeper::Admitted;
use super::{Json, Name, Shared, parameter};
use crate::cluster::Subject;
use crate::error::ApiError;
use crate::function::{Target, Version};
use crate::journal::{Line, Page};
use crate::survey::{Query, survey};

/// Once a page has this much text, the other nodes' lines wait for the next.
const ENOUGH: usize = 1 << 20;

/// Part of a log.
#[derive(Serialize, ToSchema)]
pub struct LogPage {
    lines: Vec<Line>,
    /// The `after` with which to go on. It is safe in a URL.
    next: String,
    /// Whether more is there already.
    more: bool,
}

/// Reads a function's log, of all its versions.
#[utoipa::path(get, path = "/v1/functions/{name}/logs",
    params(("name" = String, Path),
        ("after" = Option<String>, Query, description = "The `next` of the page before"),
        ("last" = Option<u32>, Query, description = "Begin with this many of the newest lines")),
    responses((status = 200, description = "Up to 512 KiB from each node, oldest first", body = LogPage)))]
pub async fn read_log(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
    Name(name): Name,
    uri: Uri,
) -> Result<Json<LogPage>, ApiError> {
    let last = parameter(&uri, "last")
        .map(|it| it.parse().map_err(|_| ApiError::constraint(&it, "last", "be a number")));
    let (last, after) = (last.transpose()?, parameter(&uri, "after").unwrap_or_default());
    let mut places = places(&after)
        .ok_or_else(|| ApiError::constraint(&after, "after", "be the next of a page"))?;
    let subject =
        Subject::of(&*node.catalog.get(&Target::unqualified(&domain, &name)?)?, Version::Latest);
    let pages = survey::<Page>(&node, Query::Log(subject, places.clone(), last)).await?;

    let (mut lines, mut more, mut bytes) = (Vec::new(), false, 0);
    for (node, page) in pages.into_iter().filter(|it| it.1.next > 0) {
        let is_left = last.is_none() && bytes >= ENOUGH;
        more |= page.more || is_left && !page.lines.is_empty();
        if !is_left {
            bytes += page.lines.iter().map(|line| line.text.len()).sum::<usize>();
            places.retain(|it| it.0 != node);
            places.push((node, page.next));
            lines.extend(page.lines);
        }
    }
    if places.len() > 1 {
        lines.sort_by(|a, b| a.time.cmp(&b.time));
        lines.drain(..last.map_or(0, |last| lines.len().saturating_sub(last)));
    }
    let next =
        Vec::from_iter(places.iter().map(|(node, offset)| format!("{offset}.{node}"))).join("~");
    Ok(Json(LogPage { lines, next, more }))
}

/// How far each node's part has been read.
fn places(text: &str) -> Option<Vec<(String, u64)>> {
    let place = |text: &str| {
        text.split_once('.').and_then(|(offset, node)| Some((node.into(), offset.parse().ok()?)))
    };
    text.split_terminator('~').map(place).collect()
}
