//! One run as it is saved: its samples, and all that it takes to judge or repeat them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::figures::Figures;
use crate::options::{Benchmark, Options};
use crate::usage;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Record {
    version: u32,
    pub benchmark: Benchmark,
    pub arguments: Vec<String>,
    pub seed: u64,
    pub date: String,
    pub host: Host,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Serialize, Deserialize)]
pub struct Host {
    pub quickmatch: String,
    pub cpu: String,
    pub cores: usize,
    pub memory_bytes: u64,
    pub kernel: String,
    /// The modules that provide `/dev/kvm`.
    pub kvm: Vec<String>,
    /// Whether it is itself a VM, or is emulated.
    pub is_virtual: bool,
    pub transparent_huge_pages: String,
    /// Whether it enforces protection keys in guests.
    pub has_protection_keys: bool,
}

impl Record {
    pub fn new(options: &Options, figures: Figures) -> Result<Self> {
        Ok(Self {
            version: VERSION,
            benchmark: options.name,
            arguments: std::env::args_os().skip(1).map(|it| it.to_string_lossy().into()).collect(),
            seed: options.seed,
            date: format!("{:.0}", jiff::Timestamp::now()),
            host: Host::this()?,
            figures,
        })
    }

    /// It replaces the last run of its benchmark.
    pub fn save(&self, folder: &Path) -> Result<PathBuf> {
        let path = Self::path(folder, self.benchmark);
        let saved = fs::write(&path, serde_json::to_vec(self)?);
        saved.with_context(|| format!("cannot write {}", path.display())).and(Ok(path))
    }

    pub fn load(folder: &Path, benchmark: Benchmark) -> Result<Option<Self>> {
        let path = Self::path(folder, benchmark);
        let read = || {
            let value: serde_json::Value = serde_json::from_slice(&fs::read(&path)?)?;
            ensure!(value["version"] == VERSION, "it is not of version {VERSION}");
            Ok(serde_json::from_value(value)?)
        };
        let record = path.exists().then(read).transpose();
        record.with_context(|| format!("cannot read {}", path.display()))
    }

    fn path(folder: &Path, benchmark: Benchmark) -> PathBuf {
        folder.join(benchmark.name()).with_extension("json")
    }
}

impl Host {
    fn this() -> Result<Self> {
        let cpus = fs::read_to_string("/proc/cpuinfo")?;
        let field = |name| {
            let line = cpus.lines().find_map(|line| line.strip_prefix(name)?.split_once(": "));
            line.map_or("", |(_, value)| value)
        };
        let has = |flag| field("flags").split(' ').any(|it| it == flag);
        let modules = ["kvm_amd", "kvm_intel", "kvm_pvm"].into_iter();
        let huge_pages = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
        Ok(Self {
            quickmatch: env!("CARGO_PKG_VERSION").into(),
            cpu: field("model name").into(),
            cores: std::thread::available_parallelism()?.get(),
            memory_bytes: usage::total()?,
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            kvm: modules
                .filter(|it| Path::new("/sys/module").join(it).exists())
                .map(Into::into)
                .collect(),
            is_virtual: has("hypervisor"),
            transparent_huge_pages: huge_pages.unwrap_or_default().trim().into(),
            has_protection_keys: quickmatch_vmm::has_keys(),
        })
    }
}
