//! What is jailed must run where there is no other file.

/// `PT_INTERP`, the segment that names a program's dynamic loader.
const INTERPRETER: u32 = 3;

fn needs_a_loader(path: &str) -> bool {
    let elf = std::fs::read(path).unwrap();
    let table = u64::from_le_bytes(elf[32..40].try_into().unwrap()) as usize;
    let [size, count] = [54, 56].map(|at| usize::from(u16::from_le_bytes([elf[at], elf[at + 1]])));
    elf[table..].chunks(size).take(count).any(|header| header[..4] == INTERPRETER.to_le_bytes())
}

#[test]
fn jailed_programs_need_no_dynamic_loader() {
    assert!(needs_a_loader("/bin/sh"));
    assert!(!needs_a_loader(env!("CARGO_BIN_EXE_quickmatch-vmm")));
    assert!(!needs_a_loader(env!("CARGO_BIN_EXE_quickmatch-gateway")));
    assert!(!needs_a_loader(env!("CARGO_BIN_EXE_quickmatch-byway")));
}
