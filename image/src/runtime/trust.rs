//! The certificate authorities that functions trust: the host's, and the operator's extra ones.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::RuntimeError;
use super::root::Root;

/// The guest's one bundle, where Debian keeps it.
pub const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";

/// Where other distributions, and programs built for them, look.
const ALIASES: [&str; 6] = [
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/pki/tls/cert.pem",
    "/etc/ssl/cert.pem",
    "/etc/ssl/certs/ca-bundle.crt",
    "/usr/lib/ssl/cert.pem",
];

const MAX_FILE: u64 = 4 << 20;
const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";

/// The certificates in a PEM file, without any private key that lies beside them.
pub fn read(file: &Path) -> Result<String, RuntimeError> {
    let refuse = |cause| RuntimeError::Certificates { path: file.into(), cause };
    let mut bytes = Vec::new();
    File::open(file)
        .and_then(|it| it.take(MAX_FILE + 1).read_to_end(&mut bytes))
        .map_err(refuse)?;
    if bytes.len() as u64 > MAX_FILE {
        return Err(refuse(io::Error::other("it is over 4 MiB")));
    }
    let text = String::from_utf8_lossy(&bytes);
    let bodies = text.split(BEGIN).skip(1).filter_map(|rest| Some(rest.split_once(END)?.0));
    let whole = bodies.filter(|body| !body.contains('-'));
    match whole.map(|body| format!("{BEGIN}{body}{END}\n")).collect::<String>() {
        none if none.is_empty() => Err(refuse(io::Error::other("it holds no PEM certificate"))),
        certificates => Ok(certificates),
    }
}

/// The host's own bundle.
pub fn host_bundle() -> Option<PathBuf> {
    [BUNDLE].into_iter().chain(ALIASES).map(PathBuf::from).find(|it| it.is_file())
}

pub fn install(root: &mut Root, bundle: &str) {
    root.add_text(&BUNDLE[1..], bundle);
    ALIASES.iter().for_each(|alias| root.add_symlink(&alias[1..], BUNDLE));
}
