//! Fuzzing a pack.

use quickmatch_mmtemplate::{PAGE_SIZE, Page, hash_pages};

use super::pack::{FRAME_PAGES, Label, Pack};

/// A count of pages in one byte, and an object, which is named by the hash of its table. Its frames
/// lie end to end, and each gives the pages that the table lists, or none.
pub fn s3_pack(bytes: &[u8]) -> Option<()> {
    let (&count, object) = bytes.split_first()?;
    let label = |table: &[u8]| Label::parse(&format!("{}-{count}", blake3::hash(table)));
    let len = label(&[]).map(Label::table_len)?;
    let table = &object[..len.min(object.len())];
    let pack = Pack::parse(String::new(), label(table).unwrap(), table).ok()?;
    assert!(table.starts_with(b"QMPACK\0\x01") && pack.hashes.len() == usize::from(count));
    let (mut end, mut is_whole) = (len as u64, true);
    for (frame, hashes) in pack.hashes.chunks(FRAME_PAGES).enumerate() {
        let span = pack.span(frame..frame + 1);
        assert!(span.start == end && span.end - end <= ((FRAME_PAGES + 1) * PAGE_SIZE) as u64);
        end = span.end;
        match pack.unpack(frame, 0, object) {
            Ok(pages) => assert!(hash_pages(&pages) == hashes),
            Err(_) => is_whole = false,
        }
    }
    assert_eq!(pack.bytes(), end);
    is_whole.then_some(())
}

/// Packs of one frame and of two.
pub fn s3_pack_samples() -> Vec<Vec<u8>> {
    let pack = |count: u8| {
        let pages: Vec<Page> = (1..=count).map(|byte| [byte; PAGE_SIZE]).collect();
        let mut object = Pack::build("", &hash_pages(&pages), &pages).unwrap().1;
        // They are random.
        object[8..16].fill(0);
        [&[count], &object[..]].concat()
    };
    vec![pack(1), pack(18)]
}
