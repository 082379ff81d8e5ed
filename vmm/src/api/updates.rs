//! Changing a VM that has started. The configuration follows, so that a snapshot has the change.

use std::io::ErrorKind;
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::Value;

use super::monitor::Monitor;
use super::start::BALLOON;
use super::{Result, files, require};
use crate::devices::virtio::{Balloon, BalloonOptions, Block, Device, Disk, Net, Pmem};
use crate::devices::{Limiter, Limits};
use crate::microvm::MicroVm;

const NOT_BEFORE_START: &str =
    "The requested operation is not supported before starting the microVM.";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DriveChange {
    drive_id: String,
    path_on_host: Option<PathBuf>,
    rate_limiter: Option<Limits>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InterfaceChange {
    iface_id: String,
    rx_rate_limiter: Option<Limits>,
    tx_rate_limiter: Option<Limits>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PmemChange {
    id: String,
    rate_limiter: Option<Limits>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BalloonSize {
    amount_mib: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BalloonInterval {
    stats_polling_interval_s: u16,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hinting {
    acknowledge_on_stop: Option<bool>,
}

impl Monitor {
    pub fn started(&mut self) -> Result<&mut MicroVm> {
        Ok(self.vm.as_mut().ok_or(NOT_BEFORE_START)?)
    }

    pub fn patch_drive(&mut self, change: DriveChange) -> Result {
        let id = &change.drive_id;
        require(
            change.path_on_host.is_some() || change.rate_limiter.is_some(),
            "Give a path_on_host or a rate_limiter.",
        )?;
        let drive = self.config.drives.iter_mut().find(|it| it.drive_id == *id);
        let drive = drive.ok_or_else(|| format!("There is no drive {id:?}."))?;
        let open =
            |path| Result::Ok(Disk::plain(files::open(path, drive.is_read_only != Some(true))?)?);
        let disk = change.path_on_host.as_deref().map(open).transpose()?;
        drive.path_on_host = change.path_on_host.or(drive.path_on_host.take());
        with(&mut self.vm, &format!("block_{id}"), |block: &mut Block| {
            disk.into_iter().for_each(|disk| block.disk = disk);
            relimit(&mut block.limiter, &mut drive.rate_limiter, change.rate_limiter);
        })
    }

    /// A snapshot that outlives a crash of the host needs the drives that it was taken with.
    pub fn sync_drives(&mut self) -> Result {
        for drive in self.config.drives.iter().filter(|it| it.is_read_only != Some(true)) {
            let id = &drive.drive_id;
            match with(&mut self.vm, &format!("block_{id}"), |it: &mut Block| it.disk.sync())? {
                // A stand-in such as /dev/null has nothing to sync.
                Err(why) if why.kind() == ErrorKind::InvalidInput => {}
                synced => synced.map_err(|why| format!("Cannot sync the drive {id:?}: {why}"))?,
            }
        }
        for id in self.config.pmem.iter().map(|it| &it.id) {
            with(&mut self.vm, &format!("pmem_{id}"), |it: &mut Pmem| it.sync())?
                .map_err(|why| format!("Cannot sync the pmem device {id:?}: {why}"))?;
        }
        Ok(())
    }

    pub fn patch_interface(&mut self, change: InterfaceChange) -> Result {
        let id = &change.iface_id;
        let card = self.config.network_interfaces.iter_mut().find(|it| it.iface_id == *id);
        let card = card.ok_or_else(|| format!("There is no network interface {id:?}."))?;
        with(&mut self.vm, &format!("net_{id}"), |net: &mut Net| {
            relimit(&mut net.rx_limiter, &mut card.rx_rate_limiter, change.rx_rate_limiter);
            relimit(&mut net.tx_limiter, &mut card.tx_rate_limiter, change.tx_rate_limiter);
        })
    }

    pub fn patch_pmem(&mut self, PmemChange { id, rate_limiter }: PmemChange) -> Result {
        let wanted = self.config.pmem.iter_mut().find(|it| it.id == id);
        let wanted = wanted.ok_or_else(|| format!("There is no pmem device {id:?}."))?;
        with(&mut self.vm, &format!("pmem_{id}"), |pmem: &mut Pmem| {
            relimit(&mut pmem.limiter, &mut wanted.rate_limiter, rate_limiter);
        })
    }

    pub fn balloon(&self) -> Result<BalloonOptions> {
        Ok(self.config.balloon.ok_or("No balloon device found.")?)
    }

    pub fn resize_balloon(&mut self, BalloonSize { amount_mib }: BalloonSize) -> Result {
        self.change_balloon(BalloonOptions { amount_mib, ..self.balloon()? })
    }

    pub fn pace_balloon(
        &mut self,
        BalloonInterval { stats_polling_interval_s }: BalloonInterval,
    ) -> Result {
        let old = self.balloon()?;
        require(
            (stats_polling_interval_s > 0) == (old.stats_polling_interval_s > 0),
            "Statistics cannot be turned on or off after the VM has started.",
        )?;
        self.change_balloon(BalloonOptions { stats_polling_interval_s, ..old })
    }

    fn change_balloon(&mut self, options: BalloonOptions) -> Result {
        self.put_balloon(options)?;
        with(&mut self.vm, BALLOON, |balloon: &mut Balloon| balloon.options = options)
    }

    pub fn balloon_statistics(&mut self) -> Result<Value> {
        require(
            self.balloon()?.stats_polling_interval_s > 0,
            "The balloon's statistics are not enabled.",
        )?;
        with(&mut self.vm, BALLOON, |balloon: &mut Balloon| balloon.statistics())
    }

    pub fn start_hinting(&mut self, how: Hinting) -> Result {
        self.hinting(|balloon| balloon.start_hinting(how.acknowledge_on_stop.unwrap_or(true)))
    }

    pub fn hinting<T>(&mut self, action: impl FnOnce(&mut Balloon) -> T) -> Result<T> {
        require(
            self.balloon()?.free_page_hinting,
            "The balloon's free page hinting is not enabled.",
        )?;
        with(&mut self.vm, BALLOON, action)
    }
}

fn with<D: Device, T>(
    vm: &mut Option<MicroVm>,
    name: &str,
    change: impl FnOnce(&mut D) -> T,
) -> Result<T> {
    Ok(vm
        .as_mut()
        .ok_or(NOT_BEFORE_START)?
        .with_device(name, change)?
        .ok_or("Device not found.")?)
}

fn relimit(limiter: &mut Limiter, configured: &mut Option<Limits>, change: Option<Limits>) {
    if let Some(change) = change {
        limiter.change(change);
        *configured = Some(change.over(*configured));
    }
}
