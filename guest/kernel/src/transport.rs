//! The library's virtio-mmio transport, with two steps that virtio 1.2, section 3.1.1, adds.
//!
//! The library sets ACKNOWLEDGE and DRIVER in one write, which Firecracker refuses. And it does not
//! check that the device has accepted its features.

use virtio_drivers::transport::mmio::MmioTransport;
use virtio_drivers::transport::{DeviceStatus, DeviceType, InterruptStatus, Transport};
use virtio_drivers::{PhysAddr, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub struct Stepwise(pub MmioTransport<'static>);

macro_rules! forward {
    ($($name:ident(&$($mut:ident)?; $($argument:ident: $kind:ty),*) $(-> $result:ty)?;)*) => {$(
        fn $name(&$($mut)? self, $($argument: $kind),*) $(-> $result)? {
            self.0.$name($($argument),*)
        }
    )*};
}

impl Transport for Stepwise {
    fn set_status(&mut self, status: DeviceStatus) {
        if status == DeviceStatus::ACKNOWLEDGE | DeviceStatus::DRIVER {
            self.0.set_status(DeviceStatus::ACKNOWLEDGE);
        }
        self.0.set_status(status);
        let features = DeviceStatus::FEATURES_OK;
        if status & (features | DeviceStatus::DRIVER_OK) == features {
            assert!(self.0.get_status().contains(features), "a device refused its features");
        }
    }

    forward! {
        device_type(&;) -> DeviceType;
        read_device_features(&mut;) -> u64;
        write_driver_features(&mut; features: u64);
        max_queue_size(&mut; queue: u16) -> u32;
        notify(&mut; queue: u16);
        get_status(&;) -> DeviceStatus;
        set_guest_page_size(&mut; size: u32);
        requires_legacy_layout(&;) -> bool;
        queue_set(&mut; queue: u16, size: u32, table: PhysAddr, driver: PhysAddr, device: PhysAddr);
        queue_unset(&mut; queue: u16);
        queue_used(&mut; queue: u16) -> bool;
        ack_interrupt(&mut;) -> InterruptStatus;
        read_config_generation(&;) -> u32;
    }

    fn read_config_space<T: FromBytes + IntoBytes>(&self, offset: usize) -> Result<T> {
        self.0.read_config_space(offset)
    }

    fn write_config_space<T: IntoBytes + Immutable>(&mut self, offset: usize, value: T) -> Result {
        self.0.write_config_space(offset, value)
    }
}
