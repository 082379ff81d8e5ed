//! Container images, good and bad, from archives and from registries.

mod archives;
mod layers;
mod registries;
mod runtimes;

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::process::Command;

use flate2::Compression;
use flate2::write::GzEncoder;
use quickmatch_image::{Container, ContainerError, Source, write_container_image};
use serde_json::{Value, json};
use tar::{EntryType, Header};
use tempfile::TempDir;

/// A tar's entry: its type, its path, and its content or its link's target.
type Entry<'a> = (EntryType, &'a str, &'a str);

const FILE: EntryType = EntryType::Regular;
const FOLDER: EntryType = EntryType::Directory;
const SYMLINK: EntryType = EntryType::Symlink;
const HARD_LINK: EntryType = EntryType::Link;

/// A header with no check of what it says.
fn header(kind: EntryType, path: &[u8], target: &str, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..path.len()].copy_from_slice(path);
    header.set_link_name_literal(target).unwrap();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o600);
    header.set_mtime(1_700_000_000);
    header.set_cksum();
    header
}

fn tar(entries: &[Entry]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for &(kind, path, text) in entries {
        let is_link = matches!(kind, SYMLINK | HARD_LINK);
        let (target, data) = if is_link { (text, "") } else { ("", text) };
        tar.append(&header(kind, path.as_bytes(), target, data.len() as u64), data.as_bytes())
            .unwrap();
    }
    tar.into_inner().unwrap()
}

fn tar_of(files: &BTreeMap<String, Vec<u8>>) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (path, data) in files {
        tar.append(&header(FILE, path.as_bytes(), "", data.len() as u64), &data[..]).unwrap();
    }
    tar.into_inner().unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn digest(bytes: &[u8]) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, bytes);
    format!("sha256:{}", String::from_iter(hash.as_ref().iter().map(|it| format!("{it:02x}"))))
}

fn configuration(tars: &[Vec<u8>]) -> Value {
    json!({
        "os": "linux",
        "architecture": "amd64",
        "rootfs": {"diff_ids": Vec::from_iter(tars.iter().map(|tar| digest(tar)))},
        "config": {
            "Entrypoint": ["/lambda-entrypoint.sh"],
            "Cmd": ["app.handler"],
            "Env": ["PATH=/var/lang/bin", "COLOUR=red", "AWS_REGION=mars", "_HANDLER=own"],
        },
    })
}

/// Images' parts, by their digests.
#[derive(Clone, Default)]
struct Blobs(BTreeMap<String, Vec<u8>>);

impl Blobs {
    /// Returns a descriptor, as the others do.
    fn put(&mut self, bytes: impl Into<Vec<u8>>) -> Value {
        let bytes = bytes.into();
        let descriptor = json!({"digest": digest(&bytes), "size": bytes.len()});
        self.0.insert(digest(&bytes), bytes);
        descriptor
    }

    fn manifest(&mut self, configuration: &Value, stored: &[Vec<u8>]) -> Value {
        let layers = Vec::from_iter(stored.iter().map(|layer| self.put(&layer[..])));
        let config = self.put(configuration.to_string());
        self.put(json!({"config": config, "layers": layers}).to_string())
    }

    fn image(&mut self, tars: &[Vec<u8>]) -> Value {
        self.manifest(&configuration(tars), tars)
    }

    /// An OCI layout, as a tar.
    fn layout(&self, manifests: &[Value]) -> Vec<u8> {
        let path = |digest: &str| format!("./blobs/{}", digest.replace(':', "/"));
        let mut files = BTreeMap::from_iter(self.0.iter().map(|it| (path(it.0), it.1.clone())));
        files.insert("index.json".into(), json!({"manifests": manifests}).to_string().into());
        tar_of(&files)
    }
}

fn layout(make: impl FnOnce(&mut Blobs) -> Value) -> Vec<u8> {
    let mut blobs = Blobs::default();
    let image = make(&mut blobs);
    blobs.layout(&[image])
}

fn stack(layers: &[&[Entry]]) -> Vec<u8> {
    layout(|blobs| blobs.image(&Vec::from_iter(layers.iter().map(|entries| tar(entries)))))
}

fn file_of(bytes: &[u8]) -> fs::File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}

/// Whatever the outcome, it must leave nothing in its scratch folder.
fn convert(source: Source, out: impl Write) -> Result<Container, ContainerError> {
    let scratch = TempDir::new().unwrap();
    let outcome = write_container_image(source, scratch.path(), out);
    assert_eq!(fs::read_dir(&scratch).unwrap().count(), 0);
    outcome
}

fn import(archive: &[u8]) -> Result<(Container, Vec<u8>), ContainerError> {
    let mut image = Vec::new();
    convert(Source::Archive(&file_of(archive)), &mut image).map(|container| (container, image))
}

#[track_caller]
fn assert_refused(archive: &[u8], cause: &str) {
    assert_fails(convert(Source::Archive(&file_of(archive)), io::sink()), cause);
}

#[track_caller]
fn assert_fails(outcome: Result<Container, ContainerError>, cause: &str) {
    let error = outcome.unwrap_err();
    let message = error.to_string();
    assert!(message.contains(cause) && !message.contains(char::is_control), "{message}");
    assert!(!matches!(error, ContainerError::Output(_)));
}

fn extract(archive: &[u8]) -> TempDir {
    let (mut image, out) = (tempfile::NamedTempFile::new().unwrap(), TempDir::new().unwrap());
    image.write_all(&import(archive).unwrap().1).unwrap();
    let mut fsck = Command::new("fsck.erofs");
    fsck.arg(format!("--extract={}", out.path().display()))
        .arg("--preserve-perms")
        .arg(image.path());
    assert!(fsck.status().expect("erofs-utils is installed").success());
    out
}
