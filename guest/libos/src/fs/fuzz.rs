use super::Kind;
use super::erofs::Inode;
use crate::machine::Frame;
use crate::memory::{Backing, PAGE_SIZE};
use crate::simulator::STORED_IMAGE;

/// A damaged image may have cycles.
const MAX_VISITS: usize = 1000;

/// An image, which is walked. Nothing that it yields may lie outside it.
pub fn guest_erofs(bytes: &[u8]) -> Option<()> {
    let is_inside = |part: &[u8]| {
        let (image, part) = (bytes.as_ptr_range(), part.as_ptr_range());
        image.start <= part.start && part.end <= image.end
    };
    let root = Inode::root(bytes, Frame(0), 1).ok()?;
    let (mut directories, mut visits, mut has_file) = (vec![root], 0, false);
    while let Some(directory) = directories.pop() {
        let mut cursor = 0;
        while visits < MAX_VISITS
            && let Ok(Some((name, child, next))) = directory.entry(cursor)
        {
            assert!(next > cursor && is_inside(name) && !name.contains(&0));
            (cursor, visits) = (next, visits + 1);

            let metadata = child.metadata();
            let Backing::Image { first, pages } = child.backing() else { panic!("not an image's") };
            assert!(is_inside(child.data) && metadata.size <= bytes.len() + PAGE_SIZE);
            assert!(first.0 as usize + pages <= bytes.len().div_ceil(PAGE_SIZE));
            assert_eq!(child.data, &bytes[first.address() as usize..][..child.data.len()]);
            assert!(child.target().is_none_or(|it| is_inside(it) && it.len() == metadata.size));
            // Names that are out of order or repeated may be missed, but none is made up.
            assert!(directory.lookup(&[name, &[0]].concat()).is_err());
            assert!(directory.lookup(name).is_ok() || bytes != STORED_IMAGE);
            has_file |= metadata.kind == Kind::File;
            match metadata.kind {
                Kind::Directory if !matches!(name, b"." | b"..") => directories.push(child),
                Kind::File => assert_eq!(child.data.len(), metadata.size),
                _ => {}
            }
        }
    }
    has_file.then_some(())
}

/// A function's code.
pub fn guest_erofs_samples() -> Vec<Vec<u8>> {
    vec![STORED_IMAGE.into()]
}
