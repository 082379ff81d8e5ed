//! The one door to a node's templates.

mod census;
#[cfg(test)]
mod tests;
mod transfer;
mod upkeep;
mod verify;

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use quickmatch_mmtemplate::{MAX_WIRE_BYTES, Pools, Stored, Wire, WorkingSet};
use quickmatch_protocol::blob;
use serde::Serialize;
use utoipa::ToSchema;

pub use self::census::{Census, Difference};
pub(crate) use self::upkeep::Teacher;
use self::upkeep::Upkeep;
pub use self::verify::{Damage, Verdict};
use crate::memory::Memory;
use crate::page_server::PageServer;
use crate::sources::Sources;
use crate::{
    Clash, Collected, Disk, Domain, Entry, Grant, Manifest, Medium, Name, Paging, Part, Progress,
    Resident, Share, Template, Tier, TierAddress,
};

/// An operator's choices.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The tiers beside this host's memory and its disk.
    pub tiers: Vec<TierAddress>,
    /// Where to serve peers, and which.
    pub share: Option<(SocketAddr, Vec<Grant>)>,
    /// The memory beyond which templates that no VM uses are evicted. By default, half the host's.
    pub memory_bytes: Option<u64>,
}

/// A node's templates: on its disk, in its memory and in its tiers. Any call may block.
pub struct Store {
    sources: Arc<Sources>,
    memory: Arc<Memory>,
    share: Option<Share>,
    upkeep: Upkeep,
}

/// What a part of a new template is made from.
#[derive(Clone)]
pub enum Material {
    /// A region in the memory pools. A runtime must be one of the operator's.
    Pooled(Arc<Stored>),
    /// A file. A disk or code must be open for reading only, and never change.
    File(Arc<File>),
    /// The same part of another template.
    Inherited(Arc<Template>),
}

/// A tier, and how it has been used.
#[derive(Serialize, ToSchema)]
#[schema(as = Tier)]
pub struct TierInfo {
    name: String,
    medium: Medium,
    /// For `memory` and `disk`, the room that pages take.
    held_bytes: Option<u64>,
    /// For the others, all that has come from it since the server started.
    received_bytes: Option<u64>,
}

impl Store {
    /// Uses `folder`, making it if need be. Only one process may.
    pub fn open(folder: &Path, settings: &Settings) -> io::Result<Self> {
        let unusable =
            |error| io::Error::other(format!("cannot use {}: {error}", folder.display()));
        let (disk, mut tiers) =
            (Arc::new(Disk::open(folder).map_err(unusable)?), Vec::<(Name, _)>::new());
        for address @ TierAddress { name, .. } in &settings.tiers {
            if tiers.iter().any(|known| known.0 == *name) {
                return Err(io::Error::other(format!("two tiers are named {name}")));
            }
            let failed = |error| io::Error::other(format!("cannot use the tier {name}: {error}"));
            tiers.push((name.clone(), address.open(disk.node()).map_err(failed)?));
        }
        Self::of(disk, tiers, settings)
    }

    pub(crate) fn of(
        disk: Arc<Disk>,
        tiers: Vec<(Name, Arc<dyn Tier>)>,
        settings: &Settings,
    ) -> io::Result<Self> {
        let share =
            settings.share.clone().map(|(at, grants)| Share::start(at, grants, disk.clone()));
        let (share, sources) = (share.transpose()?, Sources::new(disk.clone(), tiers));
        let host = rustix::system::sysinfo();
        let budget = settings.memory_bytes.unwrap_or(host.totalram * u64::from(host.mem_unit) / 2);
        let memory = Arc::new(Memory::new(sources.clone(), budget));
        Ok(Self { upkeep: Upkeep::start(disk, memory.clone())?, sources, memory, share })
    }

    /// Its names, and its drafts.
    pub fn disk(&self) -> &Disk {
        &self.sources.disk
    }

    /// Its memory, for what is not yet a template.
    pub fn pools(&self) -> &Pools {
        &self.sources.pools
    }

    /// Where peers can connect.
    pub fn shared_at(&self) -> Option<SocketAddr> {
        self.share.as_ref().map(Share::address)
    }

    /// Serves its disk at a further address, for as long as the result is kept.
    pub fn share(&self, at: SocketAddr, grant: Grant) -> io::Result<Share> {
        Share::start(at, vec![grant], self.sources.disk.clone())
    }

    /// The first of its tiers that is an object store.
    pub fn bucket(&self) -> Option<&Name> {
        self.sources.tiers.iter().find(|it| it.tier.medium() == Medium::S3).map(|it| &it.name)
    }

    /// Every tier, nearest first.
    pub fn tiers(&self, domain: &Domain) -> io::Result<Vec<TierInfo>> {
        let (on_disk, held_bytes) = (self.disk().bytes(domain)?, Some(self.memory.held_bytes()));
        let memory = TierInfo {
            name: "memory".into(),
            medium: Medium::Memory,
            held_bytes,
            received_bytes: None,
        };
        let others = self.sources.tiers.iter().map(|source| {
            let (name, medium) = (source.name.to_string(), source.tier.medium());
            let held_bytes = (medium == Medium::Disk).then_some(on_disk);
            let received_bytes = held_bytes.is_none().then(|| source.tier.received_bytes());
            TierInfo { name, medium, held_bytes, received_bytes }
        });
        Ok([memory].into_iter().chain(others).collect())
    }

    /// Makes a call to a tier that the operator named.
    pub fn with_tier<T>(
        &self,
        name: &Name,
        call: impl FnOnce(&dyn Tier) -> io::Result<T>,
    ) -> io::Result<T> {
        self.sources.named(name)?.ask(call)
    }

    /// Stores a template durably, under a `name` that must be free. With none, it lasts while it is
    /// held or until it is given one.
    pub fn create(
        &self,
        domain: &Domain,
        name: Option<&Name>,
        materials: &[(Part, Material)],
        details: serde_json::Value,
    ) -> io::Result<Arc<Template>> {
        let (progress, mut manifest) =
            (Progress::default(), Manifest { details, ..Manifest::default() });
        let mut draft = self.disk().draft(domain, &progress)?;
        for (part, material) in materials {
            let entry = match material {
                Material::Pooled(region) => draft.add_region(region, *part == Part::Runtime)?,
                Material::File(file) => draft.add_file(file)?.into(),
                Material::Inherited(from) => {
                    let entry =
                        Entry { hot: WorkingSet::default(), ..*from.manifest().part(*part)? };
                    draft.copy(&entry, &self.sources.reader(domain)).and(Ok(entry))?
                }
            };
            if let (Part::Disk | Part::Code, Material::File(file)) = (part, material) {
                self.memory.files.insert(domain, entry.blob, file.clone());
            }
            manifest.parts.insert(*part, entry);
        }
        match name {
            Some(name) => draft.publish(name, manifest, Clash::Refuse),
            None => draft.finish(manifest),
        }
    }

    /// Readies a template to be started. [`Template::resident`] is the way that never blocks.
    pub fn load(&self, template: &Arc<Template>) -> io::Result<Arc<Resident>> {
        self.memory.load(template)
    }

    /// Takes the pages that a clone's VMM has reported as the working set, if they are more than
    /// those that are known and not too many. It does not wait for the disk.
    pub fn learn(&self, template: &Arc<Template>, report: OwnedFd) -> io::Result<()> {
        self.upkeep.teacher().teach(template, Vec::decode(&blob::read(report, MAX_WIRE_BYTES)?)?)
    }

    /// Makes `sets`, one for each region, the working set of a function's template.
    pub fn revise(&self, template: &Arc<Template>, sets: Vec<WorkingSet>) -> io::Result<()> {
        self.upkeep.teacher().revise(template, sets)
    }

    /// Writes out all of one part, zeros too.
    pub fn export(&self, template: &Template, part: Part, out: &mut dyn Write) -> io::Result<()> {
        template.manifest().part(part)?.blob.write(&self.sources.reader(template.domain()), out)
    }

    /// All of one part, if that is at most `limit` bytes.
    pub fn read(&self, template: &Template, part: Part, limit: u64) -> io::Result<Vec<u8>> {
        template.manifest().part(part)?.blob.to_vec(&self.sources.reader(template.domain()), limit)
    }

    /// Serves a template's RAM to Firecracker's userfaultfd backend, for as long as it lasts.
    pub fn serve(&self, template: &Arc<Template>) -> io::Result<Paging> {
        let mut slot = template.page_server.lock();
        let server = match slot.take() {
            Some(server) => server,
            None => PageServer::start(template, &self.sources, self.upkeep.teacher())?,
        };
        Ok(slot.insert(server).paths())
    }

    /// Frees the pages that nothing needs: on the disk, or in a named tier.
    pub fn collect(
        &self,
        domain: &Domain,
        tier: Option<&Name>,
        progress: &Progress,
    ) -> io::Result<Collected> {
        match tier {
            Some(name) => self.with_tier(name, |tier| tier.collect(domain, progress)),
            None => self.disk().collect(domain, progress),
        }
    }

    /// A template that can be used.
    pub fn get(&self, domain: &Domain, name: &Name) -> io::Result<Arc<Template>> {
        match self.disk().find(domain, name) {
            Some(Ok(template)) => Ok(template),
            Some(Err(why)) => Err(io::Error::new(ErrorKind::InvalidData, &*why)),
            None => {
                Err(io::Error::new(ErrorKind::NotFound, format!("there is no template {name}")))
            }
        }
    }
}
