//! Creating and loading snapshots.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use serde::Deserialize;

use super::config::{Config, Ivshmem, Machine};
use super::files::{self, Inode, at};
use super::monitor::Monitor;
use super::{Result, require};
use crate::map::MIB;
use crate::memory::{Backing, HugePageUse, PageServer, write_ram};
use crate::microvm::{MicroVm, Snapshot};
use crate::seccomp::Thread;
use crate::{FAILED, complain, process};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Create {
    #[serde(default)]
    snapshot_type: Extent,
    snapshot_path: PathBuf,
    mem_file_path: PathBuf,
}

#[derive(Default, PartialEq, Eq, Deserialize)]
enum Extent {
    #[default]
    Full,
    Diff,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Load {
    snapshot_path: PathBuf,
    mem_file_path: Option<PathBuf>,
    mem_backend: Option<Source>,
    #[serde(default)]
    track_dirty_pages: bool,
    #[serde(default)]
    enable_diff_snapshots: bool,
    #[serde(default)]
    resume_vm: bool,
    #[serde(default)]
    network_overrides: Vec<NewTap>,
    vsock_override: Option<NewListener>,
    ivshmem_override: Option<Ivshmem>,
    #[serde(default)]
    clock_realtime: bool,
    #[serde(default)]
    huge_pages: Pages,
}

#[derive(Deserialize)]
#[serde(tag = "backend_type", content = "backend_path", deny_unknown_fields)]
enum Source {
    File(PathBuf),
    Uffd(PathBuf),
}

#[derive(Deserialize)]
struct NewTap {
    iface_id: String,
    host_dev_name: String,
}

#[derive(Deserialize)]
struct NewListener {
    uds_path: PathBuf,
}

#[derive(Default, Deserialize)]
enum Pages {
    #[default]
    Snapshot,
    #[serde(untagged)]
    Other(HugePageUse),
}

impl Monitor {
    pub fn create_snapshot(&mut self, wanted: Create) -> Result {
        let (began, configuration) = (Instant::now(), serde_json::to_string(&self.config)?);
        let (mapped, size) = (self.mapped, u64::from(self.machine().mem_size_mib) * MIB);
        require(!self.started()?.is_running(), "The VM must be paused for a snapshot.")?;
        self.sync_drives()?;
        let vm = self.started()?;
        let state = vm.save(configuration)?.to_file()?;
        let (mut state_file, ram_file) =
            (create(&wanted.snapshot_path)?, create(&wanted.mem_file_path)?);
        let [of_state, of_ram] = [state_file.metadata()?, ram_file.metadata()?].map(Inode::from);
        require(of_state != of_ram, "The state and the memory need a file each.")?;
        require(Some(of_state) != mapped, "The state cannot replace the memory that is in use.")?;
        if Some(of_ram) == mapped {
            // Any surplus goes, so that it is written in place.
            ram_file.set_len(size).map_err(at(&wanted.mem_file_path))?;
        }

        // With no record of writes, any page may have changed.
        let is_full = wanted.snapshot_type == Extent::Full;
        let changed = vm.memory.changed(&vm.vm)?.filter(|_| !is_full);
        let pages = changed.unwrap_or_else(|| vm.memory.regions()[0].all());
        // An old state must not outlive the memory that it goes with.
        state_file.set_len(0).map_err(at(&wanted.snapshot_path))?;
        let written =
            write_ram(&vm.memory, &pages, is_full, &ram_file).and_then(|()| ram_file.sync_all());
        written.map_err(at(&wanted.mem_file_path))?;
        let written = state_file.write_all(&state).and_then(|()| state_file.sync_all());
        written.map_err(at(&wanted.snapshot_path))?;
        vm.memory.mark_saved();
        self.metrics
            .time(if is_full { "full_create_snapshot" } else { "diff_create_snapshot" }, began);
        Ok(())
    }

    pub fn load_snapshot(&mut self, wanted: Load) -> Result {
        require(
            !self.is_for_booting,
            "A snapshot cannot be loaded once a VM has been configured for booting.",
        )?;
        let (began, blank, resume) = (Instant::now(), self.config.clone(), wanted.resume_vm);
        let vm = self.restore(wanted).inspect_err(|_| {
            (self.config, self.vsock, self.mapped) = (blank, None, None);
            self.taps.clear();
        })?;
        let vm = self.adopt(vm)?;
        if resume {
            vm.resume();
        }
        self.metrics.time("load_snapshot", began);
        Ok(())
    }

    fn restore(&mut self, mut wanted: Load) -> Result<MicroVm> {
        let source = match (wanted.mem_backend.take(), wanted.mem_file_path.take()) {
            (Some(source), None) => source,
            (None, Some(path)) => Source::File(path),
            _ => return Err("Give either mem_backend or mem_file_path.".into()),
        };
        let path = &wanted.snapshot_path;
        let saved = Snapshot::read(files::open(path, false)?).map_err(at(path))?;
        let config: Config = serde_json::from_str(&saved.configuration)
            .or(Err(at(path)("it was not made through this API")))?;
        self.config.boot_source = config.boot_source.clone();
        self.put_hardware(wanted.applied_to(config)?)?;

        let Machine { mem_size_mib, huge_pages, .. } = self.machine();
        let (mut vm, abandoned) = match &source {
            Source::File(path) => {
                require(
                    huge_pages != HugePageUse::Reserved,
                    "Memory on 2M pages needs the Uffd backend.",
                )?;
                let (file, size) = (files::open(path, false)?, u64::from(mem_size_mib) * MIB);
                let len = crate::host::length(&file)?;
                require(
                    len >= size,
                    format_args!("{path:?}: the memory is truncated to {len} of {size} bytes"),
                )?;
                self.mapped = Some(file.metadata()?.into());
                (self.build(Backing::File(file), None)?, None)
            }
            Source::Uffd(path) => {
                let vm = self.build(Backing::Zeros, None)?;
                let server = PageServer::connect(path, &vm.memory, huge_pages.page_size())
                    .map_err(at(path))?;
                (vm, Some(self.watch(server)?))
            }
        };
        let restored = vm.restore(saved, wanted.clock_realtime);
        abandoned.iter().for_each(|abandoned| abandoned.store(restored.is_err(), SeqCst));
        Ok(restored.and(Ok(vm))?)
    }

    /// Ends the process when `server` dies, unless the result has been set. That takes a thread of
    /// its own, since any other may be waiting for a page.
    fn watch(&self, server: PageServer) -> Result<Arc<AtomicBool>> {
        let abandoned = Arc::new(AtomicBool::new(false));
        let (theirs, confinement) = (abandoned.clone(), self.confinement);
        let watch = move || {
            let why = confinement.apply(Thread::Watchdog).map_or_else(
                |error| error.to_string(),
                |()| {
                    server.outlive();
                    "the page server is dead, so the VM cannot go on".into()
                },
            );
            if !theirs.load(SeqCst) {
                log::error!("{why}");
                complain(why, FAILED);
                process::exit_now(FAILED.into());
            }
        };
        std::thread::Builder::new().name("watchdog".into()).spawn(watch)?;
        Ok(abandoned)
    }
}

impl Load {
    fn applied_to(&self, mut config: Config) -> Result<Config> {
        let machine = config.machine_config.get_or_insert_default();
        machine.track_dirty_pages = self.track_dirty_pages || self.enable_diff_snapshots;
        if let Pages::Other(pages) = self.huge_pages {
            machine.huge_pages = pages;
        }
        for NewTap { iface_id, host_dev_name } in &self.network_overrides {
            let card = config.network_interfaces.iter_mut().find(|it| it.iface_id == *iface_id);
            let card =
                card.ok_or_else(|| format!("The snapshot has no network interface {iface_id:?}."))?;
            card.host_dev_name.clone_from(host_dev_name);
        }
        if let Some(NewListener { uds_path }) = &self.vsock_override {
            config
                .vsock
                .as_mut()
                .ok_or("The snapshot has no vsock device.")?
                .uds_path
                .clone_from(uds_path);
        }
        if let Some(other) = &self.ivshmem_override {
            config.ivshmem.as_mut().ok_or("The snapshot has no ivshmem device.")?.clone_from(other);
        }
        Ok(config)
    }
}

/// Leaves what the file holds.
fn create(path: &Path) -> Result<File> {
    File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
        .map_err(at(path))
}

#[cfg(test)]
mod tests {
    use quickmatch_protocol::blob;

    use super::*;

    /// The format is made of other crates' types too, so an upgrade could change it unseen.
    #[test]
    fn a_stored_snapshot_of_version_1_opens_whole() {
        let stored = include_bytes!("../../fixtures/v1/vm.snapshot");
        let saved = Snapshot::read(blob::seal("snapshot", stored).unwrap()).unwrap();
        assert!(saved.to_file().unwrap() == stored);
        let config: Config = serde_json::from_str(&saved.configuration).unwrap();
        assert_eq!((saved.vcpus.len(), config.drives[0].drive_id.as_str()), (2, "root"));
    }
}
