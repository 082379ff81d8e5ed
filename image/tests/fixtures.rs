//! The stored samples in `fixtures/`, which every later release must open. None may be made again.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use quickmatch_image::{Entrypoint, FunctionSpec, Runtime, RuntimeStore, write_function_image};
use tempfile::TempDir;

/// All that is under `root`, by its path from there.
fn walk(root: &Path) -> Vec<PathBuf> {
    let (mut pending, mut all) = (vec![root.to_owned()], Vec::new());
    while let Some(folder) = pending.pop() {
        for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
            pending.extend(entry.file_type().unwrap().is_dir().then(|| entry.path()));
            all.push(entry.path().strip_prefix(root).unwrap().to_owned());
        }
    }
    all.sort();
    all
}

/// The samples, with those that end in `.zst` decompressed.
fn copy() -> TempDir {
    let (root, copy) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/v1"), TempDir::new().unwrap());
    for path in walk(&root) {
        let (from, to) = (root.join(&path), copy.path().join(&path));
        if from.is_dir() {
            fs::create_dir(to)
        } else if path.extension().is_some_and(|it| it == "zst") {
            fs::write(
                to.with_extension(""),
                zstd::decode_all(&fs::read(from).unwrap()[..]).unwrap(),
            )
        } else {
            fs::write(to, fs::read(from).unwrap())
        }
        .unwrap();
    }
    copy
}

/// A line for each path in an image, as erofs-utils reads it.
fn contents(image: &Path) -> Vec<String> {
    let out = TempDir::new().unwrap();
    let mut fsck = Command::new("fsck.erofs");
    fsck.arg(format!("--extract={}", out.path().display())).arg("--preserve-perms").arg(image);
    assert!(fsck.status().expect("erofs-utils is installed").success());
    let describe = |inner: PathBuf| {
        let (path, name) = (out.path().join(&inner), inner.display());
        match (path.read_link(), path.symlink_metadata().unwrap()) {
            (Ok(target), _) => format!("{name} -> {}", target.display()),
            (_, it) if it.is_dir() => format!("{name}/"),
            (_, it) => {
                format!("{name} {:o} {}", it.mode() & 0o777, fs::read_to_string(&path).unwrap())
            }
        }
    };
    walk(out.path()).into_iter().map(describe).collect()
}

/// Templates share a function's pages only while its zips give the same bytes.
#[test]
fn a_code_image_holds_its_zips_and_they_still_give_the_same_bytes() {
    let (samples, mut again) = (copy(), Vec::new());
    let [image, zip, layer] =
        ["image.erofs", "function.zip", "layer.zip"].map(|it| samples.path().join("code").join(it));
    assert_eq!(
        contents(&image),
        [
            "opt/",
            "opt/.node_modules/",
            "opt/.node_modules/p -> ../nodejs/node_modules/p",
            "opt/nodejs/",
            "opt/nodejs/node_modules/",
            "opt/nodejs/node_modules/p/",
            "opt/nodejs/node_modules/p/index.js 644 package",
            "task/",
            "task/app.js 644 handler",
            "task/link -> app.js",
            "task/run 755 program"
        ]
    );
    let [image, zip, layer] = [image, zip, layer].map(|path| fs::read(path).unwrap());
    let entrypoint = Entrypoint { runtime: Runtime::Node(20), handler: "app.main" };
    write_function_image(&zip, &[&layer], entrypoint, &mut again).unwrap();
    assert!(again == image);
}

#[test]
fn a_built_runtime_opens_and_its_manifest_gives_its_image_again() {
    let (samples, mut again) = (copy(), Vec::new());
    let store = RuntimeStore::new(samples.path().join("runtimes"));
    let image = store.stored(Runtime::ProvidedAl2023).unwrap();
    let expected = [
        "bin -> usr/bin",
        "etc/",
        "etc/passwd 644 root",
        "tmp/",
        "var/",
        "var/runtime/",
        "var/runtime/client 644 client",
    ];
    assert_eq!(contents(image.path()), expected);
    image.write_with(&[], &mut again).unwrap();
    assert!(again == fs::read(image.path()).unwrap() && image.origin().is_none());

    // One of another version counts as absent, and so is built again.
    let manifest = image.path().with_file_name("manifest.json");
    let newer = fs::read_to_string(&manifest).unwrap().replace("\"format\":3", "\"format\":4");
    fs::write(manifest, newer).unwrap();
    assert!(store.stored(Runtime::ProvidedAl2023).is_none());
}

#[test]
fn a_runtime_from_a_container_image_opens() {
    let samples = copy();
    let image =
        RuntimeStore::new(samples.path().join("runtimes")).image(Runtime::Node(22)).unwrap();
    assert_eq!(image.origin(), Some("example.com/base:1"));
    assert_eq!(
        contents(image.path()),
        [
            "app 755 client",
            "dev/",
            "etc/",
            "etc/hosts 644 127.0.0.1 localhost\n",
            "etc/resolv.conf 644 nameserver 169.254.100.5\n",
            "opt/",
            "proc/",
            "sys/",
            "tmp/",
            "var/",
            "var/task/"
        ]
    );
    let (name, version, region, variables) = ("f", "1", "us-east-1", &BTreeMap::new());
    let function = FunctionSpec { name, version, handler: "h", region, memory_mib: 128, variables };
    let launch = image.launch(&function);
    assert_eq!(launch.argv, ["/app", "h"]);
    assert!(launch.env.contains(&"A=b".into()));
}
