use quickmatch_snapshotd::Settings;

use super::*;
use crate::versioned::Versioned;

const LINUX: &[u8] = include_bytes!("../../../fixtures/v1/linux.state");
const UNIKERNEL: &[u8] = include_bytes!("../../../fixtures/v1/unikernel.state");
const FUNCTION: &[u8] = include_bytes!("../../../fixtures/v1/function.state");

#[test]
fn state_files_of_format_1_are_imported_whole() {
    let dir = tempfile::tempdir().unwrap();
    let (store, domain) =
        (Store::open(dir.path(), &Settings::default()).unwrap(), "a".parse().unwrap());
    for (name, state, ram_mib, parts) in [
        ("linux", LINUX, 128, &[Part::State, Part::Disk, Part::Layer][..]),
        ("unikernel", UNIKERNEL, 166, &[Part::Runtime, Part::Code, Part::State]),
        ("function", FUNCTION, 166, &[Part::Runtime, Part::Code, Part::State, Part::Zip]),
    ] {
        let files = state.chain(io::BufReader::new(io::repeat(0).take(ram_mib << 20)));
        let template =
            import(&store, &domain, &name.parse().unwrap(), state.len() as u64, files).unwrap();
        let (manifest, mut exported) = (template.manifest(), Vec::new());
        assert_eq!(Details::of(&manifest).unwrap().to_value().unwrap(), manifest.details);
        for &part in parts {
            assert_eq!(store.read(&template, part, 99).unwrap(), part.name().as_bytes());
        }
        Export::state(&manifest).unwrap().write(&store, &template, &mut exported).unwrap();
        assert_eq!(exported, state);
    }
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let newer = [&[VERSION + 1], &LINUX[MAGIC.len() + 1..]].concat();
    let error = Header::read(&mut newer.take(newer.len() as u64)).err().unwrap();
    assert!(error.to_string().contains("is in format 2"), "{error}");
}
