//! A strict reader of what the writer makes, for fuzz targets. It shares no code with the writer.

use std::collections::BTreeMap;

const BLOCK: usize = 4096;

/// What is at a path.
#[derive(Debug, PartialEq, Eq)]
pub enum Found<'a> {
    Directory,
    File(&'a [u8]),
    Symlink(&'a [u8]),
}

/// Every path in `image` but its root. It panics at anything that a guest could trip over.
pub fn listing(image: &[u8]) -> BTreeMap<Vec<u8>, Found<'_>> {
    assert!(image.len().is_multiple_of(2 << 20) && number(image, 1024, 4) == 0xe0f5_e1e2);
    let root = number(image, 1024 + 14, 2);
    let (mut all, mut spans) = (BTreeMap::new(), BTreeMap::new());
    let mut pending = vec![(Vec::new(), root, root)];
    while let Some((path, nid, parent)) = pending.pop() {
        let [mode, size, block] =
            [(4, 2), (8, 8), (16, 4)].map(|it| number(image, nid * 32 + it.0, it.1));
        let data = &image[block * BLOCK..][..size];
        assert!(
            mode & 0o7444 == 0o444 && block + size.div_ceil(BLOCK) <= number(image, 1024 + 36, 4)
        );
        let is_first_name = spans.insert(nid, (block, size.div_ceil(BLOCK))).is_none();
        let found = match mode >> 12 {
            0o10 => Found::File(data),
            0o12 if size > 0 && !data.contains(&0) => Found::Symlink(data),
            0o04 if is_first_name => {
                let mut entries = Vec::from_iter(data.chunks(BLOCK).flat_map(entries));
                assert!(entries.is_sorted_by(|a, b| a.0 < b.0));
                let dots =
                    Vec::from_iter(entries.extract_if(.., |it| matches!(it.0, b"." | b"..")));
                assert!(dots.iter().map(|it| it.1).eq([nid, parent]));
                for (name, child) in entries {
                    assert!((1..=255).contains(&name.len()) && !name.contains(&b'/'));
                    pending.push(([&path, name].join(&b'/'), child, nid));
                }
                Found::Directory
            }
            _ => panic!("{} has the mode {mode:o}", path.escape_ascii()),
        };
        all.extend(path.get(1..).map(|path| (path.to_vec(), found)));
    }
    let mut spans = Vec::from_iter(spans.into_values().filter(|it| it.1 > 0));
    spans.sort_unstable();
    assert!(spans.is_sorted_by(|a, b| a.0 + a.1 <= b.0));
    all
}

/// The names in one block of a directory, with their inodes.
fn entries(block: &[u8]) -> impl Iterator<Item = (&[u8], usize)> {
    let start = |index: usize| number(block, 12 * index + 8, 2);
    let count = start(0) / 12;
    (0..count).map(move |index| {
        let name =
            &block[start(index)..if index + 1 < count { start(index + 1) } else { block.len() }];
        (name.split(|&byte| byte == 0).next().unwrap(), number(block, 12 * index, 8))
    })
}

fn number(bytes: &[u8], at: usize, len: usize) -> usize {
    bytes[at..at + len].iter().rfold(0, |value, &byte| value << 8 | usize::from(byte))
}
