//! Downloading a zip, by the link that GetFunction or GetLayerVersion gave.

use std::fs::File;
use std::io::{self, Read};

use axum::body::Body;
use axum::extract::State;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use tokio::task::block_in_place;

use super::{Name, Shared};
use crate::error::{ApiError, Kind};

const PIECE: u64 = 256 * 1024;

pub async fn download(State(node): Shared, Name(ticket): Name) -> Result<Response, ApiError> {
    let claim = node.links.redeem(&ticket, jiff::Timestamp::now());
    let (domain, blob) =
        claim.ok_or_else(|| Kind::AccessDenied.because("The link is wrong, or has expired"))?;
    if let (Some(courier), Ok(_hold)) =
        (&node.preparer.courier, node.preparer.code.hold(&domain, &blob))
    {
        courier.gather(&domain, &blob).await?;
    }
    let file = block_in_place(|| File::open(node.preparer.code.path(&domain, &blob)));
    let file = file.map_err(|_| Kind::ResourceNotFound.because("The code has been deleted"))?;
    let read = move |_| {
        let mut piece = Vec::new();
        block_in_place(|| (&file).take(PIECE).read_to_end(&mut piece))?;
        io::Result::Ok(piece)
    };
    let body = Body::from_stream(stream::iter((0..blob.size.div_ceil(PIECE)).map(read)));
    Ok(([(CONTENT_TYPE, "application/zip".into()), (CONTENT_LENGTH, blob.size.to_string())], body)
        .into_response())
}
