//! The configuration as it is put together. Each part is checked as it comes, and a refusal leaves
//! the rest as it was.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use parking_lot::Mutex;
use quickmatch_mmtemplate::MAX_PAGES;
use serde_json::{Map, Value, json};

use super::config::{self, BootSource, Config, Drive, Engine, Interface, Machine, Pmem, Serial};
use super::files::{self, Inode, Listener};
use super::metrics::{Metrics, MetricsConfig};
use super::terminal::RawTerminal;
use super::{Options, Result, VERSION, logger, require};
use crate::devices::Bucket;
use crate::devices::virtio::{BalloonOptions, Link};
use crate::map::{MIB, PAGE};
use crate::memory::HugePageUse;
use crate::microvm::{MAX_CPUS, MicroVm};
use crate::mmds::Mmds;
use crate::seccomp::Confinement;

pub const NO_TEMPLATES: &str = "CPU templates are not supported.";
pub const NO_HOTPLUG: &str = "Memory hotplug is not supported.";

const MAX_RAM_MIB: u32 = MAX_PAGES / (MIB / PAGE) as u32;

pub struct Monitor {
    pub vm: Option<MicroVm>,
    pub config: Config,
    /// What is held from the moment when it is configured, as users go on to use it at once.
    pub taps: BTreeMap<String, Link>,
    pub vsock: Option<Listener>,
    pub serial: (Option<File>, Option<Bucket>),
    /// The memory file that RAM maps. To cut it short would take pages from the guest.
    pub mapped: Option<Inode>,
    /// Whether there is configuration that a snapshot would contradict.
    pub is_for_booting: bool,
    pub mmds: Arc<Mutex<Mmds>>,
    pub metrics: Metrics,
    pub terminal: Option<RawTerminal>,
    pub boot_timer: bool,
    pub confinement: Confinement,
    id: String,
}

impl Monitor {
    pub fn new(options: &Options) -> Result<Self> {
        let mut metrics = Metrics::new(options);
        if let Some(metrics_path) = options.metrics.clone() {
            metrics.start(MetricsConfig { metrics_path, emit_id: false, properties: None })?;
        }
        Ok(Self {
            vm: None,
            config: Config { machine_config: Some(Machine::default()), ..Config::default() },
            taps: BTreeMap::new(),
            vsock: None,
            serial: (None, None),
            mapped: None,
            is_for_booting: false,
            mmds: Arc::new(Mmds::new(options.max_metadata)?.into()),
            metrics,
            terminal: None,
            boot_timer: options.boot_timer,
            confinement: options.confinement,
            id: options.id.clone(),
        })
    }

    pub fn describe(&self) -> Value {
        let state = match &self.vm {
            None => "Not started",
            Some(vm) if vm.is_running() => "Running",
            Some(_) => "Paused",
        };
        json!({ "app_name": "Firecracker", "id": self.id, "state": state, "vmm_version": VERSION })
    }

    pub fn flush_metrics(&mut self) -> Result {
        self.metrics.flush(self.vm.iter().flat_map(MicroVm::take_counts))
    }

    /// Boots the VM of a configuration file.
    pub fn start_from(&mut self, mut file: Config) -> Result {
        file.logger.take().iter().try_for_each(logger::change)?;
        file.metrics.take().map_or(Ok(()), |it| self.metrics.start(it))?;
        require(
            file.boot_source.kernel_image_path != std::path::Path::new(""),
            "The file has no boot-source.",
        )?;
        self.put_boot_source(file.boot_source.clone())?;
        self.put_hardware(file)?;
        self.boot()
    }

    /// Takes the machine and its devices from `config`.
    pub fn put_hardware(&mut self, config: Config) -> Result {
        require(config.cpu_config.is_none(), NO_TEMPLATES)?;
        require(config.memory_hotplug.is_none(), NO_HOTPLUG)?;
        self.put_machine(config.machine_config.unwrap_or_default())?;
        config.drives.into_iter().try_for_each(|it| self.put_drive(it))?;
        config.pmem.into_iter().try_for_each(|it| self.put_pmem(it))?;
        config.network_interfaces.into_iter().try_for_each(|it| self.put_interface(it))?;
        config.mmds_config.into_iter().try_for_each(|it| self.put_mmds(it))?;
        config.vsock.into_iter().try_for_each(|it| self.put_vsock(it))?;
        config.balloon.into_iter().try_for_each(|it| self.put_balloon(it))?;
        (self.config.entropy, self.config.ivshmem) = (config.entropy, config.ivshmem);
        Ok(())
    }

    pub fn put_boot_source(&mut self, source: BootSource) -> Result {
        for path in [&source.kernel_image_path].into_iter().chain(&source.initrd_path) {
            files::open(path, false)?;
        }
        crate::boot::check_cmdline(source.boot_args.as_deref().unwrap_or_default())?;
        self.config.boot_source = source;
        Ok(())
    }

    pub fn machine(&self) -> Machine {
        self.config.machine_config.clone().unwrap_or_default()
    }

    pub fn put_machine(&mut self, machine: Machine) -> Result {
        let Machine { vcpu_count: cpus, mem_size_mib: mib, .. } = machine;
        require(machine.cpu_template.as_ref().is_none_or(|it| it == "None"), NO_TEMPLATES)?;
        require(
            (1..=MAX_CPUS).contains(&cpus) && (!machine.smt || cpus == 1 || cpus % 2 == 0),
            format_args!(
                "The number of vCPUs must be from 1 to {MAX_CPUS}, and with SMT either 1 or even."
            ),
        )?;
        require(
            (1..=MAX_RAM_MIB).contains(&mib)
                && (machine.huge_pages != HugePageUse::Reserved || mib % 2 == 0),
            format_args!("The memory size must be from 1 to {MAX_RAM_MIB} MiB, in whole pages."),
        )?;
        require(
            self.config.balloon.is_none_or(|it| it.amount_mib <= mib),
            "The memory size is smaller than the balloon.",
        )?;
        self.config.machine_config = Some(machine);
        Ok(())
    }

    pub fn patch_machine(&mut self, mut changes: Map<String, Value>) -> Result {
        changes.retain(|_, value| !value.is_null());
        require(!changes.is_empty(), "Empty PATCH request.")?;
        let mut machine = json!(self.machine());
        changes.into_iter().for_each(|(name, value)| machine[name] = value);
        self.put_machine(serde_json::from_value(machine)?)
    }

    pub fn put_drive(&mut self, mut drive: Drive) -> Result {
        check_id(&drive.drive_id)?;
        require(drive.socket.is_none(), "vhost-user drives are not supported.")?;
        let path = drive.path_on_host.as_ref().ok_or("A drive needs a path_on_host.")?;
        files::open(path, !*drive.is_read_only.get_or_insert(false))?;
        drive.io_engine.get_or_insert(Engine::Sync);
        let Config { drives, pmem, .. } = &mut self.config;
        let is_same = |it: &Drive| it.drive_id == drive.drive_id;
        let has_root = drives.iter().any(|it| it.is_root_device && !is_same(it))
            || pmem.iter().any(|it| it.root_device);
        require(!(drive.is_root_device && has_root), "A root device already exists.")?;
        put(drives, drives.iter().position(is_same), drive);
        // The first is the one that Linux calls vda.
        drives.sort_by_key(|it| !it.is_root_device);
        Ok(())
    }

    pub fn put_pmem(&mut self, device: Pmem) -> Result {
        check_id(&device.id)?;
        let file = files::open(&device.path_on_host, !device.read_only)?;
        require(
            crate::host::length(&file)? > 0,
            format_args!("{:?}: it is empty", device.path_on_host),
        )?;
        let Config { drives, pmem, .. } = &mut self.config;
        let is_same = |it: &Pmem| it.id == device.id;
        let has_root = pmem.iter().any(|it| it.root_device && !is_same(it))
            || drives.iter().any(|it| it.is_root_device);
        require(!(device.root_device && has_root), "A root device already exists.")?;
        put(pmem, pmem.iter().position(is_same), device);
        Ok(())
    }

    pub fn put_interface(&mut self, card: Interface) -> Result {
        check_id(&card.iface_id)?;
        require(card.mtu.is_none_or(|mtu| mtu >= 68), "The MTU must be from 68 to 65535.")?;
        let cards = &mut self.config.network_interfaces;
        let old = cards.iter().position(|it| it.iface_id == card.iface_id);
        if let Some(mac) = card.guest_mac {
            let is_taken =
                cards.iter().any(|it| it.guest_mac == Some(mac) && it.iface_id != card.iface_id);
            require(
                !is_taken,
                format_args!("The MAC address is already in use: {}", String::from(mac)),
            )?;
        }
        let name = &card.host_dev_name;
        if old.is_none_or(|old| cards[old].host_dev_name != *name) {
            let tap = Link::tap(name)
                .map_err(|why| format!("Cannot open the TAP device {name:?}: {why}"))?;
            self.taps.insert(card.iface_id.clone(), tap);
        }
        put(cards, old, card);
        Ok(())
    }

    pub fn put_mmds(&mut self, service: config::Mmds) -> Result {
        require(
            !service.network_interfaces.is_empty(),
            "The list of network interfaces for MMDS is empty.",
        )?;
        for id in &service.network_interfaces {
            require(
                self.taps.contains_key(id),
                format_args!("There is no network interface {id:?}."),
            )?;
        }
        let is_link_local = matches!(service.address().octets(), [169, 254, 1..=254, _]);
        require(is_link_local, "The MMDS IPv4 address is not link local.")?;
        let mut mmds = self.mmds.lock();
        (mmds.version, mmds.always_plain) = (service.version, service.imds_compat);
        self.config.mmds_config =
            Some(config::Mmds { ipv4_address: Some(service.address()), ..service });
        Ok(())
    }

    pub fn put_vsock(&mut self, vsock: config::Vsock) -> Result {
        require(
            (3..u32::MAX).contains(&vsock.guest_cid),
            "The guest's CID must be from 3 to 4294967294.",
        )?;
        if self.vsock.as_ref().is_none_or(|old| !old.is_at(&vsock.uds_path)) {
            self.vsock = Some(Listener::bind(&vsock.uds_path)?);
        }
        self.config.vsock = Some(vsock);
        Ok(())
    }

    pub fn put_balloon(&mut self, balloon: BalloonOptions) -> Result {
        require(
            balloon.amount_mib <= self.machine().mem_size_mib,
            "The balloon is larger than the memory size.",
        )?;
        self.config.balloon = Some(balloon);
        Ok(())
    }

    pub fn put_serial(&mut self, serial: Serial) -> Result {
        let output = serial.serial_out_path.as_deref().map(files::open_log).transpose()?;
        self.serial = (output, serial.rate_limiter);
        Ok(())
    }
}

/// Replaces the item at `place`, or else adds one.
fn put<T>(list: &mut Vec<T>, place: Option<usize>, item: T) {
    match place {
        Some(place) => list[place] = item,
        None => list.push(item),
    }
}

pub fn check_id(id: &str) -> Result {
    require(!id.is_empty(), "The ID cannot be empty.")?;
    require(
        id.chars().all(|it| it.is_alphanumeric() || it == '_'),
        "API Resource IDs can only contain alphanumeric characters and underscores.",
    )
}
