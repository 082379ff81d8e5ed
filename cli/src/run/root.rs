//! The guest's root file system: a runtime's image, with what the user adds.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use quickmatch_abi::PAGE_SIZE;
use quickmatch_image::{Addition, RuntimeImage};
use quickmatch_mmtemplate::{Extent, Layout, Wire};
use quickmatch_protocol::{Memory, blob};

/// An image in the form in which a VMM takes it. A lone guest has no pool to share pages through,
/// so the file is mapped as it lies.
pub struct Root {
    image: File,
    layout: OwnedFd,
}

impl Root {
    /// An image with additions is a nameless file in `scratch`, so no ending leaves it behind.
    pub fn new(runtime: &RuntimeImage, additions: &[Addition], scratch: &Path) -> Result<Self> {
        let image = if additions.is_empty() {
            File::open(runtime.path())?
        } else {
            let image = tempfile::tempfile_in(scratch)
                .with_context(|| format!("cannot write in {}", scratch.display()))?;
            runtime.write_with(additions, &image)?;
            image
        };
        let pages = u32::try_from(image.metadata()?.len() / PAGE_SIZE as u64)?;
        let whole = Extent { page: 0, pages, segment: 0, offset: 0 };
        let layouts = vec![Layout { pages, extents: vec![whole] }];
        Ok(Self { image, layout: blob::seal("quickmatch-layout", &layouts.encode())? })
    }

    pub fn lend(&self) -> Memory<BorrowedFd<'_>> {
        Memory { layout: self.layout.as_fd(), segments: vec![self.image.as_fd()], tether: None }
    }
}

/// Parses `HOST_PATH:GUEST_PATH`. Only the host's path may hold `:/`.
pub fn addition(text: &str) -> Result<Addition, &'static str> {
    let (host, guest) = (text.rsplit_once(":/").filter(|(host, _)| !host.is_empty()))
        .ok_or("give a path on the host, a colon, and an absolute path in the guest")?;
    Ok(Addition { host: host.into(), guest: format!("/{guest}") })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn colons_in_either_path_survive(host in "[a:/]{1,8}", guest in "(/[a:]*a){1,3}") {
            let parsed = addition(&format!("{host}:{guest}")).unwrap();
            prop_assert_eq!((parsed.host.to_str().unwrap(), parsed.guest), (&*host, guest));
        }
    }
}
