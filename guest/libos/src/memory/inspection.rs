//! Strict gates: no page runs until it is known to hold no way to change the protection keys.
//!
//! Every page is mapped so that it cannot be executed, and is inspected when that faults. Any later
//! change to its mapping undoes that, so no path that makes or moves a page needs a check of its own.

use quickmatch_abi::PAGE_SIZE;

use super::tables::Page;
use super::{AddressSpace, Area, Backing, Protection, Violation};
use crate::host::Host;

static WRPKRU: [u8; 3] = [0x0f, 0x01, 0xef];
const BREAKPOINT: u8 = 0xcc;

/// How much of each neighbouring page is read too. An instruction may lie across two.
const MARGIN: usize = 8;

/// An instruction that can write PKRU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    /// The WRPKRU that ends glibc's `pkey_set`. No program here has a key to set, so it can go.
    KeySetter,
    /// The XRSTOR in glibc's lazy binding, which must stay. It cannot load PKRU, whatever its
    /// operands, because the stub keeps that out of XCR0.
    Resolver,
    /// Any other, by its name.
    Forbidden(&'static str),
}

/// Each such instruction that could be decoded from any offset of `code`.
pub fn inspect(code: &[u8]) -> impl Iterator<Item = (usize, Finding)> {
    // As an operand in this very code, it would be one.
    let wrpkru = *core::hint::black_box(&WRPKRU);
    code.windows(3).enumerate().filter_map(move |(at, bytes)| {
        let (before, rest) = code.split_at(at);
        let finding = match *bytes {
            _ if bytes == wrpkru => match rest[3..] {
                // xor eax, eax; ret
                [0x31, 0xc0, 0xc3, ..] => Finding::KeySetter,
                _ => Finding::Forbidden("WRPKRU"),
            },
            // With a register for its operand, this is LFENCE.
            [0x0f, 0xae, operand @ ..0xc0] if operand >> 3 & 7 == 5 => match (before, &rest[2..]) {
                // xor edx, edx; xrstor [rsp + 64]
                ([.., 0x31, 0xd2], [0x6c, 0x24, 0x40, ..]) => Finding::Resolver,
                _ => Finding::Forbidden("XRSTOR"),
            },
            _ => return None,
        };
        Some((at, finding))
    })
}

impl Area {
    /// Whether it is executable, and could be written without becoming less so.
    pub fn is_writable_code(&self) -> bool {
        let is_aliased = self.shared && matches!(self.backing, Backing::Memory(_));
        self.protection.execute && (self.protection.write || is_aliased)
    }
}

impl AddressSpace {
    /// Lets the page at `at` run, where `area` starts, or else logs why not.
    pub(super) fn admit(&self, at: usize, area: &Area) -> Result<(), Violation> {
        let refuse = |what: &str, offset: usize| {
            let file = area.name.as_ref().map_or("memory".into(), |place| place.path());
            let offset =
                if area.name.is_some() { area.offset * PAGE_SIZE } else { at }.wrapping_add(offset);
            let file = file.escape_ascii();
            Host(self.physical.machine)
                .log(format_args!("quickmatch: strict gates: {file} has {what} at {offset:#x}"));
            Err(Violation::Forbidden)
        };
        if area.is_writable_code() {
            return refuse("writable code", 0);
        }
        let mut bytes = [0; PAGE_SIZE + 2 * MARGIN];
        // A neighbour that cannot be read cannot run either, until it has been inspected beside this.
        _ = self.read_bytes(at - MARGIN, &mut bytes[..MARGIN]);
        _ = self.read_bytes(at + PAGE_SIZE, &mut bytes[MARGIN + PAGE_SIZE..]);
        self.read_bytes(at, &mut bytes[MARGIN..][..PAGE_SIZE]).or(Err(Violation::PastEndOfFile))?;

        let mut patched = bytes;
        for (start, finding) in
            inspect(&bytes).filter(|it| (MARGIN - 2..MARGIN + PAGE_SIZE).contains(&it.0))
        {
            match finding {
                Finding::KeySetter => patched[start..][..WRPKRU.len()].fill(BREAKPOINT),
                Finding::Resolver => {}
                Finding::Forbidden(name) => return refuse(name, start.wrapping_sub(MARGIN)),
            }
        }
        // What is in memory could be written through its file.
        let needs_copy = patched != bytes || matches!(area.backing, Backing::Memory(_));
        let admitted = self.tables.fill(at..at + PAGE_SIZE, |_, page| {
            let Some(mut page) = page else { return Ok(None) };
            if needs_copy {
                let copy = self.physical.allocate()?;
                self.physical.machine.write_frame(copy, 0, &patched[MARGIN..][..PAGE_SIZE]);
                page.held.then(|| self.physical.release(page.frame));
                (page.frame, page.held) = (copy, true);
            }
            Ok(Some(Page { protection: Protection { execute: true, ..page.protection }, ..page }))
        });
        admitted.inspect_err(|_| self.physical.exhaust()).or(Err(Violation::OutOfMemory))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use quickmatch_abi::frame::Gates;

    use super::*;
    use crate::memory::Access;
    use crate::simulator::{Simulator, seeded};

    const AT: usize = 1 << 20;
    const CODE: Protection = Protection { read: true, write: false, execute: true };

    /// Whether each of two pages may run, with `code` at an offset, and what is there afterwards.
    fn admit(code: &[u8], offset: usize) -> ([bool; 2], Vec<u8>) {
        let space = AddressSpace::new(Simulator::new().physical_with(Gates::Strict)).unwrap();
        let (pages, both) = (AT..AT + 2 * PAGE_SIZE, [AT, AT + PAGE_SIZE]);
        space.map(pages.clone(), Area::anonymous(Protection::DATA)).unwrap();
        space.write_bytes(AT + offset, code).unwrap();
        space.protect(pages, CODE).unwrap();
        let runs = |page| space.tables.get(page).unwrap().protection.execute;
        assert_eq!(both.map(runs), [false; 2]);
        both.iter().for_each(|&page| _ = space.fault(page, Access::Execute));
        (both.map(runs), space.read_array(AT + offset, code.len()).unwrap())
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn only_the_pages_that_hold_part_of_such_an_instruction_are_refused(
            code in prop::sample::select(vec![WRPKRU, [0x0f, 0xae, 0x28], [0x0f, 0xae, 0xaf]]),
            offset in PAGE_SIZE - 12..PAGE_SIZE + 12,
        ) {
            prop_assert_eq!(admit(&code, offset).0, [offset >= PAGE_SIZE, offset + 3 <= PAGE_SIZE]);
        }

        #[test]
        fn glibcs_own_run_wherever_they_lie_and_its_wrpkru_is_gone(offset in PAGE_SIZE - 12..PAGE_SIZE + 4) {
            let harmless = [0x0f, 0xae, 0xe8, 0x31, 0xd2, 0x0f, 0xae, 0x6c, 0x24, 0x40];
            prop_assert_eq!(admit(&harmless, offset), ([true; 2], harmless.into()));
            let (runs, after) = admit(&[0x0f, 0x01, 0xef, 0x31, 0xc0, 0xc3], offset);
            prop_assert_eq!((runs, after[0]), ([true; 2], BREAKPOINT));
        }
    }
}
