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

const IMAGES: [Part; 3] = [Part::Runtime, Part::Code, Part::Zip];
const MAX_IMAGE_BYTES: u64 = 4 << 30;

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
    /// Whether its environment says where to ask for credentials.
    pub has_credentials: bool,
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
            let others: &[Part] = match &details.origin {
                Origin::Vm(vm) => vm.check(ram.blob.bytes)?,
                Origin::Function(saved) => saved.check(manifest)?,
                Origin::Import => &[],
            };
            for (part, entry) in &manifest.parts {
                if ![Part::Ram, Part::State].contains(part) && !others.contains(part) {
                    return Err(io::Error::other(format!("no template of its kind has a {part}")));
                }
                if IMAGES.contains(part) && entry.blob.bytes > MAX_IMAGE_BYTES {
                    return Err(io::Error::other(format!(
                        "its {part} is over {MAX_IMAGE_BYTES} bytes"
                    )));
                }
            }
            Ok(details)
        };
        read().map_err(|error| {
            io::Error::new(ErrorKind::InvalidData, format!("{:.300}", error.to_string()))
        })
    }
}

impl SavedVm {
    /// Gives the parts that it may have, beside its RAM and its state.
    fn check(&self, ram_bytes: u64) -> io::Result<&'static [Part]> {
        if self.shape.kind == Flavour::Unikernel {
            check_format("its guest's channel", self.frames.into(), frame::VERSION.into())?;
        }
        if !self.shape.is_possible() || ram_bytes != u64::from(self.shape.ram_mib()) << 20 {
            return Err(io::Error::other("its RAM or its CPUs are not those of a VM"));
        }
        Ok(match self.shape.kind {
            Flavour::Linux => &[Part::Disk, Part::Layer],
            Flavour::Unikernel => &[Part::Runtime, Part::Code],
        })
    }
}

impl SavedFunction {
    /// Likewise, and it must have them all.
    fn check(&self, manifest: &Manifest) -> io::Result<&'static [Part]> {
        IMAGES.into_iter().try_for_each(|part| manifest.part(part).map(drop))?;
        // Its size is checked as a function's is, before it is deployed.
        let wanted = self.function()?.settings.memory_mib.min(1 << 20);
        if manifest.part(Part::Ram)?.blob.bytes != u64::from(quickmatch_abi::ram_mib(wanted)) << 20
        {
            return Err(io::Error::other("its RAM is not that of its function"));
        }
        Ok(&IMAGES)
    }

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
