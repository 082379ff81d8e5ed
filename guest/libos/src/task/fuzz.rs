use linux_raw_sys::auxvec::{AT_NULL, AT_PHDR};

use super::{Command, Loaded};
use crate::fs::{Body, Follow, PATH_MAX};
use crate::fuzz::with_kernel;
use crate::machine::USER_END;
use crate::memory::Pages;
use crate::simulator;

/// A file that is executed: an ELF program, or a script.
pub fn elf(bytes: &[u8]) -> Option<()> {
    with_kernel(|_, kernel| {
        let find = |path: &[u8]| kernel.tree.find(&kernel.tree.root, path, Follow::Yes).unwrap();
        let (tmp, pages) = (find(b"/tmp"), Pages::new(kernel.physical.clone(), 0));
        pages.write(0, &mut &bytes[..]).ok()?;
        let directory = tmp.node.writable().unwrap();
        directory.link(b"f", directory.sibling(Body::File(pages), 0o755)).unwrap();
        let (path, argv) = (Vec::from("/tmp/f"), vec!["f".into(), "last".into()]);
        let command = Command { file: find(&path), path, argv, env: vec![] };
        let loaded = kernel.load(&tmp, command).ok()?;
        check(bytes, &loaded);
        loaded.space.settle(false);
        Some(())
    })
}

fn check(file: &[u8], Loaded { space, context, .. }: &Loaded) {
    let (areas, registers) = (space.areas(), context.registers);
    assert!(areas[0].0.start > 0 && registers.rip < USER_END && registers.rsp.is_multiple_of(16));
    assert!(areas.windows(2).all(|pair| pair[0].0.end <= pair[1].0.start));

    let stack = |index: usize| space.read::<usize>(registers.rsp + 8 * index).unwrap();
    let argument = |index| space.read_string(stack(index), PATH_MAX).unwrap();
    let argv = Vec::from_iter((1..=stack(0)).map(argument));
    if let Some(line) = file.strip_prefix(b"#!") {
        // What runs is the whole of the first word, or else what runs that.
        let mut words = line.split(|byte| b" \t\n\0".contains(byte));
        let first = words.find(|word| !word.is_empty());
        assert!(argv.iter().any(|it| Some(&it[..]) == first));
        return assert!(argv.ends_with(&["/tmp/f".into(), "last".into()]));
    }
    assert_eq!(argv, [&b"f"[..], b"last"]);

    // In a file of one segment nothing can be mapped over the headers, unless the stack is.
    let word = |at: usize| usize::from_le_bytes(*file[at..].first_chunk().unwrap());
    let (table, count) = (word(32), word(56) as u16);
    let [kind, offset, address, _, len] = [0, 1, 2, 3, 4].map(|index| word(table + 8 * index));
    let is_mapped = offset <= table && table + 56 <= offset.saturating_add(len);
    if count == 1 && kind >> 32 & 7 != 0 && is_mapped && address + word(table + 40) < USER_END / 2 {
        let pairs = (argv.len() + 3..).step_by(2).map(|at| (stack(at) as u32, stack(at + 1)));
        let mut pairs = pairs.take_while(|pair| pair.0 != AT_NULL);
        let (_, found) = pairs.find(|pair| pair.0 == AT_PHDR).unwrap();
        assert_eq!(space.read_array::<u8>(found, 56).unwrap(), file[table..][..56]);
    }
}

/// A fixed program, one that is relocated and has an interpreter, and scripts.
pub fn elf_samples() -> Vec<Vec<u8>> {
    let segments =
        [[3, 4, 232, 232, 9, 9], [1, 5, 0, 0, 241, 241], [1, 6, 200, 0x10c8, 41, 0x3000]];
    let dynamic = [simulator::elf(3, 0x80, &segments), "/program\0".into()].concat();
    vec![simulator::program(), dynamic, "#! /program  -a b \nrest".into(), "#!/script".into()]
}
