//! The loader, against what Linux's `binfmt_elf` and `binfmt_script` do.

use linux_raw_sys::auxvec::AT_PHDR;

use super::{Command, Loaded};
use crate::fs::{Body, Follow, PATH_MAX};
use crate::machine::USER_END;
use crate::memory::{MAP_TOP, Pages};
use crate::simulator::{Simulator, elf};
use crate::{Errno, Result};

fn load(bytes: &[u8]) -> Result<Loaded> {
    let kernel = Simulator::new().boot();
    let find = |path: &[u8]| kernel.tree.find(&kernel.tree.root, path, Follow::Yes);
    let (tmp, pages) = (find(b"/tmp")?, Pages::new(kernel.physical.clone(), 0));
    pages.write(0, &mut &bytes[..])?;
    let directory = tmp.node.writable()?;
    directory.link(b"f", directory.sibling(Body::File(pages), 0o755))?;
    let command = Command { file: find(b"/tmp/f")?, path: "f".into(), argv: vec![], env: vec![] };
    kernel.load(&tmp, command)
}

fn stack(loaded: &Loaded) -> Vec<usize> {
    loaded.space.read_array(loaded.context.registers.rsp, 64).unwrap()
}

#[test]
fn a_long_script_line_may_lose_its_argument_but_not_part_of_its_path() {
    let path = format!("{}program", "/".repeat(247));
    assert_eq!(load(format!("#!{path}-2\n").as_bytes()).err(), Some(Errno::ENOEXEC));
    assert!(load(format!("#!{}\n", &path[1..]).as_bytes()).is_ok());

    let loaded = load(format!("#!/program {}\n", "x".repeat(300)).as_bytes()).unwrap();
    assert_eq!(loaded.space.read_string(stack(&loaded)[2], PATH_MAX), Ok(vec![b'x'; 244]));
}

#[test]
fn an_interpreters_path_ends_at_its_first_zero_and_its_segment_ends_with_one() {
    let with = |path: &[u8]| {
        let segments = [[3, 4, 176, 0, path.len() as u64, 0], [1, 5, 0, 0, 176, 176]];
        load(&[&elf(3, 0, &segments), path].concat()).err()
    };
    assert_eq!(with(b"/program\0XX\0"), None);
    for path in [&b"/program\0X"[..], b"\0", &[&b"/program"[..], &[0; PATH_MAX]].concat()] {
        assert_eq!(with(path), Some(Errno::ENOEXEC));
    }
}

#[test]
fn a_segment_of_zeros_may_have_any_offset() {
    let segments = [[1, 5, 0, 0x40_0000, 176, 176], [1, 6, 1 << 30, 0x50_0010, 0, 8]];
    assert_eq!(load(&elf(2, 0x40_0000, &segments)).unwrap().space.read(0x50_0010), Ok(0u64));
}

#[test]
fn no_program_can_end_where_its_heap_would_reach_the_kernel() {
    let fixed = |end: usize| elf(2, 0, &[[1, 6, 0, end as u64 - 4096, 0, 4096]]);
    let relocated = elf(3, 0, &[[1, 6, 0, 0, 0, (USER_END - 0x5555_5540_0000) as u64]]);
    for file in [fixed(USER_END), fixed(MAP_TOP + 4096), relocated] {
        assert_eq!(load(&file).err(), Some(Errno::ENOMEM));
    }
    load(&fixed(MAP_TOP)).unwrap().space.settle(true);
}

#[test]
fn the_program_headers_are_found_in_the_segment_that_maps_them() {
    let segments = [[1, 5, 0, 0x40_0000, 64, 64], [1, 4, 64, 0x60_0040, 112, 112]];
    let stack = stack(&load(&elf(2, 0x40_0000, &segments)).unwrap());
    assert!(stack[3..].as_chunks().0.contains(&[AT_PHDR as usize, 0x60_0040]));
}
