//! Entry points for fuzzing. Each panics if a parser breaks a promise, and has valid samples.

use std::fmt::Display;
use std::io::{Cursor, Read, Write};

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, DateTime, ZipArchive, ZipWriter};

pub use crate::container::fuzz::{
    image_documents, image_documents_samples, image_reference, image_reference_samples,
    registry_challenge, registry_challenge_samples, tar_layers, tar_layers_samples,
};
use crate::erofs::listing::{Found, listing};
use crate::erofs::steps;
pub use crate::runtime::fuzz::{runtime_records, runtime_records_samples};
use crate::{CodeError, Entrypoint, Runtime, write_code_image, write_function_image};

pub(crate) fn assert_is_fit_to_show(error: impl Display) {
    let said = error.to_string();
    assert!(said.len() < 4000 && !said.contains(char::is_control), "{said:?}");
}

/// The image, unless the zip is refused. That must then be the zip's fault.
fn image_of<T>(write: impl FnOnce(&mut Vec<u8>) -> Result<T, CodeError>) -> Option<Vec<u8>> {
    let mut image = Vec::new();
    match write(&mut image) {
        Ok(_) => return Some(image),
        Err(CodeError::Output(error)) => panic!("{error}"),
        Err(error) => assert_is_fit_to_show(error),
    }
    None
}

/// A zip. Its image is sound, and has the bytes of each of its files and links, and no others.
pub fn zip_archive(bytes: &[u8]) -> Option<()> {
    let image = image_of(|out| write_code_image(bytes, out))?;
    let (mut found, mut zip) = (listing(&image), ZipArchive::new(Cursor::new(bytes)).unwrap());
    found.retain(|_, it| *it != Found::Directory);
    for index in 0..zip.len() {
        // What a folder claims to hold is never read.
        let Ok(mut entry) = zip.by_index(index) else { continue };
        let name =
            str::from_utf8(entry.name_raw()).map_or_else(|_| entry.name().unwrap(), Into::into);
        let (name, mut data) = (name.replace('\\', "/"), Vec::new());
        if name.ends_with('/') || entry.external_attributes() >> 28 == 0o04 {
            continue;
        }
        entry.read_to_end(&mut data).unwrap();
        let stored = found.remove(&Vec::from_iter(steps(name.as_bytes())).join(&b'/')).unwrap();
        assert!(stored == Found::File(&data) || stored == Found::Symlink(&data));
    }
    assert!(found.is_empty());
    Some(())
}

/// Zips of each kind of entry, stored and deflated.
pub fn zip_archive_samples() -> Vec<Vec<u8>> {
    let lines = b"d lib\nf lib/app.py print(1)\nl link lib/app.py\nf empty ";
    [CompressionMethod::Stored, CompressionMethod::Deflated].map(|it| zip_of(lines, it)).into()
}

/// A byte that chooses a runtime, and then a function's zip and its layers, with a NUL between. Each
/// is lines of a kind (`f`, `d` or `l`), a path and contents, so that every CRC is right.
pub fn zip_entries(bytes: &[u8]) -> Option<()> {
    let (choice, rest) = bytes.split_first()?;
    let zips =
        rest.split(|&byte| byte == 0).take(4).map(|it| zip_of(it, CompressionMethod::Stored));
    let zips = Vec::from_iter(zips);
    let layers = Vec::from_iter(zips[1..].iter().map(Vec::as_slice));
    let runtimes =
        [Runtime::Python(12), Runtime::Node(20), Runtime::Java(17), Runtime::ProvidedAl2];
    let entrypoint = Entrypoint { runtime: runtimes[usize::from(choice % 4)], handler: "app.main" };
    zip_archive(&zips[0]);
    let image = image_of(|out| write_function_image(&zips[0], &layers, entrypoint, out))?;
    // No layer changes the function's own files, or reaches outside /opt.
    let (alone, mut found) =
        (image_of(|out| write_code_image(&zips[0], out)).unwrap(), listing(&image));
    if !layers.is_empty() {
        assert!(
            [&b"task"[..], b"opt"].iter().all(|it| found.remove(*it) == Some(Found::Directory))
        );
        found.retain(|path, _| !path.starts_with(b"opt/"));
        found = found
            .into_iter()
            .map(|(path, it)| (path.strip_prefix(b"task/").unwrap().into(), it))
            .collect();
    }
    assert_eq!(found, listing(&alone));
    Some(())
}

/// A function of each runtime, most with layers.
pub fn zip_entries_samples() -> Vec<Vec<u8>> {
    let samples: [&[u8]; 4] = [
        b"0f app.py pass\nd lib\0f python/a.py 1\0f python/a.py 2\nl bin python",
        b"1f app.js 1\0f nodejs/node_modules/@s/p/index.js 1\nl nodejs/node20/node_modules ../node_modules",
        b"2f app/main.class 1\nf __MACOSX/x 1",
        b"3l bootstrap bin/run\nf bin/run #!/bin/sh\0f bootstrap #!/bin/sh",
    ];
    samples.map(Vec::from).into()
}

fn zip_of(lines: &[u8], method: CompressionMethod) -> Vec<u8> {
    let options = SimpleFileOptions::default().compression_method(method);
    let options = options.last_modified_time(DateTime::default());
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for line in String::from_utf8_lossy(lines).split('\n').take(64) {
        // The library refuses a name that it has already.
        _ = match Vec::from_iter(line.splitn(3, ' '))[..] {
            ["d", path, ..] => zip.add_directory(path, options),
            ["l", path, target] => zip.add_symlink(path, target, options),
            [_, path, text] => {
                zip.start_file(path, options).and_then(|()| Ok(zip.write_all(text.as_bytes())?))
            }
            _ => Ok(()),
        };
    }
    zip.finish().map(Cursor::into_inner).unwrap_or_default()
}
