//! Where a shared library should lie in an image.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use quickmatch_abi::{HUGE_LIBRARY, PAGE_SIZE};

const SHARED_OBJECT: u64 = 3;
const LOAD: u64 = 1;
const WRITABLE: u64 = 2;
const PROGRAM_HEADER: usize = 56;

/// The size of the code and constants before a large library's first writable page. If a huge page
/// of the image ends there, the guest can map them with it.
pub fn constant_part(name: &str, file: &Path) -> Option<u64> {
    let mut head = [0; PAGE_SIZE];
    name.contains(".so").then(|| File::open(file).ok()?.read_exact_at(&mut head, 0).ok())??;
    let field = |bytes: &[u8], at: usize, len: usize| {
        bytes[at..at + len].iter().rfold(0, |value, &byte| value << 8 | u64::from(byte))
    };
    if !head.starts_with(b"\x7fELF\x02") || field(&head, 16, 2) != SHARED_OBJECT {
        return None;
    }
    let segments = head.get(field(&head, 32, 8) as usize..)?.chunks_exact(PROGRAM_HEADER);
    let data = (segments.take(field(&head, 56, 2) as usize))
        .find(|it| field(it, 0, 4) == LOAD && field(it, 4, 4) & WRITABLE != 0)?;
    Some(field(data, 16, 8) & !(PAGE_SIZE as u64 - 1)).filter(|&len| len >= HUGE_LIBRARY as u64)
}
