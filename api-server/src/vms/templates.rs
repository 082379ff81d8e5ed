//! Saved VMs. Unlike a function's template, one cannot be made again, so it is stored durably.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use quickmatch_abi::frame;
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tokio::sync::{OnceCell, watch};
use tokio::task::block_in_place;
use utoipa::ToSchema;

use super::folder::{Folder, Part, Scratch};
use super::vm::{Flavour, Shape};
use super::{Label, rfc3339};
use crate::channel::Loose;
use crate::data_dir::{create_private_dir, write_durably};
use crate::error::{ApiError, Kind};
use crate::microvm::{Hot, MicroVms, PooledMemory};
use crate::versioned::{Versioned, check_format};

const MANIFEST: &str = "manifest.json";

/// Of one domain.
const MAX_TEMPLATES: usize = 1000;

/// What a template's folder holds.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    #[serde(flatten)]
    pub shape: Shape,
    created_at: String,
    /// The size of each file.
    parts: BTreeMap<Part, u64>,
    /// The version of the frames that a unikernel speaks.
    frames: u32,
    pub loose: Loose,
}

impl Versioned for Manifest {
    const FORMAT: u32 = 1;
}

/// A VM that has been written out, and not yet synced.
pub struct Draft {
    pub folder: Folder,
    pub parts: Vec<Part>,
    pub shape: Shape,
    pub loose: Loose,
    /// Keeps room for the files in the VM's jail, which is charged for them.
    pub room: watch::Receiver<()>,
}

/// A saved VM. If it cannot be used, it has only `name` and `error`.
#[derive(Serialize, ToSchema)]
#[schema(as = Template)]
pub struct TemplateInfo {
    name: Label,
    kind: Option<Flavour>,
    memory_mib: Option<u32>,
    vcpus: Option<u8>,
    #[schema(format = DateTime)]
    created_at: Option<String>,
    /// Absent until it is in memory, which after a restart is when it is first restored.
    pages: Option<Pages>,
    error: Option<String>,
}

/// How a template's RAM lies in its domain's pool, in pages of 4 KiB.
#[derive(Serialize, ToSchema)]
struct Pages {
    /// Those that the pool had already.
    shared: u64,
    /// Those that it added.
    own: u64,
    /// Those that take no memory.
    zero: u64,
    /// Those that a clone has mapped before it runs.
    hot: usize,
}

pub struct Template {
    pub name: Label,
    pub folder: Arc<Folder>,
    /// Or why it cannot be used. It is listed all the same, so that it can be deleted.
    manifest: Result<Manifest, String>,
    memory: OnceCell<PooledMemory>,
    hot: Mutex<Option<Arc<Hot>>>,
}

impl Template {
    fn new(name: Label, folder: Folder) -> Arc<Self> {
        let manifest = read_manifest(&folder).map_err(|error| error.to_string());
        let (memory, hot) = Default::default();
        Arc::new(Self { name, folder: Arc::new(folder), manifest, memory, hot })
    }

    pub fn manifest(&self) -> Result<&Manifest, ApiError> {
        self.manifest.as_ref().map_err(|why| {
            Kind::ResourceConflict.because(format!("The template {} is unusable: {why}", self.name))
        })
    }

    /// Its RAM and then its images, which the first call puts in the pools.
    pub async fn load(&self, host: &MicroVms, domain: &str) -> io::Result<&PooledMemory> {
        let load = || async {
            let mut regions = vec![host.pool_ram(domain, self.folder.read(Part::Ram)?).await?];
            if let Some(image) = self.folder.find(Part::Runtime)? {
                regions.push(host.pool_kept_runtime(image).await?);
            }
            if let Some(image) = self.folder.find(Part::Code)? {
                regions.push(host.pool_code(domain, image).await?);
            }
            PooledMemory::new(regions)
        };
        self.memory.get_or_try_init(load).await
    }

    pub fn hot(&self) -> Option<Arc<Hot>> {
        self.hot.lock().clone()
    }

    /// Takes the pages that a clone's VMM reported, if they are more than those that are known.
    pub fn learn(&self, report: OwnedFd) -> io::Result<()> {
        let regions = self.memory.get().map_or(&[][..], |memory| &memory.regions);
        let (learnt, mut hot) = (Hot::learn(report, regions)?, self.hot.lock());
        if learnt.as_ref().map(Hot::pages) > hot.as_deref().map(Hot::pages) {
            *hot = learnt.map(Arc::new);
        }
        Ok(())
    }

    pub fn info(&self) -> TemplateInfo {
        let manifest = self.manifest.as_ref().ok();
        let pages = self.memory.get().and_then(|memory| memory.regions.first()).map(|ram| {
            let (ram, pages) = (ram.sharing(), |bytes| bytes / quickmatch_abi::PAGE_SIZE as u64);
            let (own, hot) = (pages(ram.unique + ram.cache), self.hot().map_or(0, |it| it.pages()));
            Pages { shared: pages(ram.shared), own, zero: pages(ram.zero), hot }
        });
        TemplateInfo {
            name: self.name.clone(),
            kind: manifest.map(|it| it.shape.kind),
            memory_mib: manifest.map(|it| it.shape.memory_mib),
            vcpus: manifest.map(|it| it.shape.vcpus),
            created_at: manifest.map(|it| it.created_at.clone()),
            pages,
            error: self.manifest.as_ref().err().cloned(),
        }
    }
}

fn read_manifest(folder: &Folder) -> io::Result<Manifest> {
    let unreadable =
        |name, error| io::Error::other(format!("its file {name} is unreadable: {error}"));
    let bytes = fs::read(folder.join(MANIFEST)).map_err(|error| unreadable(MANIFEST, error))?;
    let manifest = Manifest::decode(&bytes, MANIFEST)?;
    if manifest.shape.kind == Flavour::Unikernel {
        check_format("its guest's channel", manifest.frames.into(), frame::VERSION.into())?;
    }
    for (&part, &saved) in &manifest.parts {
        let (name, file) = (part.name(), folder.path(part).metadata());
        let found = file.map_err(|error| unreadable(name, error))?.len();
        if found != saved {
            return Err(io::Error::other(format!(
                "its file {name} has {found} bytes, not {saved}"
            )));
        }
    }
    Ok(manifest)
}

pub struct Templates {
    root: PathBuf,
    scratch: Arc<Scratch>,
    /// By domain.
    known: Mutex<BTreeMap<String, BTreeMap<Label, Arc<Template>>>>,
    /// Held while a name is given or taken away, so that the map and the disk agree.
    renaming: Mutex<()>,
}

impl Templates {
    pub(super) fn open(root: &Path, domain: &str, scratch: Arc<Scratch>) -> io::Result<Self> {
        let (known, renaming) = Default::default();
        let templates = Self { root: root.into(), scratch, known, renaming };
        create_private_dir(&templates.dir(domain))?;
        for entry in fs::read_dir(templates.dir(domain))? {
            let path = entry?.path();
            if let Some(name) = Label::of_file(&path) {
                let template = templates.add(domain, name, Folder::open(&path)?);
                _ = template.manifest().inspect_err(|error| tracing::warn!("{}", error.message));
            }
        }
        Ok(templates)
    }

    /// In order of name.
    pub fn list(&self, domain: &str) -> Vec<TemplateInfo> {
        let known = self.known.lock();
        known.get(domain).into_iter().flat_map(BTreeMap::values).map(|it| it.info()).collect()
    }

    pub fn get(&self, domain: &str, name: &Label) -> Result<Arc<Template>, ApiError> {
        let template = self.known.lock().get(domain).and_then(|own| own.get(name).cloned());
        template
            .ok_or_else(|| Kind::ResourceNotFound.because(format!("There is no template {name}")))
    }

    /// Its files and its pages stay for as long as its clones need them.
    pub fn delete(&self, domain: &str, name: &Label) -> Result<(), ApiError> {
        block_in_place(|| {
            let _renaming = self.renaming.lock();
            let (template, path) = (self.get(domain, name)?, self.dir(domain).join(name));
            let discarded = template.folder.discard(&path, &self.scratch);
            if !path.exists() {
                self.known.lock().get_mut(domain).and_then(|own| own.remove(name));
            }
            discarded.map_err(|error| ApiError::host("delete a template", error))
        })
    }

    pub(super) fn check_room(&self, domain: &str, name: &Label) -> Result<(), ApiError> {
        match self.known.lock().get(domain) {
            Some(own) if own.contains_key(name) => {
                Err(Kind::ResourceConflict.because(format!("There is a template {name} already")))
            }
            Some(own) if own.len() >= MAX_TEMPLATES => Err(Kind::TooManyRequests
                .because(format!("There are {MAX_TEMPLATES} templates; delete one"))),
            _ => Ok(()),
        }
    }

    /// Syncs a draft, and then gives it a name in one step.
    pub(super) fn publish(
        &self,
        domain: &str,
        name: Label,
        draft: Draft,
    ) -> Result<Arc<Template>, ApiError> {
        let failed = |error| ApiError::host("store a template", error);
        block_in_place(|| {
            let folder = draft.seal().map_err(failed)?;
            let _renaming = self.renaming.lock();
            self.check_room(domain, &name)?;
            folder.keep(&self.dir(domain).join(&name)).map_err(failed)?;
            Ok(self.add(domain, name, folder))
        })
    }

    fn add(&self, domain: &str, name: Label, folder: Folder) -> Arc<Template> {
        let template = Template::new(name.clone(), folder);
        self.known.lock().entry(domain.into()).or_default().insert(name, template.clone());
        template
    }

    fn dir(&self, domain: &str) -> PathBuf {
        self.root.join(domain).join("templates")
    }
}

impl Draft {
    fn seal(self) -> io::Result<Folder> {
        let Self { folder, parts, shape, loose, room: _room } = self;
        let sync = |file: File| file.sync_all().and_then(|()| file.metadata());
        let parts = parts.into_iter().map(|part| Ok((part, sync(folder.read(part)?)?.len())));
        let parts: BTreeMap<_, _> = parts.collect::<io::Result<_>>()?;
        if parts.get(&Part::Ram) != Some(&(u64::from(shape.ram_mib()) << 20)) {
            return Err(io::Error::new(
                ErrorKind::InvalidData,
                "the RAM saved is not the VM's size",
            ));
        }
        // No guest's RAM is one hole, and its owner may delete the VM on our word that it is saved.
        if rustix::fs::seek(folder.read(Part::Ram)?, SeekFrom::Data(0)) == Err(Errno::NXIO) {
            return Err(io::Error::new(ErrorKind::InvalidData, "the RAM saved is empty"));
        }
        let created_at = rfc3339(Timestamp::now());
        let manifest = Manifest { shape, created_at, parts, frames: frame::VERSION, loose };
        write_durably(&folder.join(MANIFEST), &manifest.encode()?)?;
        Ok(folder)
    }
}
