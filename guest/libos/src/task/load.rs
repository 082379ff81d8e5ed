//! Starting a program: finding what runs it, mapping its files, and making its first stack.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::auxvec::*;

use super::delivery::MIN_SIGNAL_STACK;
use super::elf::Elf;
use crate::fs::{Follow, Kind, Node, Place};
use crate::kernel::Kernel;
use crate::machine::{Context, USER_END};
use crate::memory::{AddressSpace, Area, KIB, MIB, PAGE_SIZE, Protection};
use crate::{Errno, GID, Result, UID};

/// The size of the first thread's stack, which is Lambda's.
pub const STACK_SIZE: usize = 8 * MIB;
const STACK_TOP: usize = USER_END - PAGE_SIZE;

/// How much of the stack is mapped from the start. It is ample for an interpreter's calls.
const STACK_READY: usize = 256 * KIB;

/// The most that arguments and variables may take, with their pointers. It is what Linux allows.
pub const MAX_STRINGS: usize = STACK_SIZE / 4;

/// Their room is a multiple of this. Stack addresses, which programs keep in their heaps, are
/// then the same in functions that differ a little.
const STRINGS_STEP: usize = 32 * KIB;

/// Where a relocatable program goes, which leaves room above it for its heap.
const PROGRAM_BASE: usize = 0x5555_5540_0000;

/// Linux's limits on a `#!` line, and on scripts that are run by scripts.
const MAX_SCRIPT_LINE: usize = 256;
const MAX_SCRIPT_DEPTH: usize = 5;

const HWCAP2_FSGSBASE: usize = 2;

/// What is to be run.
pub struct Command {
    pub file: Rc<Place>,
    /// The name by which the file was asked for.
    pub path: Vec<u8>,
    pub argv: Vec<Vec<u8>>,
    pub env: Vec<Vec<u8>>,
}

/// What a process is running, for `/proc`.
pub struct Program {
    pub file: Rc<Place>,
    /// Where its arguments and its variables lie in its memory.
    pub strings: [core::ops::Range<usize>; 2],
}

/// A program that is ready to run.
pub struct Loaded {
    pub space: Rc<AddressSpace>,
    pub context: Box<Context>,
    pub program: Rc<Program>,
    /// The name of its first thread.
    pub name: [u8; 16],
}

fn executable(place: Rc<Place>) -> Result<Rc<Place>> {
    let metadata = place.node.metadata();
    let allowed = metadata.kind == Kind::File && metadata.permissions & 0o111 != 0;
    if allowed { Ok(place) } else { Err(Errno::EACCES) }
}

/// A script's interpreter and, if it gives one, that program's argument.
fn script_line(node: &Node) -> Result<Option<Vec<Vec<u8>>>> {
    let mut start = [0; MAX_SCRIPT_LINE];
    node.read(0, &mut &mut start[..])?;
    let Some(rest) = start.strip_prefix(b"#!") else { return Ok(None) };
    let is_blank = |byte: &u8| matches!(byte, b' ' | b'\t');
    let trim = |text: &'_ [u8]| -> Vec<u8> {
        let start = text.iter().position(|byte| !is_blank(byte)).unwrap_or(text.len());
        let end = text.iter().rposition(|byte| !is_blank(byte)).map_or(start, |last| last + 1);
        text[start..end].into()
    };
    let end = rest.iter().position(|byte| matches!(byte, b'\n' | 0));
    // A long line may lose the end of its argument, but a part of a path could name another program.
    let is_path_whole = end.is_some() || rest.iter().skip_while(|it| is_blank(it)).any(is_blank);
    let line = trim(&rest[..end.unwrap_or(rest.len() - 1)]);
    if line.is_empty() || !is_path_whole {
        return Err(Errno::ENOEXEC);
    }
    Ok(Some(line.splitn(2, is_blank).map(trim).collect()))
}

impl Kernel {
    /// Loads `command` into a new address space. Nothing else is changed, whatever happens.
    pub fn load(&self, cwd: &Rc<Place>, mut command: Command) -> Result<Loaded> {
        let find = |path: &[u8]| self.tree.find(cwd, path, Follow::Yes);
        let mut name = [0; 16];
        let base = command.path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        name.iter_mut().zip(base).take(15).for_each(|(to, from)| *to = *from);

        let (mut script, mut depth) = (command.path.clone(), 0);
        while let Some(mut line) = script_line(&executable(command.file.clone())?.node)? {
            depth += 1;
            if depth > MAX_SCRIPT_DEPTH {
                return Err(Errno::ELOOP);
            }
            command.file = find(&line[0])?;
            line.push(core::mem::replace(&mut script, line[0].clone()));
            command.argv.splice(..command.argv.len().min(1), line);
        }

        let program = Elf::parse(command.file.clone())?;
        let open = |path| Elf::parse(executable(find(path)?)?).or(Err(Errno::ELIBBAD));
        let interpreter = program.interpreter.as_deref().map(open).transpose()?;
        let space = Rc::new(AddressSpace::new(self.physical.clone())?);
        let program = program.map(&space, PROGRAM_BASE)?;
        let interpreter = interpreter.map(|elf| elf.map(&space, 0)).transpose()?;
        space.start_heap(program.end);

        let mut random = [0; 16];
        self.entropy.fill(&mut random);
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
            (AT_MINSIGSTKSZ, MIN_SIGNAL_STACK),
        ];
        let pointed =
            [(AT_RANDOM, &random[..]), (AT_PLATFORM, b"x86_64"), (AT_EXECFN, &command.path)];
        let (rsp, strings) = make_stack(&space, &command, &auxiliary, &pointed)?;
        let context = Context::at_entry(interpreter.unwrap_or(program).entry, rsp);
        Ok(Loaded {
            space,
            context,
            program: Rc::new(Program { file: command.file, strings }),
            name,
        })
    }
}

/// Returns the stack pointer, and where the arguments and the variables lie. The values in
/// `pointed` are stored, and their addresses join `auxiliary`.
fn make_stack(
    space: &AddressSpace,
    command: &Command,
    auxiliary: &[(u32, usize)],
    pointed: &[(u32, &[u8])],
) -> Result<(usize, [core::ops::Range<usize>; 2])> {
    let mut strings = Vec::new();
    let mut push = |bytes: &[u8]| {
        strings.extend(bytes.iter().chain([&0]));
        strings.len() - bytes.len() - 1
    };
    let argv: Vec<_> = command.argv.iter().map(|string| push(string)).collect();
    let env: Vec<_> = command.env.iter().map(|string| push(string)).collect();
    let pointed: Vec<_> = pointed.iter().map(|&(key, bytes)| (key, push(bytes))).collect();
    let base = STACK_TOP - strings.len().next_multiple_of(STRINGS_STEP);

    let mut words = alloc::vec![argv.len()];
    for list in [&argv, &env] {
        words.extend(list.iter().map(|offset| base + offset).chain([0]));
    }
    let entries = pointed.iter().map(|&(key, offset)| (key, base + offset));
    let entries = auxiliary.iter().copied().chain(entries).chain([(AT_NULL, 0)]);
    words.extend(entries.flat_map(|(key, value)| [key as usize, value]));
    let rsp = base - size_of_val(&words[..]).next_multiple_of(PAGE_SIZE);

    let stack = Area::anonymous(Protection::DATA);
    space.map(STACK_TOP - STACK_SIZE..rsp - STACK_READY, stack.clone())?;
    space.map(rsp - STACK_READY..STACK_TOP, stack)?;
    space.write_bytes(base, &strings).and(space.write(rsp, &words[..])).or(Err(Errno::ENOMEM))?;
    let env_end = base + pointed[0].1;
    let argv_end = env.first().map_or(env_end, |offset| base + offset);
    Ok((rsp, [base..argv_end, argv_end..env_end]))
}
