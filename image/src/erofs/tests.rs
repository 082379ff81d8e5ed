//! The writer, checked against erofs-utils.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::{fs, iter};

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Attributes, PathError, Tree};

#[derive(Clone, Debug, PartialEq, Eq)]
enum Item {
    File(Attributes, Vec<u8>),
    Symlink(Vec<u8>),
    Directory(Attributes, Folder),
}

type Folder = BTreeMap<String, Item>;

fn add(tree: &mut Tree<Vec<u8>>, prefix: &str, folder: &Folder, backwards: bool) {
    let mut items: Vec<_> = folder.iter().collect();
    if backwards {
        items.reverse();
    }
    for (name, item) in items {
        let path = format!("{prefix}/{name}");
        match item {
            Item::File(attributes, data) => {
                tree.add_file(&path, *attributes, data.len() as u64, data.clone())
            }
            Item::Symlink(target) => tree.add_symlink(&path, target, 0),
            Item::Directory(attributes, children) => {
                add(tree, &path, children, backwards);
                tree.add_directory(&path, *attributes)
            }
        }
        .unwrap();
    }
}

fn image(folder: &Folder, backwards: bool) -> Vec<u8> {
    let (mut tree, mut image) = (Tree::new(), Vec::new());
    add(&mut tree, ".", folder, backwards);
    tree.write(&mut image, |data, out| out.write_all(data)).unwrap();
    image
}

fn read(folder: &Path) -> Folder {
    let items = fs::read_dir(folder).unwrap().map(|entry| {
        let entry = entry.unwrap();
        let (path, metadata) = (entry.path(), entry.metadata().unwrap());
        let attributes = Attributes {
            anchor: None,
            permissions: metadata.mode() as u16 & 0o7777,
            mtime: metadata.mtime() as u64,
        };
        let item = if metadata.is_symlink() {
            Item::Symlink(fs::read_link(path).unwrap().into_os_string().into_vec())
        } else if metadata.is_dir() {
            Item::Directory(attributes, read(&path))
        } else {
            Item::File(attributes, fs::read(path).unwrap())
        };
        (entry.file_name().into_string().unwrap(), item)
    });
    items.collect()
}

fn extract(image: &[u8]) -> Folder {
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("image"), image).unwrap();
    let mut fsck = Command::new("fsck.erofs");
    fsck.args(["--extract=out", "--preserve-perms", "image"]).current_dir(&scratch);
    assert!(fsck.status().expect("erofs-utils is installed").success());
    read(&scratch.path().join("out"))
}

fn folders() -> impl Strategy<Value = Folder> {
    // Some of these sort before `.`, and some between `.` and `..`.
    let name = || "[ !.a-cé-]{1,4}".prop_filter("is special", |name| name != "." && name != "..");
    let attributes = || {
        (0..0o100u16, 0..1u64 << 31).prop_map(|(others, mtime)| Attributes {
            permissions: 0o700 | others,
            mtime,
            anchor: None,
        })
    };
    let size = prop_oneof![0..3usize, 4094..4099usize, 0..20_000usize];
    let file = (attributes(), size, any::<u8>()).prop_map(|(attributes, size, salt)| {
        Item::File(attributes, (0..size).map(|at| (at % 251) as u8 ^ salt).collect())
    });
    let leaf = prop_oneof![3 => file, 1 => vec(1..=255u8, 1..300).prop_map(Item::Symlink)];
    let item = leaf.prop_recursive(4, 40, 6, move |item| {
        (attributes(), btree_map(name(), item, 0..6))
            .prop_map(|(attributes, children)| Item::Directory(attributes, children))
    });
    btree_map(name(), item, 0..6)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        ..Default::default()
    })]

    #[test]
    fn erofs_utils_reads_back_any_tree(folder in folders()) {
        prop_assert_eq!(extract(&image(&folder, false)), folder);
    }

    #[test]
    fn the_order_of_adding_does_not_change_the_image(folder in folders()) {
        prop_assert!(image(&folder, false) == image(&folder, true));
    }
}

/// Extraction walks a directory, whereas `dump.erofs --path` looks one name up.
#[test]
fn a_directory_of_many_blocks_lists_and_finds_its_names() {
    let names = (0..700).map(|n| format!("{n}{}", "x".repeat(n % 250)));
    let folder: Folder =
        names.map(|name| (name.clone(), Item::File(Attributes::READABLE, name.into()))).collect();
    let image = image(&folder, false);
    assert_eq!(extract(&image), folder);

    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&image).unwrap();
    for name in folder.keys().step_by(50) {
        let mut dump = Command::new("dump.erofs");
        let report = dump.arg(format!("--path=/{name}")).arg(file.path()).output().unwrap().stdout;
        assert!(String::from_utf8(report).unwrap().contains(&format!("Size: {} ", name.len())));
    }
}

#[test]
fn files_fill_whole_pages_and_the_image_whole_huge_pages() {
    let file = |byte, size| Item::File(Attributes::READABLE, vec![byte; size]);
    let folder = Folder::from([("a".into(), file(0xaa, 5)), ("b".into(), file(0xbb, 4097))]);
    let image = image(&folder, false);
    assert_eq!(image.len(), 2 << 20);
    for (byte, used) in [(0xaa, 5), (0xbb, 4096), (0xbb, 1)] {
        let page: Vec<u8> = iter::repeat_n(byte, used).chain(iter::repeat(0)).take(4096).collect();
        assert!(image.chunks(4096).any(|candidate| candidate == page));
    }
}

#[test]
fn a_file_that_is_not_its_stated_size_fails_the_write() {
    let mut tree = Tree::new();
    tree.add_file("a", Attributes::READABLE, 3, ()).unwrap();
    assert!(tree.write(io::sink(), |(), out| out.write_all(b"abc")).is_ok());
    assert!(tree.write(io::sink(), |(), out| out.write_all(b"ab")).is_err());
    assert!(tree.write(io::sink(), |(), out| out.write_all(b"abcd")).is_err());
}

#[test]
fn implied_directories_count_towards_the_limit() {
    let mut tree = Tree::new();
    let mut add = |n| tree.add_file(format!("{n}/a/b/c/d"), Attributes::READABLE, 0, ());
    assert_eq!((0..20_000).try_for_each(&mut add), Ok(()));
    assert_eq!(add(20_000), Err(PathError::TooMany(100_000)));
}
