//! What only tests need of the simulator.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::memory::Physical;

/// The entries of `/many` in the test image, which take several blocks.
pub const MANY: usize = 700;

pub fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(1),
        cases: 64,
        failure_persistence: None,
        ..Config::default()
    }
}

/// The byte at an offset of `/data` in the test image.
pub fn data_byte(offset: usize) -> u8 {
    (offset % 253) as u8
}

/// An image made by erofs-utils, so that the reader is checked against another's writer.
static TEST_IMAGE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let (root, image) = (folder.path().join("root"), folder.path().join("image"));
    std::fs::create_dir_all(root.join("many")).unwrap();
    for n in 0..MANY {
        std::fs::write(root.join(format!("many/file-{n}")), "").unwrap();
    }
    std::fs::write(root.join("data"), (0..20_000).map(data_byte).collect::<Vec<_>>()).unwrap();
    // syscall; cmp rax, -4096; then the same with a second `syscall` too close behind.
    std::fs::write(root.join("code"), b"\x0f\x05\x48\x3d\x00\xf0\x0f\x05\x90\x0f\x05\xc3").unwrap();
    std::fs::write(root.join("program"), program()).unwrap();
    std::fs::set_permissions(root.join("program"), PermissionsExt::from_mode(0o755)).unwrap();
    for (link, target) in [("link", "many/../data"), ("loop", "loop")] {
        std::os::unix::fs::symlink(Path::new(target), root.join(link)).unwrap();
    }
    let made =
        Command::new("mkfs.erofs").args(["-Enoinline_data", "-x-1"]).args([&image, &root]).output();
    assert!(made.expect("erofs-utils is installed").status.success());
    std::fs::read(image).unwrap()
});

pub fn image() -> Image {
    Image { bytes: &TEST_IMAGE, first: IMAGE }
}

impl Simulator {
    pub fn new() -> &'static Self {
        Self::with(&TEST_IMAGE, &[])
    }

    pub fn physical(&'static self) -> Rc<Physical> {
        self.physical_with(Gates::On)
    }

    pub fn physical_with(&'static self, gates: Gates) -> Rc<Physical> {
        Rc::new(Physical::new(self, self.resources(), MEMORY_MIB, gates))
    }

    /// Whether any page table or frame that the library OS was given holds anything.
    pub fn holds_data(&self) -> bool {
        self.ram.borrow().values().any(|page| page.iter().any(|&byte| byte != 0))
    }
}
