//! A VM on its way to being a template.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use quickmatch_abi::frame;
use quickmatch_protocol::Saving;
use quickmatch_snapshotd::{Domain, Material, Name, Part, Store, Template};
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use tokio::sync::watch;

use super::vm::Shape;
use crate::channel::Loose;
use crate::templates::{Details, Origin, SavedVm};

pub struct Draft {
    /// They have no names, and go with it.
    pub files: Saving<File>,
    /// The disk and the images.
    pub unchanged: Vec<(Part, Material)>,
    pub shape: Shape,
    pub loose: Loose,
    /// Keeps room for the files in the VM's jail, which is charged for them.
    pub _room: watch::Receiver<()>,
}

/// Empty files in `scratch`, for a VM that has these `unchanged` parts.
pub fn files(scratch: &Path, unchanged: &[(Part, Material)]) -> io::Result<Saving<File>> {
    let (create, has_disk) =
        (|| tempfile::tempfile_in(scratch), unchanged.iter().any(|it| it.0 == Part::Disk));
    Ok(Saving { state: create()?, ram: create()?, disk: has_disk.then(create).transpose()? })
}

impl Draft {
    /// It blocks.
    pub fn publish(self, store: &Store, domain: &Domain, name: &Name) -> io::Result<Arc<Template>> {
        let Self {
            files: Saving { state, ram, disk },
            unchanged: mut materials,
            shape,
            loose,
            _room,
        } = self;
        if ram.metadata()?.len() != u64::from(shape.ram_mib()) << 20 {
            return Err(io::Error::new(
                ErrorKind::InvalidData,
                "the RAM saved is not the VM's size",
            ));
        }
        // No guest's RAM is one hole, and its owner may delete the VM on our word that it is saved.
        if rustix::fs::seek(&ram, SeekFrom::Data(0)) == Err(Errno::NXIO) {
            return Err(io::Error::new(ErrorKind::InvalidData, "the RAM saved is empty"));
        }
        let written = [(Part::Ram, Some(ram)), (Part::State, Some(state)), (Part::Layer, disk)];
        materials.extend(
            written
                .into_iter()
                .filter_map(|(part, file)| Some((part, Material::File(file?.into())))),
        );
        let details = Details::now(Origin::Vm(SavedVm { shape, frames: frame::VERSION, loose }))?;
        let created = store.create(domain, Some(name), &materials, details);
        drop(materials);
        created
    }
}
