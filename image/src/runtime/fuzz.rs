//! Fuzzing the records of a runtime store.

use std::path::Path;

use serde::Serialize;

use super::imported::Imported;
use super::manifest::{ImageName, Manifest};
use crate::erofs::listing::listing;

/// A `manifest.json` or a `container.json`. Its image is inside its folder, it reads back the same,
/// and a root that it plans is a sound image or is refused.
pub fn runtime_records(bytes: &[u8]) -> Option<()> {
    let (imported, built) = (Imported::parse(bytes), Manifest::parse(bytes));
    if let Some(record) = &imported {
        check(record, &record.image, Imported::parse);
    }
    if let Some(manifest) = &built {
        let (json, mut image) = (check(manifest, &manifest.image, Manifest::parse), Vec::new());
        // Such an entry would have this host's files read.
        if !json.contains("\"Host\"") && manifest.root.write(Path::new(""), &mut image).is_ok() {
            listing(&image);
        }
    }
    (imported.is_some() || built.is_some()).then_some(())
}

/// The stored samples, and one of them with text in place of each host's file.
pub fn runtime_records_samples() -> Vec<Vec<u8>> {
    let built = include_str!("../../fixtures/v1/runtimes/provided.al2023/manifest.json");
    let imported = include_str!("../../fixtures/v1/runtimes/nodejs22.x/container.json");
    vec![built.into(), built.replace("\"Host\"", "\"Text\"").into(), imported.into()]
}

/// Gives the record as it would be written.
fn check<T: Serialize>(record: &T, image: &ImageName, parse: fn(&[u8]) -> Option<T>) -> String {
    assert_eq!(Path::new("/folder").join(image).parent(), Some(Path::new("/folder")));
    let json = serde_json::to_string(record).unwrap();
    assert_eq!(serde_json::to_string(&parse(json.as_bytes()).unwrap()).unwrap(), json);
    json
}
