//! The container image of `deploy --image`.

use std::fs::File;

use anyhow::{Context, Result};
use ureq::SendBody;
use ureq::http::Method;

use crate::client::Client;
use crate::runtime::is_archive;
use crate::terminal;

const UPLOAD: &str = "/v1/uploads/{name}";

/// An image that the server can fetch. An archive's upload is deleted when this is dropped.
pub struct Image<'a> {
    /// Its `ImageUri`.
    pub uri: String,
    upload: Option<(&'a Client, String)>,
}

impl<'a> Image<'a> {
    pub fn offer(client: &'a Client, image: &str) -> Result<Self> {
        if !is_archive(image) {
            return Ok(Self { uri: image.into(), upload: None });
        }
        let archive = File::open(image).with_context(|| format!("cannot open {image}"))?;
        let (progress, now) =
            (terminal::progress(archive.metadata()?.len()), std::time::UNIX_EPOCH.elapsed()?);
        let name = format!("image-{:x}-{:x}", now.as_nanos(), std::process::id());
        let request = client.request(Method::PUT, UPLOAD, &name);
        client.stream(request, SendBody::from_reader(&mut progress.wrap_read(archive)))?;
        Ok(Self { uri: format!("upload:{name}"), upload: Some((client, name)) })
    }
}

impl Drop for Image<'_> {
    fn drop(&mut self) {
        self.upload
            .iter()
            .for_each(|(client, name)| _ = client.call(Method::DELETE, UPLOAD, name, None));
    }
}
