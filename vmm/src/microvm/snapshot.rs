//! The saved form of a general VM, all but its memory and its disks. Users keep these, so each
//! version must stay readable. A BLAKE3 hash of all that comes before it ends the file.

use std::fmt;
use std::os::fd::AsFd;
use std::time::{Duration, SystemTime};

use kvm_bindings::kvm_pit_state2;
use quickmatch_protocol::blob;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use vm_memory::{Bytes, GuestAddress};

use super::{MAX_CPUS, MicroVm};
use crate::Failure;
use crate::devices::virtio::MmioState;
use crate::devices::{Fault, I8042State, UartState};
use crate::host::{self, Attempt, HostError};
use crate::kvm::{ChipState, Features, Package, VcpuState};
use crate::map::{GENERATION_ID, GENERATION_IRQ};
use crate::memory::Ram;
use crate::state::{Format, StateError};

/// How Firecracker's own snapshots begin, on x86-64.
const FIRECRACKER: [u8; 8] = 0x0710_1984_8664_0000_u64.to_le_bytes();

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    /// Whatever the front end needs to make the same devices again.
    pub configuration: String,
    pub features: Features,
    pub package: Package,
    #[serde(deserialize_with = "few_vcpus")]
    pub vcpus: Vec<VcpuState>,
    /// The size of RAM, then of each image, in bytes.
    regions: Vec<u64>,
    unix_time: Duration,
    tsc_khz: u32,
    chips: ChipState,
    timer: kvm_pit_state2,
    uart: UartState,
    keyboard: I8042State,
    devices: Vec<MmioState>,
}

/// KVM's structures are padded out as they are read, so nine bytes could take 6 KiB of memory.
fn few_vcpus<'a, D: Deserializer<'a>>(from: D) -> Result<Vec<VcpuState>, D::Error> {
    struct Few;

    impl<'a> Visitor<'a> for Few {
        type Value = Vec<VcpuState>;

        fn expecting(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
            write!(to, "at most {MAX_CPUS} vCPUs")
        }

        fn visit_seq<A: SeqAccess<'a>>(self, mut list: A) -> Result<Self::Value, A::Error> {
            let mut vcpus = Vec::new();
            while let Some(vcpu) = list.next_element()? {
                if vcpus.len() == usize::from(MAX_CPUS) {
                    return Err(A::Error::invalid_length(vcpus.len() + 1, &self));
                }
                vcpus.push(vcpu);
            }
            Ok(vcpus)
        }
    }

    from.deserialize_seq(Few)
}

impl Format for Snapshot {
    const MAGIC: [u8; 4] = *b"QMSN";
    const VERSION: u32 = 1;
    const MAX_LEN: usize = 2 << 20;
}

impl Snapshot {
    pub fn to_file(&self) -> Result<Vec<u8>, StateError> {
        let mut bytes = self.encode()?;
        bytes.extend(blake3::hash(&bytes).as_bytes());
        Ok(bytes)
    }

    pub fn read(file: impl AsFd) -> Result<Self, Failure> {
        let bytes = blob::read(file, Self::MAX_LEN).to("read the snapshot")?;
        if bytes.windows(FIRECRACKER.len()).take(2).any(|start| start == FIRECRACKER) {
            return Err(StateError::Firecracker.into());
        }
        match (Self::open(&bytes), bytes.split_last_chunk()) {
            (Err(StateError::Foreign), _) if !Self::MAGIC.starts_with(&bytes) => {
                Err(StateError::Foreign)
            }
            (Ok((version, _)), _) if version != Self::VERSION => Self::decode(&bytes),
            (_, Some((body, hash))) if blake3::hash(body) == *hash => Self::decode(body),
            _ => Err(StateError::Damaged),
        }
        .map_err(Failure::from)
    }
}

impl MicroVm {
    /// The VM must be paused.
    pub fn save(&self, configuration: String) -> Result<Snapshot, HostError> {
        let mut vcpus = self.cpus.lock();
        Ok(Snapshot {
            configuration,
            features: self.vm.features()?,
            package: self.package,
            regions: self.memory.sizes(),
            tsc_khz: vcpus[0].fd().get_tsc_khz().to("read the TSC's rate")?,
            vcpus: vcpus.iter_mut().map(|vcpu| vcpu.save()).collect::<Result<_, _>>()?,
            chips: self.vm.save()?,
            unix_time: unix_time(),
            timer: self.vm.fd().get_pit2().to("save the interval timer")?,
            uart: self.bus.uart.lock().save(),
            keyboard: self.bus.keyboard.lock().state.clone(),
            devices: self.bus.devices.iter().map(|device| device.mmio.lock().save()).collect(),
        })
    }

    /// Puts a new VM in a saved state, and tells it of its new generation. With `catch_up`, its
    /// clocks gain the time that has passed since.
    pub fn restore(&mut self, mut saved: Snapshot, catch_up: bool) -> Result<(), Failure> {
        let mut vcpus = self.cpus.lock();
        let lacking = self.vm.features()?.lack(&saved.features);
        let mismatch = [
            (saved.regions != self.memory.sizes(), "size of memory"),
            (saved.vcpus.len() != vcpus.len(), "number of vCPUs"),
            (saved.package != self.package, "grouping of vCPUs"),
            (saved.devices.len() != self.bus.devices.len(), "number of devices"),
        ];
        match mismatch.into_iter().find(|it| it.0) {
            _ if !lacking.is_empty() => return Err(StateError::Features(lacking).into()),
            Some((_, what)) => return Err(StateError::Mismatch(what).into()),
            None => {}
        }

        // A guest may keep time by either clock, so both move.
        let gap = if catch_up { unix_time().saturating_sub(saved.unix_time).as_nanos() } else { 0 };
        saved.chips.advance(gap as u64);
        for (vcpu, state) in vcpus.iter_mut().zip(&mut saved.vcpus) {
            vcpu.match_tsc_rate(saved.tsc_khz)?;
            state.advance((gap * u128::from(saved.tsc_khz) / 1_000_000) as u64);
            vcpu.restore_now(state)?;
            // As after a pause.
            let _ = vcpu.fd().kvmclock_ctrl();
        }
        self.vm.fd().set_pit2(&saved.timer).to("restore the interval timer")?;
        self.vm.restore(&saved.chips, true)?;
        self.bus.uart.lock().restore(&saved.uart)?;
        self.bus.keyboard.lock().state = saved.keyboard;
        for (device, state) in self.bus.devices.iter().zip(&saved.devices) {
            device.mmio.lock().restore(state)?;
        }
        renew_generation(self.memory.ram())?;
        Ok(self.vm.irq(GENERATION_IRQ).raise()?)
    }
}

pub(super) fn renew_generation(ram: &Ram) -> Result<(), Fault> {
    let mut id = [0; 16];
    host::random(&mut id)?;
    Ok(ram.write_slice(&id, GuestAddress(GENERATION_ID))?)
}

fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &[u8] = include_bytes!("../../fixtures/v1/vm.snapshot");

    fn read(bytes: &[u8]) -> Result<Snapshot, Failure> {
        Snapshot::read(blob::seal("snapshot", bytes).unwrap())
    }

    #[test]
    fn more_vcpus_than_a_vm_can_have_are_refused_as_they_are_read() {
        let mut saved = read(STORED).unwrap();
        let another = || read(STORED).unwrap().vcpus.remove(0);
        saved.vcpus.resize_with(MAX_CPUS.into(), another);
        assert!(read(&saved.to_file().unwrap()).is_ok());
        saved.vcpus.push(another());
        assert!(matches!(
            read(&saved.to_file().unwrap()),
            Err(Failure::State(StateError::Malformed))
        ));
    }
}
