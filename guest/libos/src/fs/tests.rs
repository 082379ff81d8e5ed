use std::collections::BTreeSet;
use std::rc::Rc;

use proptest::prelude::*;

use super::*;
use crate::machine::{Frame, Image};
use crate::simulator::{self, MANY, STORED_IMAGE, Simulator, seeded};
use crate::{Errno, Result};

fn find(tree: &Tree, path: &str) -> Result<Rc<Place>> {
    tree.find(&tree.root, path.as_bytes(), Follow::Yes)
}

fn names(directory: &Node) -> Result<Vec<String>> {
    let (mut names, mut cursor) = (Vec::new(), 0);
    while let Some((name, _, next)) = directory.entry(cursor)? {
        names.push(String::from_utf8_lossy(&name).into());
        cursor = next;
    }
    Ok(names)
}

fn tmp(tree: &Tree) -> Rc<Inode> {
    find(tree, "/tmp").unwrap().node.writable().unwrap().clone()
}

fn make_directory(parent: &Rc<Inode>, name: &str) -> Result<Rc<Inode>> {
    let child = parent.sibling(Body::directory(), 0o755);
    parent.link(name.as_bytes(), child.clone()).and(Ok(child))
}

#[test]
fn every_name_in_a_directory_of_many_blocks_is_listed_and_found() {
    let tree = &Simulator::new().boot().tree;
    let files: BTreeSet<_> = (0..MANY).map(|n| format!("file-{n}")).collect();
    let listed = names(&find(tree, "/many").unwrap().node).unwrap();
    assert_eq!(listed[..2], [".", ".."]);
    assert!(listed[2..].iter().eq(&files));
    for name in files {
        assert!(find(tree, &format!("/many/{name}")).is_ok());
        assert_eq!(find(tree, &format!("/many/{name}!")).err(), Some(Errno::ENOENT));
    }
}

#[test]
fn an_image_that_the_first_release_stored_is_read_whole() {
    let tree = &Simulator::with(STORED_IMAGE, &[]).boot().tree;
    let open =
        |path: &str| tree.find(&tree.root, path.as_bytes(), Follow::No).unwrap().node.clone();
    let file = |path: &str| {
        let (node, mut contents) = (open(path), Vec::new());
        node.read(0, &mut contents).unwrap();
        (node.metadata().kind == Kind::File).then_some((node.metadata().permissions, contents))
    };
    assert_eq!(
        names(&open("/")).unwrap(),
        [".", "..", "data", "link", "many", "program", "script"]
    );
    assert_eq!(file("data"), Some((0o644, (0..5000).map(simulator::data_byte).collect())));
    assert_eq!(file("program"), Some((0o755, simulator::program())));
    assert_eq!(file("script"), Some((0o755, b"#!/program -x\n".into())));
    assert_eq!(open("link").target(), Some(&b"many/../data"[..]));
    let many = Vec::from_iter((0..100).map(|n| format!("{n:03}-{}", "x".repeat(36))));
    assert_eq!(names(&open("many")).unwrap()[2..], many);
    assert!(many.iter().all(|name| file(&format!("many/{name}")) == Some((0o644, vec![]))));
}

#[test]
fn an_image_that_needs_an_unknown_feature_is_refused() {
    let mut image = STORED_IMAGE.to_vec();
    image[1024 + 80] |= 0x80;
    assert_eq!(erofs::Inode::root(&image, Frame(0), 1).err(), Some(Errno::EMEDIUMTYPE));
}

#[test]
fn a_walk_follows_links_and_crosses_mounts_both_ways() {
    let tree = &Simulator::new().boot().tree;
    let place = find(tree, "/../tmp/.././link").unwrap();
    let mut contents = Vec::new();
    place.node.read(0, &mut contents).unwrap();
    assert_eq!(place.path(), b"/data");
    assert_eq!(contents, (0..20_000).map(simulator::data_byte).collect::<Vec<_>>());
}

#[test]
fn a_bad_path_gets_the_errno_that_linux_gives() {
    let tree = &Simulator::new().boot().tree;
    let long = "x".repeat(NAME_MAX + 1);
    for (path, errno) in [
        ("", Errno::ENOENT),
        ("/missing/data", Errno::ENOENT),
        ("/data/", Errno::ENOTDIR),
        ("/data/..", Errno::ENOTDIR),
        ("/loop", Errno::ELOOP),
        (&long, Errno::ENAMETOOLONG),
    ] {
        assert_eq!(find(tree, path).err(), Some(errno), "{path}");
    }
}

#[test]
fn a_rename_neither_makes_a_cycle_nor_loses_a_directory() {
    let tmp = tmp(&Simulator::new().boot().tree);
    let outer = make_directory(&tmp, "outer").unwrap();
    let inner = make_directory(&outer, "inner").unwrap();
    make_directory(&tmp, "other").unwrap();
    assert_eq!(tmp.rename(b"outer", &inner, b"x"), Err(Errno::EINVAL));
    assert_eq!(tmp.rename(b"other", &tmp, b"outer"), Err(Errno::ENOTEMPTY));
    assert_eq!(tmp.rename(b"outer", &tmp, b"other"), Ok(()));
    assert_eq!(tmp.metadata().links, 3);
    assert_eq!(names(&Node::Memory(tmp)).unwrap(), [".", "..", "other"]);
}

#[test]
fn a_listing_misses_nothing_while_what_it_has_given_is_removed() {
    let tmp = tmp(&Simulator::new().boot().tree);
    (0..20).for_each(|n| drop(make_directory(&tmp, &n.to_string())));
    let (mut cursor, mut removed) = (2, 0);
    while let Some((name, _, next)) = tmp.entry(cursor).unwrap() {
        tmp.unlink(&name, true).unwrap();
        (cursor, removed) = (next, removed + 1);
    }
    assert_eq!(removed, 20);
}

#[test]
fn names_run_out_with_enospc_and_come_back_when_removed() {
    let tmp = tmp(&Simulator::new().boot().tree);
    let failure = (0..5000).find_map(|n| make_directory(&tmp, &n.to_string()).err());
    assert_eq!(failure, Some(Errno::ENOSPC));
    tmp.unlink(b"0", true).unwrap();
    assert!(make_directory(&tmp, "again").is_ok());
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_image_gives_errors_and_data_from_within_itself(
        damage in prop::collection::vec((1024..30_000usize, any::<u8>()), 1..400),
    ) {
        let mut bytes = simulator::image().bytes.to_vec();
        damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        let image = Image { bytes: bytes.leak(), ..simulator::image() };
        let Ok(root) = erofs::Inode::root(image.bytes, image.first, 1).map(Node::Image) else { return Ok(()) };
        for name in names(&root).unwrap_or_default() {
            let Ok(child) = root.lookup(name.as_bytes()) else { continue };
            let _ = (names(&child), child.lookup(b"file-7"));
            let mut contents = Vec::new();
            child.read(0, &mut contents).unwrap();
            prop_assert!(contents.len() <= image.bytes.len());
        }
    }
}
