use std::fs::File;

use proptest::collection::vec;
use proptest::prelude::*;
use tempfile::TempDir;

use super::*;

const LIMIT: u64 = 4096;

fn open(dir: &TempDir, limit: u64) -> Arc<Journal> {
    Journals::open(dir.path().into(), limit).unwrap().journal(Uuid::nil())
}

fn texts(page: Page) -> Vec<String> {
    page.lines.into_iter().map(|line| line.text).collect()
}

fn files(dir: &TempDir) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir.path().join(Uuid::nil().to_string())).into_iter().flatten();
    entries.map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_torn_line_is_cut_off_and_spoils_no_other() {
    let dir = tempfile::tempdir().unwrap();
    let journal = open(&dir, LIMIT);
    journal.pen(None).line("one");
    journal.flush().unwrap();
    File::options().append(true).open(&files(&dir)[0]).unwrap().write_all(b"17 - tw").unwrap();
    let journal = open(&dir, LIMIT);
    journal.pen(None).line("three");
    assert_eq!(texts(journal.read(0, None).unwrap()), ["one", "three"]);
}

#[test]
fn a_flood_is_counted_and_not_held() {
    let dir = tempfile::tempdir().unwrap();
    let journal = open(&dir, 8 << 20);
    journal.pen(Some("id")).write(&vec![b'x'; 4 * MAX_PENDING]);
    assert!(journal.pending.lock().bytes.len() < MAX_PENDING + 2 * MAX_LINE);
    let last = texts(journal.read(0, Some(2)).unwrap());
    assert_eq!(last[0].len(), MAX_LINE);
    assert_eq!(last[1], "quickmatch: 192 lines came too fast, and were not kept");
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("format.json"), r#"{"format":2}"#).unwrap();
    let error = Journals::open(dir.path().into(), LIMIT).err().unwrap().to_string();
    assert!(error.contains("format.json is in format 2"), "{error}");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, ..crate::seeded() })]

    #[test]
    fn a_follower_sees_each_line_once_and_the_disk_keeps_only_the_newest(
        batches in vec((vec("[a-z é]{0,60}", 0..12), 1..50usize, any::<bool>()), 0..40),
    ) {
        let (dir, mut all, mut next) = (tempfile::tempdir().unwrap(), Vec::new(), 0);
        let mut journal = open(&dir, LIMIT);
        for (lines, cut, restarts) in batches {
            let output = String::from_iter(lines.iter().flat_map(|line| [line, "\n"]));
            let mut pen = journal.pen(Some("id"));
            output.as_bytes().chunks(cut).for_each(|piece| pen.write(piece));
            let page = journal.read(next, None).unwrap();
            next = page.next;
            prop_assert_eq!(&texts(page), &lines);
            all.extend(lines);
            if restarts {
                journal = open(&dir, LIMIT);
            }
        }
        let held: u64 = files(&dir).iter().map(|it| it.metadata().unwrap().len()).sum();
        prop_assert!(held <= LIMIT && held >= next.min(LIMIT / 2));
        prop_assert!(all.ends_with(&texts(journal.read(0, None).unwrap())));
    }
}
