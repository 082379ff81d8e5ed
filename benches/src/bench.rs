//! What all the servers of one run share.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use quickmatch_api_server::microvm::MicroVms;
use quickmatch_api_server::{Config, Server};
use quickmatch_image::{Runtime, RuntimeStore};
use quickmatch_jailer::Pool;

use crate::options::{self, Options};
use crate::systems::{Codes, System};
use crate::workload::Workload;

pub struct Bench<'a> {
    pub options: &'a Options,
    pub vmm: PathBuf,
    pub cache: PathBuf,
    pub runtimes: RuntimeStore,
    /// How many events of each function are measured.
    pub variety: usize,
    pub codes: Arc<Codes>,
    installed: Vec<Runtime>,
}

impl<'a> Bench<'a> {
    pub fn new(options: &'a Options) -> Result<Self> {
        let cache = options::cache()?;
        Ok(Self {
            options,
            vmm: std::env::current_exe()?.with_file_name("quickmatch-vmm"),
            runtimes: RuntimeStore::new(options::made(cache.join("runtimes"))?),
            variety: options.scale(8, 32),
            codes: Codes::new(&cache)?.into(),
            installed: Runtime::available(),
            cache,
        })
    }

    /// Starts a server with the product's own backend.
    pub fn serve(&self, config: Config) -> Result<Server> {
        Ok(Server::start(config, |store| {
            let jails = Pool::open(None, MicroVms::SPARE_JAILS)?;
            Ok(Arc::new(MicroVms::new(store, &self.vmm, jails, quickmatch_guest::KERNEL)?))
        })?)
    }

    /// The first of the host's runtimes whose name starts so.
    pub fn runtime(&self, name: &str) -> Result<Runtime> {
        let mut usable = self.installed.iter().filter(|it| !matches!(it, Runtime::Java(_)));
        let found = usable.find(|it| !name.is_empty() && it.to_string().starts_with(name));
        found.copied().with_context(|| format!("this host has no runtime {name:?} to measure"))
    }

    /// The functions that the user has named, or else the `usual` ones.
    pub fn workloads(&self, usual: &[&str]) -> Result<Vec<Arc<Workload>>> {
        let Options { only, function, .. } = self.options;
        let names = match only.is_empty() && function.is_empty() {
            true => usual.to_vec(),
            false => only.iter().map(String::as_str).collect(),
        };
        let usual = names.iter().map(|name| Workload::usual(self, name));
        let own = function.iter().map(|folder| Workload::in_folder(self, folder));
        let all = usual.chain(own).collect::<Result<Vec<_>>>()?;
        for (index, workload) in all.iter().enumerate() {
            let is_first = all[..index].iter().all(|it| it.name != workload.name);
            ensure!(is_first, "two functions are named {}", workload.name);
        }
        Ok(all)
    }

    /// `systems`, and stock Firecracker if there is one.
    pub fn with_firecracker(&self, systems: &[System]) -> Vec<System> {
        let stock = self.options.firecracker.as_ref().map(|_| System::Firecracker);
        systems.iter().copied().chain(stock).collect()
    }
}
