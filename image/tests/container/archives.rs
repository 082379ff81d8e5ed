//! The formats of archives, and the documents in them.

use super::*;

fn tars() -> Vec<Vec<u8>> {
    vec![tar(&[(FILE, "a", "1")]), tar(&[(FILE, "b", "2")]), tar(&[(FILE, "a", "1")])]
}

/// As `docker save` once wrote it, with a link for the layer that comes twice.
fn saved(stored: &[Vec<u8>], images: usize) -> Vec<u8> {
    let config = configuration(&tars()).to_string();
    let name = format!("{}.json", &digest(config.as_bytes())[7..]);
    let image = json!({"Config": name, "Layers": ["0/layer.tar", "1/layer.tar", "2/layer.tar"]});
    let files = BTreeMap::from([
        ("manifest.json".into(), json!(vec![image; images]).to_string().into()),
        (name, config.into()),
        ("0/layer.tar".into(), stored[0].clone()),
        ("1/layer.tar".into(), stored[1].clone()),
    ]);
    [header(SYMLINK, b"2/layer.tar", "../0/layer.tar", 0).as_bytes(), &tar_of(&files)[..]].concat()
}

fn on(platform: &str, mut descriptor: Value) -> Value {
    let mut parts = platform.split('/');
    descriptor["platform"] =
        json!({"os": parts.next(), "architecture": parts.next(), "variant": parts.next()});
    descriptor
}

fn index(blobs: &mut Blobs, manifests: &[Value]) -> Value {
    blobs.put(json!({"manifests": manifests}).to_string())
}

#[test]
fn every_format_gives_the_same_image() {
    let (tars, mut blobs) = (tars(), Blobs::default());
    let manifest = blobs.image(&tars);
    let plain = blobs.layout(&[manifest.clone(), manifest.clone()]);
    let (container, image) = import(&plain).unwrap();
    assert_eq!(container.digest, manifest["digest"]);
    assert_eq!(
        [container.entrypoint, container.command],
        [["/lambda-entrypoint.sh"], ["app.handler"]]
    );
    assert_eq!(container.working_directory, "/var/task");

    let two_members = [gzip(&tars[0][..600]), gzip(&tars[0][600..])].concat();
    let stored = [two_members, zstd::encode_all(&tars[1][..], 1).unwrap(), tars[2].clone()];
    let compressed = layout(|blobs| blobs.manifest(&configuration(&tars), &stored));
    for archive in [gzip(&plain), compressed, saved(&tars, 1), gzip(&saved(&stored, 1))] {
        assert!(import(&archive).unwrap().1 == image);
    }
}

#[test]
fn an_index_gives_its_plainest_amd64_image_or_names_its_platforms() {
    let mut blobs = Blobs::default();
    let [right, wrong] = [blobs.image(&tars()), blobs.image(&[])];
    let mut attestation = on("unknown/unknown", wrong.clone());
    attestation["annotations"] = json!({"vnd.docker.reference.type": "attestation-manifest"});
    let mut manifests = vec![attestation];
    manifests.extend(["linux/arm/v7", "windows/amd64"].map(|it| on(it, wrong.clone())));
    let lacking = index(&mut blobs, &manifests);
    assert_refused(&blobs.layout(&[lacking]), "but for linux/arm/v7, windows/amd64");

    manifests.extend([on("linux/amd64/v3", wrong), on("linux/amd64", right.clone())]);
    let whole = index(&mut blobs, &manifests);
    let (container, image) = import(&blobs.layout(std::slice::from_ref(&whole))).unwrap();
    assert_eq!(container.digest, whole["digest"]);
    assert!(image == import(&blobs.layout(&[right])).unwrap().1);
}

#[test]
fn every_part_is_checked_against_its_digest() {
    let (tars, mut blobs) = (&tars()[..1], Blobs::default());
    let manifest = blobs.manifest(&configuration(tars), &[gzip(&tars[0])]);
    let top = [index(&mut blobs, &[manifest])];
    assert_eq!(blobs.0.len(), 4);
    for digest in blobs.0.keys() {
        let mut damaged = blobs.clone();
        damaged.0.get_mut(digest).unwrap()[20] ^= 1;
        assert_refused(&damaged.layout(&top), &format!("does not match its digest {digest}"));
        damaged.0.remove(digest);
        assert_refused(&damaged.layout(&top), "it lacks blobs/sha256/");
    }
    assert_refused(&saved(&[tars[0].clone(), tar(&[])], 1), "layer 2 does not match");
}

#[test]
fn a_bad_configuration_is_refused_with_its_cause() {
    for (field, value, cause) in [
        ("/architecture", json!("arm64\n"), "but for linux/arm64?"),
        ("/rootfs/diff_ids", json!([digest(b"")]), "number of layers"),
        ("/rootfs/diff_ids", json!(["sha256:../../x"]), "64 hexadecimal digits"),
        ("/config/Cmd", json!("text"), "expected a sequence"),
        ("/config/Cmd", json!(["a\0b"]), "has a NUL"),
        ("/config/Env", json!(["A=".repeat(20_000)]), "32768 bytes of ENTRYPOINT"),
        ("/os", json!(" ".repeat(4 << 20)), "4194304 bytes for its configuration"),
    ] {
        let mut configuration = configuration(&[]);
        *configuration.pointer_mut(field).unwrap() = value;
        assert_refused(&layout(|blobs| blobs.manifest(&configuration, &[])), cause);
    }
}

#[test]
fn what_is_not_an_archive_of_one_image_is_refused() {
    let mut blobs = Blobs::default();
    let images = [blobs.image(&[]), blobs.image(&tars())];
    let nested = (0..5).fold(images[0].clone(), |inner, _| index(&mut blobs, &[inner]));
    let huge = json!({"digest": digest(b""), "size": u64::MAX});
    let heavy = blobs.put(json!({"config": huge, "layers": [huge, huge]}).to_string());
    let first_schema = blobs.put(r#"{"schemaVersion": 1, "fsLayers": []}"#);
    for (archive, cause) in [
        (blobs.layout(&images), "several images"),
        (saved(&tars(), 2), "several images"),
        (saved(&tars(), 0), "lists no image"),
        (blobs.layout(&[]), "lists no image"),
        (blobs.layout(&[nested]), "4 nested indexes"),
        (blobs.layout(&[heavy]), "2147483648 bytes"),
        (blobs.layout(&[first_schema]), "schema 2"),
        (tar(&[(FILE, "bin/sh", "")]), "not `docker export`"),
        (b"PK\x03\x04".repeat(200), "no tar"),
    ] {
        assert_refused(&archive, cause);
    }
}
