//! The routes that take and give a template as two files.

use std::io::{self, BufWriter, Write};

use axum::body::Body;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE, ETAG};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use quickmatch_snapshotd::{self as snapshotd, Clash, Manifest};
use sha2::{Digest, Sha256};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::Own;
use crate::error::{ApiError, Kind};
use crate::http::openapi::Octets;
use crate::http::work::Work;
use crate::http::{Json, Name, parameter, sigv4};
use crate::inflow::{BATCH, Inflow, STALL_LIMIT};
use crate::templates::bundle::{self, Export};
use crate::templates::{TemplateInfo, refusal};
use crate::vms::Label;

/// Imports a snapshot: Firecracker's, or one that was exported.
#[utoipa::path(put, path = "/v1/templates/{name}",
    params(
        ("name" = String, Path),
        ("state_bytes" = u64, Query, description = "The length of the state file"),
        ("X-Amz-Content-SHA256" = Option<String>, Header, description = "The body's hash, to check")),
    request_body(content = Octets, content_type = "application/octet-stream",
        description = "The state file, and then the memory file"),
    responses((status = 201, description = "It is durable", body = TemplateInfo)))]
pub async fn import_template(
    Own { store, domain }: Own,
    Name(name): Name<Label>,
    _turn: Work,
    (uri, headers): (Uri, HeaderMap),
    body: Body,
) -> Result<(StatusCode, Json<TemplateInfo>), ApiError> {
    let state_bytes = parameter(&uri, "state_bytes").and_then(|text| text.parse().ok());
    let state_bytes = state_bytes.ok_or_else(|| {
        Kind::Validation.because("Give state_bytes, the length of the state file")
    })?;
    let (failed, name) = (refusal(format!("import {name}")), name.into());
    store.disk().check_room(&domain, &name, Clash::Refuse).map_err(&failed)?;
    let imported = Inflow::new(body, sigv4::declared_hash(&headers)).pipe(move |files| {
        match bundle::import(&store, &domain, &name, state_bytes, files) {
            Ok(template) => Ok(TemplateInfo::new(&name, &template)),
            // The body's own error takes the place of this.
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {
                Err(Kind::InvalidRequestContent.because(error))
            }
            Err(error) => Err(failed(error)),
        }
    });
    Ok((StatusCode::CREATED, Json(imported.await?)))
}

/// Exports a template's memory file.
#[utoipa::path(get, path = "/v1/templates/{name}/mem", params(("name" = String, Path)),
    responses((status = 200, description = "It is cut short if a page cannot be had",
        body = Octets, content_type = "application/octet-stream",
        headers(("ETag" = String, description = "The same for both files of one template")))))]
pub async fn export_memory(
    own: Own,
    Name(name): Name<snapshotd::Name>,
    turn: Work,
) -> Result<Response, ApiError> {
    export(own, name, turn, Export::memory).await
}

/// Exports a template's state file: an import's as it came, or else all but its memory.
#[utoipa::path(get, path = "/v1/templates/{name}/state", params(("name" = String, Path)),
    responses((status = 200, description = "It is cut short if a page cannot be had",
        body = Octets, content_type = "application/octet-stream",
        headers(("ETag" = String, description = "The same for both files of one template")))))]
pub async fn export_state(
    own: Own,
    Name(name): Name<snapshotd::Name>,
    turn: Work,
) -> Result<Response, ApiError> {
    export(own, name, turn, Export::state).await
}

async fn export(
    own: Own,
    name: snapshotd::Name,
    turn: Work,
    file: fn(&Manifest) -> io::Result<Export>,
) -> Result<Response, ApiError> {
    let (template, failed) = (own.get(&name)?, refusal(format!("export {name}")));
    let manifest = template.manifest();
    let (file, (sender, mut batches)) = (file(&manifest).map_err(&failed)?, mpsc::channel(2));
    let roots = manifest
        .parts
        .values()
        .fold(Sha256::new(), |hash, it| hash.chain_update(it.blob.root.as_bytes()));
    let headers = [
        (CONTENT_TYPE, "application/octet-stream".into()),
        (CONTENT_LENGTH, file.bytes().to_string()),
        (ETAG, format!("\"{}\"", hex::encode(roots.finalize()))),
    ];
    tokio::task::spawn_blocking(move || {
        let (_turn, mut out) = (turn, BufWriter::with_capacity(BATCH, Outflow(sender)));
        if let Err(error) = file.write(&own.store, &template, &mut out) {
            tracing::warn!("The export of {name} was cut short: {error}");
            _ = out.into_parts().0.send(Err(error));
        }
    });
    // An error that comes before the first byte can still be told.
    let first = batches.recv().await.transpose().map_err(failed)?;
    let rest = stream::poll_fn(move |context| batches.poll_recv(context));
    Ok((headers, Body::from_stream(stream::iter(first.map(Ok)).chain(rest))).into_response())
}

/// A reply's body, for a thread that may block.
struct Outflow(mpsc::Sender<io::Result<Vec<u8>>>);

impl Outflow {
    fn send(&self, batch: io::Result<Vec<u8>>) -> io::Result<()> {
        let sent = Handle::current().block_on(self.0.send_timeout(batch, STALL_LIMIT));
        sent.map_err(|_| io::Error::other("the client stopped reading"))
    }
}

impl Write for Outflow {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send(Ok(bytes.into())).and(Ok(bytes.len()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
