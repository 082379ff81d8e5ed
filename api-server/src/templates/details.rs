//! The server's part of a manifest. It may come from a tier or an import, so it is checked.

use std::io::{self, ErrorKind};

use jiff::Timestamp;
use quickmatch_abi::frame;
use quickmatch_gateway::Held;
use quickmatch_snapshotd::{Manifest, Part};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::channel::Loose;
use crate::function::Function;
use crate::versioned::{Versioned, check_format};
use crate::vms::{Flavour, Shape, rfc3339};

#[derive(Serialize, Deserialize)]
pub struct Details {
    pub created_at: String,
    #[serde(flatten)]
    pub origin: Origin,
}

impl Versioned for Details {
    const FORMAT: u32 = 1;
}

/// What a template is of.
#[derive(Serialize, Deserialize)]
#[serde(tag = "origin", rename_all = "lowercase")]
pub enum Origin {
    Vm(SavedVm),
    Function(SavedFunction),
    /// Another VMM's snapshot, whose state means nothing here.
    Import,
}

#[derive(Serialize, Deserialize)]
pub struct SavedVm {
    pub shape: Shape,
    /// The version of the frames that a unikernel speaks.
    pub frames: u32,
    pub loose: Loose,
}

#[derive(Serialize, Deserialize)]
pub struct SavedFunction {
    /// Its record, in a format of its own.
    pub function: Value,
    /// Names the guest kernel, the VMM and the CPU. Under others, it is made again from its code.
    pub build: String,
    /// The file that its runtime was, if that is this host's. So it is when the runtime changes.
    pub runtime_image: Option<String>,
    /// The flows that were open.
    pub held: Vec<Held>,
}

impl Details {
    /// What to store for a template that is made now.
    pub fn now(origin: Origin) -> io::Result<Value> {
        Self { created_at: rfc3339(Timestamp::now()), origin }.to_value()
    }

    pub fn of(manifest: &Manifest) -> io::Result<Self> {
        let read = || {
            let details = Self::from_value(&manifest.details, "its description")?;
            let (ram, _) = (manifest.part(Part::Ram)?, manifest.part(Part::State)?);
            match &details.origin {
                Origin::Vm(vm) => vm.check(ram.blob.bytes)?,
                Origin::Function(_) => {
                    [Part::Runtime, Part::Code, Part::Zip]
                        .into_iter()
                        .try_for_each(|it| manifest.part(it).map(drop))?;
                }
                Origin::Import if manifest.parts.len() == 2 => {}
                Origin::Import => return Err(io::Error::other("it has parts that no import has")),
            }
            Ok(details)
        };
        read().map_err(|error| {
            io::Error::new(ErrorKind::InvalidData, format!("{:.300}", error.to_string()))
        })
    }
}

impl SavedVm {
    fn check(&self, ram_bytes: u64) -> io::Result<()> {
        if self.shape.kind == Flavour::Unikernel {
            check_format("its guest's channel", self.frames.into(), frame::VERSION.into())?;
        }
        if !self.shape.is_possible() || ram_bytes != u64::from(self.shape.ram_mib()) << 20 {
            return Err(io::Error::other("its RAM or its CPUs are not those of a VM"));
        }
        Ok(())
    }
}

impl SavedFunction {
    /// `None` if `manifest` is of anything else, or cannot be read.
    pub fn of(manifest: &Manifest) -> Option<Self> {
        match Details::of(manifest).ok()?.origin {
            Origin::Function(saved) => Some(saved),
            Origin::Vm(_) | Origin::Import => None,
        }
    }

    pub fn function(&self) -> io::Result<Function> {
        Function::from_value(&self.function, "its function")
    }
}
