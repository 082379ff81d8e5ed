//! Starting a program: its files mapped, and its first stack.

use alloc::boxed::Box;
use alloc::rc::Rc;

use linux_raw_sys::auxvec::*;

use super::elf::Elf;
use crate::entropy::Entropy;
use crate::fs::{Follow, Kind, Place, Tree};
use crate::machine::{Context, USER_END};
use crate::memory::{AddressSpace, Area, KIB, MIB, PAGE_SIZE, Protection};
use crate::{Errno, GID, Result, UID};

/// The size of the first thread's stack, which is Lambda's.
pub const STACK_SIZE: usize = 8 * MIB;
const STACK_TOP: usize = USER_END - PAGE_SIZE;

/// How much of the stack is mapped from the start. It is ample for an interpreter's calls.
const STACK_READY: usize = 256 * KIB;

/// The room for arguments and variables. The stack proper starts below it however little they
/// take, so that its addresses, which programs keep in their heaps, do not depend on them.
const STRINGS_SIZE: usize = 128 * KIB;

/// Where a relocatable program goes, which leaves room above it for its heap.
const PROGRAM_BASE: usize = 0x5555_5540_0000;

const HWCAP2_FSGSBASE: usize = 2;

/// Loads the program `argv[0]` into an empty address space, and returns its first thread's state.
pub fn load(
    space: &AddressSpace,
    (tree, cwd): (&Tree, &Rc<Place>),
    entropy: &Entropy,
    argv: &[&str],
    env: &[&str],
) -> Result<Box<Context>> {
    let open = |path: &[u8]| {
        let node = tree.find(cwd, path, Follow::Yes)?.node.clone();
        let metadata = node.metadata();
        if metadata.kind != Kind::File || metadata.permissions & 0o111 == 0 {
            return Err(Errno::EACCES);
        }
        Elf::parse(node)
    };
    let program = open(argv.first().ok_or(Errno::ENOENT)?.as_bytes())?;
    let interpreter = program.interpreter.as_deref().map(open).transpose()?;
    let program = program.map(space, PROGRAM_BASE)?;
    let interpreter = interpreter.map(|elf| elf.map(space, 0)).transpose()?;
    space.start_heap(program.end);

    let stack = Area::anonymous(Protection::DATA);
    let ready = STACK_TOP - STRINGS_SIZE - STACK_READY;
    space.map(STACK_TOP - STACK_SIZE..ready, stack.clone())?;
    space.map(ready..STACK_TOP, stack)?;

    let mut strings = Strings { space, next: STACK_TOP - STRINGS_SIZE };
    let mut random = [0; 16];
    entropy.fill(&mut random);
    let (random, platform) = (strings.push(&random)?, strings.push(b"x86_64")?);
    let mut words = alloc::vec![argv.len()];
    for list in [argv, env] {
        for string in list {
            words.push(strings.push(string.as_bytes())?);
        }
        words.push(0);
    }
    let auxiliary = [
        (AT_PHDR, program.segments.0),
        (AT_PHNUM, program.segments.1),
        (AT_PHENT, Elf::SEGMENT_SIZE),
        (AT_ENTRY, program.entry),
        (AT_BASE, interpreter.as_ref().map_or(0, |mapped| mapped.bias)),
        (AT_SYSINFO_EHDR, space.map_vdso()?),
        (AT_PAGESZ, PAGE_SIZE),
        (AT_CLKTCK, 100),
        (AT_UID, UID as usize),
        (AT_EUID, UID as usize),
        (AT_GID, GID as usize),
        (AT_EGID, GID as usize),
        (AT_SECURE, 0),
        (AT_HWCAP2, HWCAP2_FSGSBASE),
        (AT_RANDOM, random),
        (AT_PLATFORM, platform),
        (AT_EXECFN, words[1]),
        (AT_NULL, 0),
    ];
    words.extend(auxiliary.iter().flat_map(|&(key, value)| [key as usize, value]));
    let rsp = STACK_TOP - STRINGS_SIZE - size_of_val(&words[..]).next_multiple_of(PAGE_SIZE);
    space.write(rsp, &words[..])?;
    Ok(Context::at_entry(interpreter.unwrap_or(program).entry, rsp))
}

struct Strings<'a> {
    space: &'a AddressSpace,
    next: usize,
}

impl Strings<'_> {
    /// Stores `bytes`, which the zeros after them terminate, and returns their address.
    fn push(&mut self, bytes: &[u8]) -> Result<usize> {
        let address = self.next;
        self.next += bytes.len() + 1;
        if self.next > STACK_TOP {
            return Err(Errno::E2BIG);
        }
        self.space.write_bytes(address, bytes).and(Ok(address))
    }
}
