//! How layers stack, and what hostile ones get.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// What is at each path: a file's text, `/` for a folder, or `->` and a link's target.
type Listing = BTreeMap<String, String>;

/// Without what every image is given.
fn listing(archive: &[u8]) -> Listing {
    let (root, mut listing) = (extract(archive), Listing::new());
    let mut pending = vec![root.path().to_owned()];
    while let Some(folder) = pending.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let name = path.strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
            let what = match path.read_link() {
                _ if ["dev", "etc", "opt", "proc", "sys", "tmp", "var"].contains(&&*name) => {
                    continue;
                }
                Ok(target) => format!("->{}", target.display()),
                Err(_) if path.is_file() => fs::read_to_string(path).unwrap(),
                Err(_) => {
                    pending.push(path);
                    "/".into()
                }
            };
            listing.insert(name, what);
        }
    }
    listing
}

#[track_caller]
fn assert_stacks(layers: &[&[Entry]], wanted: &[(&str, &str)]) {
    let wanted = Listing::from_iter(wanted.iter().map(|&(path, what)| (path.into(), what.into())));
    assert_eq!(listing(&stack(layers)), wanted);
}

#[test]
fn whiteouts_hide_only_what_lower_layers_have() {
    assert_stacks(
        &[
            &[(FILE, "a/old", "1"), (FILE, "b/old", "1"), (FILE, "c", "1")],
            &[(FILE, "a/new", "2"), (FILE, "a/.wh..wh..opq", ""), (FILE, "./.wh.b", "")],
            &[(FILE, "c", "3"), (FILE, ".wh.c", ""), (FILE, "a/.wh.", ""), (FILE, "a/.wh...", "")],
        ],
        &[("a", "/"), ("a/new", "2"), ("c", "3")],
    );
}

#[test]
fn an_opaque_folder_in_a_links_place_leaves_its_target_alone() {
    assert_stacks(
        &[
            &[(FILE, "usr/kept", "1"), (SYMLINK, "lib", "usr")],
            &[(FOLDER, "lib/", ""), (FILE, "lib/.wh..wh..opq", "")],
        ],
        &[("lib", "/"), ("usr", "/"), ("usr/kept", "1")],
    );
}

#[test]
fn no_link_leads_out_of_the_image() {
    let outside = TempDir::new().unwrap();
    let host = outside.path().to_str().unwrap();
    assert_stacks(
        &[
            &[(SYMLINK, "up", "../../.."), (SYMLINK, "a/top", "/b")],
            &[(FILE, "up/a/top/x", "1"), (FILE, "/y", "2"), (HARD_LINK, "z", "/a/top/x")],
        ],
        &[
            ("a", "/"),
            ("a/top", "->/b"),
            ("b", "/"),
            ("b/x", "1"),
            ("up", "->../../.."),
            ("y", "2"),
            ("z", "1"),
        ],
    );
    import(&stack(&[&[(SYMLINK, "out", host), (FILE, "out/x", "1")]])).unwrap();
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
}

#[test]
fn hard_links_share_their_bytes_and_outlive_their_target() {
    let large = "x".repeat(1 << 20);
    let links = ["b", "c", "d", "a"].map(|name| (HARD_LINK, name, "a"));
    let layers: [&[Entry]; 3] = [&[(FILE, "a", &large)], &links, &[(FILE, "a", "new")]];
    assert_eq!(import(&stack(&layers)).unwrap().1.len(), 2 << 20);
    assert_stacks(&layers, &[("a", "new"), ("b", &large), ("c", &large), ("d", &large)]);
}

#[test]
fn devices_and_pipes_are_left_out() {
    let special =
        [(EntryType::Char, "a", ""), (EntryType::Block, "b", ""), (EntryType::Fifo, "c", "")];
    assert_stacks(&[&[(FILE, "a", "1"), (FILE, "d", "1")], &special], &[("d", "1")]);
}

#[test]
fn odd_names_and_times_survive_and_everything_is_readable() {
    let (mut tar, long) = (tar::Builder::new(Vec::new()), "n".repeat(200));
    let mut program = header(FILE, b"", "", 0);
    program.set_mode(0o4700);
    tar.append_data(&mut program, &long, io::empty()).unwrap();
    tar.append(&header(FILE, b"caf\xe9", "", 0), io::empty()).unwrap();
    tar.append_pax_extensions([("path", &b"pax"[..])]).unwrap();
    tar.append(&header(FOLDER, b"short", "", 0), io::empty()).unwrap();
    let root = extract(&layout(|blobs| blobs.image(&[tar.into_inner().unwrap()])));
    for (name, mode) in [(long.as_bytes(), 0o100_755), (b"caf\xe9", 0o100_644), (b"pax", 0o040_755)]
    {
        let metadata = fs::metadata(root.path().join(OsStr::from_bytes(name))).unwrap();
        assert_eq!((metadata.mode(), metadata.mtime()), (mode, 1_700_000_000));
    }
}

#[test]
fn a_guest_gets_its_mount_points_and_its_name_service() {
    let entries =
        [(SYMLINK, "etc/resolv.conf", "../run/x"), (SYMLINK, "tmp", "a"), (SYMLINK, "opt", "b")];
    let root = extract(&stack(&[&entries]));
    let kind = |path| root.path().join(path).symlink_metadata().unwrap().file_type();
    assert!(["dev", "proc", "sys", "tmp", "b", "var/task"].map(kind).iter().all(|it| it.is_dir()));
    let read = |path| fs::read_to_string(root.path().join(path)).unwrap();
    assert!(
        read("etc/resolv.conf").starts_with("nameserver ")
            && read("etc/hosts").contains("localhost")
    );
    assert!(!root.path().join("run").exists());
}

#[test]
fn a_hostile_entry_is_refused_with_its_cause() {
    let pax_sparse = (EntryType::XHeader, "x", "22 GNU.sparse.major=1\n");
    let (long, longer) = ("n/".repeat(2001), "n".repeat(2 << 20));
    for (entries, cause) in [
        (&[(FILE, "../\x1b[2J", "")][..], "escapes its folder"),
        (
            &[(SYMLINK, "a", "b"), (SYMLINK, "b", "a"), (FILE, "a/x", "")],
            "\"a/x\" lies behind a loop",
        ),
        (&[(FILE, "a", ""), (FILE, "a/x", "")], "inside a file"),
        (&[(FILE, ".", "")], "duplicate"),
        (&[(SYMLINK, "a", "")], "target is empty"),
        (&[(HARD_LINK, "a", "etc/passwd")], "hard link to a folder or to nothing"),
        (&[(FOLDER, "a", ""), (HARD_LINK, "a/b", "a")], "hard link to a folder"),
        (&[(FILE, "var/task", "")], "\"/var/task\" must be a folder"),
        (&[(EntryType::new(b'M'), "a", "")], "entry of type 'M'"),
        (&[pax_sparse, (FILE, "a", "")], "sparse"),
        (&[(EntryType::GNULongName, "x", &long), (FILE, "a", "")], "path over 4000 bytes"),
        (&[(EntryType::GNULongName, "x", &longer), (FILE, "a", "")], "bytes of headers"),
    ] {
        assert_refused(&stack(&[entries]), cause);
    }
}

#[test]
fn a_layer_that_claims_too_much_or_holds_too_little_is_refused() {
    let claiming =
        |size| layout(|blobs| blobs.image(&[header(FILE, b"a", "", size).as_bytes().into()]));
    assert_refused(&claiming((2 << 30) + 1), "limit of 2147483648 bytes");
    assert_refused(&claiming(1), "layer 1 cannot be read: it is cut short");
    assert_refused(&layout(|blobs| blobs.image(&[vec![7; 999]])), "it is no tar");
    assert_refused(&stack(&[&[][..]; 129]), "limit of 128 layers");
}

#[test]
fn a_flood_of_entries_is_refused() {
    let thousand = header(EntryType::Fifo, b"a", "", 0).as_bytes().repeat(1000);
    let bomb = zstd::encode_all(&thousand[..], 1).unwrap().repeat(301);
    let archive = layout(|blobs| blobs.manifest(&configuration(&[Vec::new()]), &[bomb]));
    assert_refused(&archive, "limit of 300000 files");
}

#[test]
fn a_full_disk_is_not_blamed_on_the_image() {
    let (archive, full) = (file_of(&stack(&[])), fs::File::create("/dev/full").unwrap());
    assert!(matches!(convert(Source::Archive(&archive), full), Err(ContainerError::Output(_))));
}

/// A layer as a builder makes it: each folder comes before what it holds.
fn layers() -> impl Strategy<Value = Vec<(EntryType, String, String)>> {
    let leaf = prop_oneof![
        4 => ("[abc]", "[0-9]{0,3}").prop_map(|(name, text)| (FILE, name, text)),
        2 => ("[abc]", "/?[abc]").prop_map(|(name, target)| (SYMLINK, name, target)),
        1 => "[abc]".prop_map(|name| (FOLDER, name, String::new())),
        2 => r"\.wh\.([abc]|\.wh\.\.opq)".prop_map(|name| (FILE, name, String::new())),
    ];
    vec((vec("[abc]", 0..3), leaf), 0..8).prop_map(|items| {
        let mut entries = Vec::new();
        for (folders, (kind, name, text)) in items {
            let parents = (1..=folders.len()).map(|depth| folders[..depth].join("/"));
            entries.extend(parents.map(|path| (FOLDER, path, String::new())));
            entries.push((kind, [folders, vec![name]].concat().join("/"), text));
        }
        entries
    })
}

/// OCI's rules, on a flat map.
fn apply(model: &mut Listing, layer: &[Entry]) {
    let mut added = Vec::new();
    for entry @ (_, path, _) in layer {
        match path.split_once(".wh.") {
            Some((folder, ".wh..opq")) => model.retain(|it, _| !it.starts_with(folder)),
            Some((folder, name)) => model.retain(|it, _| !it.starts_with(&[folder, name].concat())),
            None => added.push(entry),
        }
    }
    for &(kind, path, text) in added {
        if kind != FOLDER || model.get(path).is_none_or(|it| it != "/") {
            model.retain(|it, _| !Path::new(it).starts_with(path));
        }
        let mark = match kind {
            FOLDER => "/",
            SYMLINK => "->",
            _ => "",
        };
        model.insert(path.into(), [mark, text].concat());
    }
}

fn borrowed(entries: &[(EntryType, String, String)]) -> Vec<Entry<'_>> {
    entries.iter().map(|(kind, path, text)| (*kind, &**path, &**text)).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        ..Default::default()
    })]

    #[test]
    fn layers_stack_as_the_specification_says(layers in vec(layers(), 1..5)) {
        let (layers, mut model) = (Vec::from_iter(layers.iter().map(|it| borrowed(it))), Listing::new());
        layers.iter().for_each(|layer| apply(&mut model, layer));
        prop_assert_eq!(listing(&stack(&Vec::from_iter(layers.iter().map(Vec::as_slice)))), model);
    }

    #[test]
    fn any_entries_are_a_sound_image_or_the_images_fault(
        entries in vec((
            prop::sample::select(vec![FILE, FOLDER, SYMLINK, SYMLINK, HARD_LINK, EntryType::Fifo]),
            r"/?((a|b|etc|\.)/){0,2}(a|b|etc|tmp|var|\.wh\.a|\.wh\.\.wh\.\.opq)",
            r"/?((a|b|\.\.)/){0,2}(a|b|\.)",
        ), 0..6),
    ) {
        let archive = stack(&[&borrowed(&entries)]);
        match import(&archive) {
            Ok(_) => prop_assert!(extract(&archive).path().join("proc").is_dir()),
            Err(error) => prop_assert!(matches!(error, ContainerError::Path { .. }), "{error}"),
        }
    }

    #[test]
    fn a_corrupted_tar_is_an_image_or_the_images_fault(
        changes in vec((prop::sample::select(vec![0, 2, 3, 5]), 0..160_usize, any::<u8>()), 1..6),
    ) {
        let pax = (EntryType::XHeader, "x", "10 size=1\n");
        let mut layer = tar(&[(FILE, "a/b", "text"), (SYMLINK, "c", "a"), pax, (FILE, "c/d", "1")]);
        for (block, at, byte) in changes {
            // With a good checksum, so that the damage gets past the first test.
            let (block, mut header) = (&mut layer[block * 512..][..512], Header::new_old());
            block[at] = byte;
            header.as_mut_bytes().copy_from_slice(block);
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
        let outcome = import(&layout(|blobs| blobs.image(&[layer])));
        prop_assert!(!matches!(outcome, Err(ContainerError::Output(_))));
    }
}
