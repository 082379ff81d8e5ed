//! Zips, good and bad, as code images.

mod functions;

use std::fs::{self, File};
use std::io::{self, Cursor, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use quickmatch_image::{
    CodeError, MAX_UNZIPPED_BYTES, MAX_ZIP_BYTES, PathError, build_code_image, write_code_image,
};
use tempfile::TempDir;
use zip::write::SimpleFileOptions;
use zip::{DateTime, ZipWriter};

const FILE: u32 = 0o100_644;
const SYMLINK: u32 = 0o120_777;

/// Offsets in a record of the central directory. A local header has the first five, 2 bytes sooner.
const FLAGS: usize = 8;
const METHOD: usize = 10;
const CRC: usize = 16;
const ZIPPED_SIZE: usize = 20;
const SIZE: usize = 24;
const ATTRIBUTES: usize = 38;

fn zip(entries: &[(&str, u32, &[u8])]) -> Vec<u8> {
    let time = DateTime::from_date_and_time(2024, 2, 29, 12, 34, 56).unwrap();
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, _, data) in entries {
        writer.start_file(name, SimpleFileOptions::default().last_modified_time(time)).unwrap();
        writer.write_all(data).unwrap();
    }
    let mut zip = writer.finish().unwrap().into_inner();
    for (record, (_, mode, _)) in find(&zip, b"PK\x01\x02").into_iter().zip(entries) {
        zip[record + ATTRIBUTES..][..4].copy_from_slice(&(mode << 16).to_le_bytes());
    }
    zip
}

fn find(zip: &[u8], bytes: &[u8]) -> Vec<usize> {
    (0..zip.len()).filter(|&at| zip[at..].starts_with(bytes)).collect()
}

/// Sets a field in both headers of every entry.
fn patched(mut zip: Vec<u8>, field: usize, value: &[u8]) -> Vec<u8> {
    let local = find(&zip, b"PK\x03\x04").into_iter().map(|header| header + field - 2);
    for at in local.chain(find(&zip, b"PK\x01\x02").into_iter().map(|record| record + field)) {
        zip[at..][..value.len()].copy_from_slice(value);
    }
    zip
}

fn extract(zip: &[u8]) -> TempDir {
    extract_with(|image| build_code_image(zip, image).unwrap())
}

fn extract_with(build: impl FnOnce(&Path)) -> TempDir {
    let (scratch, out) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let image = scratch.path().join("image");
    build(&image);
    let mut fsck = Command::new("fsck.erofs");
    fsck.arg(format!("--extract={}", out.path().display())).arg("--preserve-perms").arg(image);
    assert!(fsck.status().expect("erofs-utils is installed").success());
    out
}

/// The error for `zip`, which must have left nothing behind.
fn refusal(zip: &[u8]) -> CodeError {
    let folder = TempDir::new().unwrap();
    let error = build_code_image(zip, &folder.path().join("image")).unwrap_err();
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    error
}

fn path_refusal(entries: &[(&str, u32, &[u8])]) -> PathError {
    match refusal(&zip(entries)) {
        CodeError::Path { cause, .. } => cause,
        other => panic!("{other}"),
    }
}

#[test]
fn files_links_modes_and_times_survive() {
    let out = extract(&zip(&[
        ("pkg/é.py", 0o100_600, b"private"),
        ("pkg/", 0o040_700, b""),
        ("./bootstrap", 0o100_700, b"program"),
        ("link", SYMLINK, "pkg/é.py".as_bytes()),
    ]));
    let path = |name| out.path().join(name);
    assert_eq!(fs::read_link(path("link")).unwrap(), Path::new("pkg/é.py"));
    assert_eq!(fs::read(path("link")).unwrap(), b"private");
    for (name, mode) in [("pkg/é.py", 0o100_644), ("pkg", 0o040_755), ("bootstrap", 0o100_755)] {
        let metadata = fs::metadata(path(name)).unwrap();
        assert_eq!((metadata.mode(), metadata.mtime()), (mode, 1_709_210_096), "{name}");
    }
}

#[test]
fn a_zip_from_windows_has_folders_and_can_be_run() {
    let out = extract(&zip(&[("pkg\\", 0, b""), ("pkg\\tool", 0, b"program")]));
    assert_eq!(fs::read(out.path().join("pkg/tool")).unwrap(), b"program");
    assert_eq!(fs::metadata(out.path().join("pkg/tool")).unwrap().mode(), 0o100_755);
}

#[test]
fn zip64_records_and_names_in_either_encoding_are_read() {
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    writer.start_file("large", SimpleFileOptions::default().large_file(true)).unwrap();
    writer.write_all(b"text").unwrap();
    let out = extract(writer.finish().unwrap().get_ref());
    assert_eq!(fs::read(out.path().join("large")).unwrap(), b"text");

    let unflagged = patched(zip(&[("café", FILE, b"")]), FLAGS, &[0; 2]);
    let mut code_page_437 = zip(&[("caf?", FILE, b"")]);
    for name in find(&code_page_437, b"caf?") {
        code_page_437[name + 3] = 0x82;
    }
    for zip in [unflagged, code_page_437] {
        assert!(extract(&zip).path().join("café").is_file());
    }
}

#[test]
fn a_bad_path_is_refused_with_its_cause() {
    let (long, deep) = ("n".repeat(256), "d/".repeat(64) + "f");
    for (name, cause) in [
        ("../evil", PathError::Escapes),
        ("a/../../evil", PathError::Escapes),
        ("..\\evil", PathError::Escapes),
        ("/etc/evil", PathError::Absolute),
        ("C:\\evil", PathError::Absolute),
        ("a\0b", PathError::Nul),
        (&long, PathError::TooLong),
        (&deep, PathError::TooDeep),
    ] {
        assert_eq!(path_refusal(&[(name, FILE, b"")]), cause, "{name}");
    }
    assert_eq!(path_refusal(&[("link", SYMLINK, b"")]), PathError::BadTarget);
    assert_eq!(path_refusal(&[("link", SYMLINK, &[b'a'; 5000])]), PathError::BadTarget);
}

#[test]
fn entries_that_collide_are_refused() {
    let (link, inner) = (("a", SYMLINK, &b"/etc"[..]), ("a/b", FILE, &b""[..]));
    assert_eq!(path_refusal(&[link, inner]), PathError::ThroughSymlink);
    assert_eq!(path_refusal(&[inner, link]), PathError::Duplicate);
    assert_eq!(path_refusal(&[("a", FILE, b""), inner]), PathError::ThroughFile);
    assert_eq!(path_refusal(&[("a\\b", FILE, b""), inner]), PathError::Duplicate);

    let mut twins = zip(&[("twin1", FILE, b"one"), ("twin2", FILE, b"two")]);
    for name in find(&twins, b"twin2") {
        twins[name + 4] = b'1';
    }
    assert!(matches!(refusal(&twins), CodeError::DuplicateNames));
}

#[test]
fn an_entry_that_cannot_be_read_is_refused_by_name() {
    let good = || zip(&[("app.py", FILE, b"print('hello')")]);
    for (field, value, message) in [
        (FLAGS, &[1u8][..], "\"app.py\" is encrypted"),
        (METHOD, &[12], "\"app.py\" uses a compression method"),
        (CRC, &[0; 4], "\"app.py\" is damaged: Invalid checksum"),
        (SIZE, &[99], "\"app.py\" is damaged"),
    ] {
        let error = refusal(&patched(good(), field, value)).to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn what_is_not_a_zip_of_something_is_refused() {
    assert!(matches!(refusal(b"def handler(): pass"), CodeError::NotAZip(_)));
    assert!(matches!(refusal(&zip(&[])), CodeError::Empty));
    assert!(matches!(refusal(&vec![0; MAX_ZIP_BYTES as usize + 1]), CodeError::ZipTooLarge(_)));
}

#[test]
fn a_bomb_is_stopped_whether_or_not_it_admits_its_size() {
    let zeros = vec![0; 8 << 20];
    let bomb = || zip(&[("a", FILE, &zeros), ("b", FILE, b"")]);

    let half = MAX_UNZIPPED_BYTES as u32 / 2 + 1;
    let honest = patched(bomb(), SIZE, &half.to_le_bytes());
    assert!(matches!(refusal(&honest), CodeError::UnzippedTooLarge));

    let mut written = Vec::new();
    let lying = write_code_image(&patched(bomb(), SIZE, &100u32.to_le_bytes()), &mut written);
    assert!(matches!(lying, Err(CodeError::Damaged { .. })));
    assert!(written.len() < 64 << 10);

    let most = bomb().len() as u32 * 3 / 4;
    let overlapping = patched(bomb(), ZIPPED_SIZE, &most.to_le_bytes());
    assert!(matches!(refusal(&overlapping), CodeError::Overlapping));
}

#[test]
fn a_full_disk_is_not_blamed_on_the_zip() {
    let full = File::create("/dev/full").unwrap();
    let error = write_code_image(&zip(&[("a", FILE, &[7; 1 << 20])]), full);
    assert!(matches!(error, Err(CodeError::Output(_))));
}

#[test]
fn a_name_cannot_carry_control_characters_into_a_message() {
    let error = refusal(&zip(&[("../\x1b[2J\r\n", FILE, b"")])).to_string();
    assert!(error.contains("[2J") && !error.contains(char::is_control), "{error}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_corrupted_zip_is_an_image_or_the_zips_fault(
        changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut zip = zip(&[("a/b", FILE, b"some text"), ("c", SYMLINK, b"a/b")]);
        for (at, byte) in changes {
            *at.get_mut(&mut zip) = byte;
        }
        prop_assert!(!matches!(write_code_image(&zip, io::sink()), Err(CodeError::Output(_))));
    }
}
