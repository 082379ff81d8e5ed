//! Making the VM that the configuration describes.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::Instant;

use quickmatch_protocol::Socket;

use super::config::{Cache, Config, Drive, Interface, Ivshmem};
use super::monitor::Monitor;
use super::terminal::{self, RawTerminal};
use super::{Result, files, require};
use crate::boot::Kernel;
use crate::devices::Limiter;
use crate::devices::virtio::*;
use crate::host::Attempt;
use crate::kvm::{Package, Vm};
use crate::map::{self, GIB, MIB};
use crate::memory::{Backing, MappedFile, Memory, Plan};
use crate::microvm::{Console, MicroVm, Parts, Shared};
use crate::mmds::Stack;
use crate::seccomp::Thread;

/// Firecracker's.
const DEFAULT_CMDLINE: &str = "reboot=k panic=1 nomodule 8250.nr_uarts=0 i8042.noaux i8042.nomux \
    i8042.dumbkbd swiotlb=noforce";

/// Where the first pmem file lies, unless RAM reaches further.
const PMEM_FLOOR: u64 = 16 * GIB;

pub const BALLOON: &str = "balloon";

impl Monitor {
    pub fn boot(&mut self) -> Result {
        let (began, source) = (Instant::now(), &self.config.boot_source);
        let has_kernel = !source.kernel_image_path.as_os_str().is_empty();
        require(has_kernel, "Cannot start microvm without kernel configuration.")?;
        let kernel = Kernel {
            image: files::open(&source.kernel_image_path, false)?,
            initrd: source.initrd_path.as_ref().map(|path| files::open(path, false)).transpose()?,
            cmdline: source.boot_args.as_deref().unwrap_or(DEFAULT_CMDLINE).into(),
        };
        let mut vm = self.build(Backing::Zeros, Some(began).filter(|_| self.boot_timer))?;
        vm.boot(kernel, root(&self.config))?;
        self.adopt(vm)?.resume();
        Ok(())
    }

    /// Makes `vm` the one that is served, and gives up what only making one needs.
    pub fn adopt(&mut self, vm: MicroVm) -> Result<&mut MicroVm> {
        if self.serial.0.is_none() {
            self.terminal = RawTerminal::enter();
        }
        self.confinement.apply(Thread::ApiDevices)?;
        Ok(self.vm.insert(vm))
    }

    /// A VM that has yet to be booted or restored.
    pub fn build(&self, backing: Backing, boot_timer: Option<Instant>) -> Result<MicroVm> {
        let (config, machine) = (&self.config, self.machine());
        let mut vm = Vm::new(File::open("/dev/kvm").to("open /dev/kvm")?.into())?;
        let (mib, huge_pages) = (machine.mem_size_mib, machine.huge_pages);
        let memory = Memory::lone(
            &mut vm,
            Plan { mib, huge_pages, tracked: machine.track_dirty_pages },
            backing,
        )?;

        let (mut devices, mut mapped) = (Vec::new(), Vec::new());
        let mut add = |name: String, device: Box<dyn Device>| devices.push((name, device));
        config.balloon.into_iter().for_each(|it| add(BALLOON.into(), Box::new(Balloon::new(it))));
        for drive in &config.drives {
            add(format!("block_{}", drive.drive_id), Box::new(block(drive)?));
        }
        for card in &config.network_interfaces {
            add(format!("net_{}", card.iface_id), Box::new(self.card(card)?));
        }
        let mut address = map::ram_address(u64::from(mib) * MIB).max(PMEM_FLOOR);
        for wanted in &config.pmem {
            let file = files::open(&wanted.path_on_host, !wanted.read_only)?;
            let shown =
                MappedFile::new(&mut vm, address.next_multiple_of(GIB), &file, !wanted.read_only)?;
            let mut pmem =
                Pmem::new(shown.addresses.clone(), Some(file).filter(|_| !wanted.read_only));
            (address, pmem.limiter) = (shown.addresses.end, Limiter::new(wanted.rate_limiter));
            mapped.push(shown);
            add(format!("pmem_{}", wanted.id), Box::new(pmem));
        }
        if let Some((vsock, listener)) = config.vsock.as_ref().zip(self.vsock.as_ref()) {
            add(
                "vsock".into(),
                Box::new(Vsock::new(listener.socket.try_clone()?.into(), vsock.guest_cid, true)?),
            );
        }
        config
            .entropy
            .iter()
            .for_each(|it| add("entropy".into(), Box::new(Entropy::new(it.rate_limiter))));

        let join = |Ivshmem { uds_path }: &Ivshmem| -> Result<_> {
            let monitor = Socket::connect(uds_path).map_err(files::at(uds_path))?;
            Shared::join(&mut vm, address.next_multiple_of(GIB), monitor)
                .map_err(files::at(uds_path))
        };
        let shared = config.ivshmem.as_ref().map(join).transpose()?;

        Ok(MicroVm::new(Parts {
            vm,
            first: None,
            cpus: machine.vcpu_count,
            package: Package { cpus: machine.vcpu_count, smt: machine.smt },
            devices,
            console: self.console()?,
            boot_timer,
            confinement: self.confinement,
            memory,
            files: mapped,
            shared,
        })?)
    }

    fn card(&self, card: &Interface) -> Result<Net> {
        let (mac, mtu) = (card.guest_mac.map(|mac| mac.0), card.mtu);
        let options = NetOptions {
            mac,
            mtu,
            rx_limits: card.rx_rate_limiter,
            tx_limits: card.tx_rate_limiter,
        };
        let mut net = Net::new(self.taps[&card.iface_id].try_clone()?, options);
        let service = self
            .config
            .mmds_config
            .as_ref()
            .filter(|it| it.network_interfaces.contains(&card.iface_id));
        net.mmds = service.map(|service| Stack::new(self.mmds.clone(), service.address()));
        Ok(net)
    }

    fn console(&self) -> io::Result<Console> {
        let (input, output) = match &self.serial.0 {
            Some(file) => (None, file.try_clone()?.into()),
            None => {
                let input = io::stdin().as_fd().try_clone_to_owned().ok();
                (
                    input.filter(|_| !terminal::is_in_background()),
                    io::stdout().as_fd().try_clone_to_owned()?,
                )
            }
        };
        Ok(Console::new(input, output, self.serial.1))
    }
}

fn block(drive: &Drive) -> Result<Block> {
    let (path, read_only) =
        (drive.path_on_host.clone().unwrap_or_default(), drive.is_read_only == Some(true));
    let (flushes, limits) = (drive.cache_type == Cache::Writeback, drive.rate_limiter);
    let disk = Disk::plain(files::open(&path, !read_only)?)?;
    Ok(Block::new(disk, BlockOptions { id: drive.drive_id.clone(), read_only, flushes, limits }))
}

/// The words that tell Linux where its root is.
fn root(config: &Config) -> Option<String> {
    let on_drive = config.drives.iter().find(|it| it.is_root_device).map(|drive| {
        let device =
            drive.partuuid.as_ref().map_or("/dev/vda".into(), |id| format!("PARTUUID={id}"));
        (device, drive.is_read_only == Some(true))
    });
    let on_pmem = config.pmem.iter().enumerate().find(|(_, it)| it.root_device);
    let (device, read_only) =
        on_drive.or(on_pmem.map(|(index, it)| (format!("/dev/pmem{index}"), it.read_only)))?;
    Some(format!("root={device} {}", if read_only { "ro" } else { "rw" }))
}
