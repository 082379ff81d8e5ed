//! Fuzzing what a registry or an archive holds.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Instant;

use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::json;
use tar::{EntryType, Header};

use super::digest::Digest;
use super::registries::base_url;
use super::registry::parameter;
use super::untar::Files;
use super::{ContainerError, PATIENCE, Reference, Source, write_container_image};
use crate::erofs::listing::{Found, listing};
use crate::fuzz::assert_is_fit_to_show;

const SCRATCH: &str = "/dev/shm";
const BLOCK: usize = 512;

fn refused(error: ContainerError) {
    assert!(!matches!(error, ContainerError::Output(_)), "{error}");
    assert_is_fit_to_show(error);
}

/// Each entry is a type, a path, and its contents or its link's target.
fn tar(entries: &[(EntryType, &str, &[u8])]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for &(kind, path, mut data) in entries {
        let mut header = Header::new_gnu();
        if kind.is_symlink() || kind.is_hard_link() {
            header.set_link_name_literal(std::mem::take(&mut data)).unwrap();
        }
        header.set_entry_type(kind);
        header.set_size(data.len() as u64);
        tar.append_data(&mut header, path, data).unwrap();
    }
    tar.into_inner().unwrap()
}

/// Tars, end to end, whose headers are given right checksums. Stacked, they make a sound image that
/// holds what the tree does, and no whiteout.
pub fn tar_layers(bytes: &[u8]) -> Option<()> {
    let mut bytes = bytes.to_vec();
    for block in
        bytes.as_chunks_mut::<BLOCK>().0.iter_mut().filter(|it| it[257..].starts_with(b"ustar"))
    {
        let mut header = Header::from_byte_slice(block).clone();
        header.set_cksum();
        *block = *header.as_bytes();
    }
    let mut files = Files::new(Path::new(SCRATCH), Instant::now() + PATIENCE).unwrap();
    // A few bytes can make a sparse file of any size.
    files.contents.reset(4 << 20);
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        files.add(&mut rest, "layer").map_err(refused).ok()?;
    }
    let (Files { tree, spool, .. }, mut image) = (&files, Vec::new());
    tree.write(&mut image, |span, out| io::copy(&mut spool.read(*span), out).map(drop)).unwrap();
    let found = listing(&image);
    let names = |path: &[u8]| tree.names(path).count();
    assert_eq!(found.len(), names(b"") + found.keys().map(|it| names(it)).sum::<usize>());
    for (path, found) in found {
        let name = path.rsplit(|&byte| byte == b'/').next().unwrap();
        assert!(found == Found::Directory || !name.starts_with(b".wh."));
        assert_eq!(tree.is_directory(&path), found == Found::Directory);
        if let Some(&span) = tree.file(&path) {
            let mut data = Vec::new();
            spool.read(span).read_to_end(&mut data).unwrap();
            assert!(found == Found::File(&data));
        }
    }
    (names(b"") > 0).then_some(())
}

/// Each kind of entry, with a layer over them; and long names, in GNU's format and in pax's.
pub fn tar_layers_samples() -> Vec<Vec<u8>> {
    use EntryType::{Directory, Fifo, Link, Regular, Symlink, XHeader};
    let lower = tar(&[
        (Directory, "usr/lib/", b""),
        (Regular, "usr/lib/a", b"first"),
        (Symlink, "lib", b"/usr/lib"),
        (Link, "etc/b", b"lib/a"),
    ]);
    let upper = tar(&[
        (Regular, "etc/.wh..wh..opq", b""),
        (Regular, "usr/lib/.wh.a", b""),
        (Regular, "lib/c", b""),
        (Fifo, "lib", b""),
    ]);
    let long = [
        (Regular, &*"long/".repeat(22), &b""[..]),
        (XHeader, "x", b"12 path=a/b\n"),
        (Regular, "c", b"1"),
    ];
    vec![[lower, upper].concat(), tar(&long)]
}

/// An archive's index, an inner index, a manifest and a configuration, with a NUL between. In each,
/// `$I`, `$M`, `$C` and `$L` stand for the hexadecimal digests of the last three, and of a layer.
pub fn image_documents(bytes: &[u8]) -> Option<()> {
    let text = String::from_utf8_lossy(bytes);
    let [top, index, manifest, configuration] = Vec::from_iter(text.splitn(4, '\0'))[..] else {
        return None;
    };
    let mut blobs = vec![("$L", tar(&[(EntryType::Regular, "app", b"code")]))];
    for (mark, text) in [("$C", configuration), ("$M", manifest), ("$I", index), ("", top)] {
        let filled = |text: String, (mark, blob): &(&str, Vec<u8>)| {
            text.replace(mark, Digest::of(blob).hex())
        };
        blobs.push((mark, blobs.iter().fold(text.to_owned(), filled).into_bytes()));
    }
    let digests = Vec::from_iter(blobs[..4].iter().map(|it| Digest::of(&it.1)));
    let mut paths = Vec::from_iter(digests.iter().map(|it| format!("blobs/sha256/{}", it.hex())));
    paths.push(if top.starts_with('[') { "manifest.json" } else { "index.json" }.into());
    let entries =
        paths.iter().zip(&blobs).map(|(path, it)| (EntryType::Regular, &**path, &it.1[..]));
    let mut archive = File::from(memfd_create("archive", MemfdFlags::CLOEXEC).unwrap());
    archive.write_all(&tar(&Vec::from_iter(entries))).unwrap();

    let mut image = Vec::new();
    let written = write_container_image(Source::Archive(&archive), SCRATCH.as_ref(), &mut image);
    let container = written.map_err(refused).ok()?;
    assert!(digests.iter().any(|it| it.to_string() == container.digest));
    let lists = [container.entrypoint, container.command, container.env].concat();
    assert!(!lists.concat().contains('\0') && lists.concat().len() <= 32 << 10);
    assert!(container.working_directory.starts_with('/'));
    let found = listing(&image);
    assert!(
        found
            .get(&b"app"[..])
            .is_none_or(|it| matches!(it, Found::File(b"code") | Found::Directory))
    );
    assert!(
        ["dev", "proc", "tmp", "var/task"]
            .iter()
            .all(|it| found[it.as_bytes()] == Found::Directory)
    );
    Some(())
}

/// An OCI layout, and what `docker save` writes.
pub fn image_documents_samples() -> Vec<Vec<u8>> {
    let part = |mark: &str, architecture: &str| {
        let platform = json!({"os": "linux", "architecture": architecture});
        json!({"digest": format!("sha256:{mark}"), "size": 2048, "platform": platform})
    };
    let rest = [
        json!({"manifests": [part("$C", "arm64"), part("$M", "amd64")]}),
        json!({"config": part("$C", ""), "layers": [part("$L", "")]}),
        json!({
            "os": "linux",
            "architecture": "amd64",
            "rootfs": {"diff_ids": ["sha256:$L"]},
            "config": {"Entrypoint": ["/app"], "Cmd": ["a"], "Env": ["A=b"], "WorkingDir": "/w/x"},
        }),
    ];
    let rest = rest.map(|it| it.to_string()).join("\0");
    let layout = json!({"manifests": [part("$I", "amd64")]});
    let saved = json!([{"Config": "blobs/sha256/$C", "Layers": ["blobs/sha256/$L"]}]);
    [layout, saved].map(|top| format!("{top}\0{rest}").into_bytes()).into()
}

/// A reference. No part of it can change the shape of a URL, and once pinned it names the same.
pub fn image_reference(bytes: &[u8]) -> Option<()> {
    let reference = String::from_utf8_lossy(bytes).parse::<Reference>().map_err(refused).ok()?;
    let path = format!("/v2/{}/manifests/{}", reference.repository, reference.tag);
    let base = base_url(reference.host(), false).unwrap();
    let url = base.join(&path).unwrap();
    assert!(url.origin() == base.origin() && url.username().is_empty());
    assert_eq!(&url[url::Position::BeforePath..], path);
    let digest = Digest::of(b"");
    let pinned: Reference = reference.pinned(&digest.to_string()).parse().unwrap();
    assert_eq!((pinned.host(), &pinned.repository), (reference.host(), &reference.repository));
    assert_eq!(pinned.digest, Some(digest));
    Some(())
}

/// With each part left out, and with all.
pub fn image_reference_samples() -> Vec<Vec<u8>> {
    let whole = format!("example.com:5000/team/app:1@{}", Digest::of(b""));
    ["debian", "team/a_b:V1.2", "[::1]:5000/a", "localhost/a", &whole].map(Vec::from).into()
}

/// The parameters of a `WWW-Authenticate` header. A value is one that follows its name there, and
/// nothing inside another's quotes can pose as it.
pub fn registry_challenge(bytes: &[u8]) -> Option<()> {
    let list = String::from_utf8_lossy(bytes);
    let quoted = format!("service=\"{}\",realm=\"ours\"", list.replace('"', ""));
    assert_eq!(parameter(&quoted, "realm"), Some("ours"));
    let value = parameter(&list, "realm")?;
    let before = &list[..value.as_ptr().addr() - list.as_ptr().addr()];
    let name = before.strip_suffix('"').unwrap_or(before).strip_suffix('=').unwrap();
    assert!(name.trim_end_matches([' ', ',']).to_ascii_lowercase().ends_with("realm"));
    Some(())
}

/// Quoted, and bare.
pub fn registry_challenge_samples() -> Vec<Vec<u8>> {
    [r#"realm="https://example.com/a,b",service="c""#, "service=c, Realm=d"].map(Vec::from).into()
}
