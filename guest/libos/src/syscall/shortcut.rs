//! Rewriting busy call sites to jump to the gate. Under shadow paging `syscall` takes 3 µs.
//!
//! Only the two bytes of a `syscall` that has just been executed are changed, so no other
//! instruction is touched and nothing need be decoded. They become the start of a five-byte jump,
//! whose last three bytes are whatever follows. Those fix its target to within 256 bytes; if there
//! is room there for a trampoline the site is rewritten, and otherwise it stays as it is.

use core::ops::Range;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ};

use super::SYSCALL_LEN;
use crate::memory::{AddressSpace, Area, Backing, PAGE_SIZE, Protection, page_ceil, page_floor};
use crate::{Errno, Result};

/// A rewrite changes page tables, which makes the next rewind dear. By this many calls, it has been
/// paid for. A rewind also puts the count back, and an instance that is kept warm adds to it.
const WORTHWHILE: u32 = 4096;

/// After that, the site of one call in this many is tried. It is prime so that a loop of calls
/// has each of its sites picked.
const SAMPLE: u32 = 61;

const SYSCALL: [u8; SYSCALL_LEN] = [0x0f, 0x05];
const JUMP: u8 = 0xe9;
const JUMP_LEN: usize = 5;
const TRAMPOLINE_LEN: usize = 20;

/// Whether the call with this number, counted from the template, is to be tried.
pub(super) fn is_due(count: u32) -> bool {
    count >= WORTHWHILE && count.is_multiple_of(SAMPLE)
}

/// Rewrites the `syscall` before `next`, if it is in an image: other code may be changed again.
pub(super) fn rewrite(space: &AddressSpace, next: usize, gate: usize) -> Result<()> {
    let site = next.wrapping_sub(SYSCALL_LEN);
    let [first, second, following @ ..] = space.read::<[u8; JUMP_LEN]>(site)?;
    let is_fixed = |area: &Area| matches!(area.backing, Backing::Image { .. }) && !area.shared;
    let code = Protection::from_bits(PROT_READ | PROT_EXEC);
    // A second `syscall` that began in the following bytes could be rewritten under this jump.
    let after: [u8; 4] = space.read(next)?;
    if [first, second] != SYSCALL
        || after.windows(2).any(|pair| pair == SYSCALL)
        || !space
            .mapped(site..site + JUMP_LEN)?
            .iter()
            .all(|(_, it)| is_fixed(it) && it.protection == code)
    {
        return Err(Errno::EINVAL);
    }

    let reach = i32::from_le_bytes([0, following[0], following[1], following[2]]);
    let window = (site + JUMP_LEN).checked_add_signed(reach as isize).ok_or(Errno::ENOMEM)?;
    let pages = AddressSpace::pages(page_floor(window), window % PAGE_SIZE + 256 + TRAMPOLINE_LEN)?;
    for page in pages.step_by(PAGE_SIZE).map(|page| page..page + PAGE_SIZE) {
        match space.mapped(page.clone()) {
            Err(_) => space.map(page, Area::private(Backing::Trampolines, 0, code))?,
            Ok(parts) if matches!(parts[0].1.backing, Backing::Trampolines) => {}
            Ok(_) => return Err(Errno::EEXIST),
        }
    }
    // A trampoline has zeros inside it, but ends with none.
    let used: [u8; 256 + TRAMPOLINE_LEN] = space.read(window)?;
    let is_free = |&low: &usize| used[low..][..TRAMPOLINE_LEN].iter().all(|&byte| byte == 0);
    let low = (0..256).find(is_free).ok_or(Errno::ENOMEM)?;

    // lea rcx, [next]; mov r11, gate; jmp r11. Both registers are `syscall`'s to overwrite.
    let back = i32::try_from(next as isize - (window + low + 7) as isize).or(Err(Errno::ENOMEM))?;
    let parts: [&[u8]; 5] = [
        &[0x48, 0x8d, 0x0d],
        &back.to_le_bytes(),
        &[0x49, 0xbb],
        &gate.to_le_bytes(),
        &[0x41, 0xff, 0xe3],
    ];
    patch(space, window + low, &parts.concat(), code)?;
    patch(space, site, &[JUMP, low as u8], code)
}

fn patch(space: &AddressSpace, at: usize, bytes: &[u8], code: Protection) -> Result<()> {
    let pages: Range<usize> = page_floor(at)..page_ceil(at + bytes.len());
    space.protect(pages.clone(), Protection::DATA)?;
    let written = space.write_bytes(at, bytes);
    space.protect(pages, code).and(written)
}
