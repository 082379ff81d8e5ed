//! The certificate authorities that functions trust: the host's, and the operator's extra ones.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use base64::prelude::*;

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
    certificates(&String::from_utf8_lossy(&bytes)).map_err(|cause| refuse(io::Error::other(cause)))
}

/// One damaged certificate would make OpenSSL refuse the whole bundle, so each is checked and
/// written anew.
fn certificates(text: &str) -> Result<String, String> {
    let mut bundle = String::new();
    for (at, _) in text.match_indices(BEGIN) {
        let body = text[at + BEGIN.len()..].split_once(END).map_or("", |(body, _)| body);
        let body: Vec<char> = body.chars().filter(|it| !it.is_whitespace()).collect();
        if !BASE64_STANDARD.decode(String::from_iter(&body)).is_ok_and(|der| is_whole(&der)) {
            let line = text[..at].matches('\n').count() + 1;
            return Err(format!("the certificate at line {line} is damaged or cut short"));
        }
        let lines: Vec<_> = body.chunks(64).map(String::from_iter).collect();
        bundle += &format!("{BEGIN}\n{}\n{END}\n", lines.join("\n"));
    }
    if bundle.is_empty() {
        return Err(format!("it holds no PEM certificate: ASCII text that starts with {BEGIN}"));
    }
    Ok(bundle)
}

/// Whether `der` is one ASN.1 sequence, of the length that it states.
fn is_whole(der: &[u8]) -> bool {
    match der {
        [0x30, 0x81, length, rest @ ..] => rest.len() == usize::from(*length),
        [0x30, 0x82, high, low, rest @ ..] => {
            rest.len() == usize::from(u16::from_be_bytes([*high, *low]))
        }
        _ => false,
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

#[cfg(test)]
mod tests {
    use super::*;

    fn pem() -> String {
        let body = BASE64_STANDARD.encode([&[0x30, 0x81, 141][..], &[7; 141]].concat());
        format!("{BEGIN}\n{}\n{}\n{}\n{END}\n", &body[..64], &body[64..128], &body[128..])
    }

    #[test]
    fn white_space_makes_no_difference() {
        for gap in ["\r\n", "\r", "\n    ", "\n\n", " ", ""] {
            assert_eq!(certificates(&pem().replace('\n', gap)), Ok(pem()), "{gap:?}");
        }
    }

    #[test]
    fn a_damaged_certificate_is_refused_although_the_others_are_whole() {
        let pem = pem();
        for damaged in [&pem[..100], &pem.replacen("BwcH", "", 1), &pem.replacen("wcH", "w?H", 1)] {
            let refusal = certificates(&[&pem, damaged, &pem].concat()).unwrap_err();
            assert_eq!(refusal, "the certificate at line 6 is damaged or cut short");
        }
    }
}
