//! The systems that are compared. One backend serves them all, choosing by the function's name.

mod firecracker;
mod lazy;
mod native;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use quickmatch_api_server::backend::{Backend, Log, PrepareError, Spec, Template, async_trait};
use quickmatch_api_server::microvm::{MicroVms, VmTemplate};
use quickmatch_guest::KERNEL;
use quickmatch_image::RuntimeImage;
use quickmatch_jailer::Pool;
use quickmatch_mmtemplate::Pools;
use quickmatch_snapshotd::Store;

pub use self::lazy::LazyTemplate;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum System {
    Cold,
    Rewind,
    Warm,
    Native,
    Lazy,
    Firecracker,
}

impl System {
    pub const ALL: [Self; 6] =
        [Self::Cold, Self::Rewind, Self::Warm, Self::Native, Self::Lazy, Self::Firecracker];

    /// Its name in reports, and the name of its function.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cold => "cold",
            Self::Rewind => "rewind",
            Self::Warm => "warm",
            Self::Native => "native",
            Self::Lazy => "lazy",
            Self::Firecracker => "firecracker",
        }
    }

    /// What `X-Quickmatch-Start` must say of each invocation that is measured.
    pub fn start(self) -> &'static str {
        match self {
            Self::Cold | Self::Lazy | Self::Firecracker => "cold",
            Self::Rewind => "rewind",
            Self::Warm | Self::Native => "warm",
        }
    }
}

/// The programs that the systems run.
pub struct Programs {
    pub vmm: PathBuf,
    pub firecracker: Option<PathBuf>,
    pub python: Arc<RuntimeImage>,
}

/// The templates made so far, for what cannot be measured over HTTP.
#[derive(Default)]
pub struct Templates {
    ours: HashMap<String, Arc<VmTemplate>>,
    pub lazy: Option<Arc<LazyTemplate>>,
}

impl Templates {
    pub fn of(&self, function: &str) -> anyhow::Result<Arc<VmTemplate>> {
        self.ours.get(function).cloned().with_context(|| format!("{function} has no template"))
    }
}

/// A copy of a runtime's image for a baseline, on huge pages wherever ours can be.
fn runtime_image(spec: &Spec) -> io::Result<File> {
    let stored = Pools::default().public().intern(&File::open(&spec.runtime_image)?, 1);
    let stored = stored.map_err(io::Error::other)?;
    let [segment] = stored.segments() else { return Err(io::Error::other("the image is empty")) };
    let _ = segment.use_huge_pages();
    Ok(segment.as_fd().try_clone_to_owned()?.into())
}

pub struct Systems {
    programs: Programs,
    ours: MicroVms,
    templates: Arc<Mutex<Templates>>,
}

impl Systems {
    pub fn new(
        store: Arc<Store>,
        programs: Programs,
        templates: Arc<Mutex<Templates>>,
    ) -> io::Result<Self> {
        let jails = Pool::open(None, MicroVms::SPARE_JAILS)?;
        Ok(Self { ours: MicroVms::new(store, &programs.vmm, jails, KERNEL)?, programs, templates })
    }
}

#[async_trait]
impl Backend for Systems {
    async fn prepare(&self, spec: &Spec, log: &mut Log) -> Result<Arc<dyn Template>, PrepareError> {
        let Programs { vmm, firecracker, python } = &self.programs;
        let system = System::ALL.into_iter().find(|system| system.name() == spec.name);
        Ok(match (system, firecracker) {
            (Some(System::Native), _) => Arc::new(native::prepare(python.clone(), spec)?),
            (Some(System::Firecracker), Some(binary)) => {
                Arc::new(firecracker::prepare(binary, spec, log).await?)
            }
            (Some(System::Lazy), _) => {
                let template = Arc::new(lazy::prepare(vmm, spec, log).await?);
                self.templates.lock().lazy = Some(template.clone());
                template
            }
            _ => {
                let template = Arc::new(self.ours.build(spec, log).await?);
                self.templates.lock().ours.insert(spec.name.clone(), template.clone());
                template
            }
        })
    }
}
