//! The character devices in `/dev`.

use alloc::rc::Rc;

use super::File;
use crate::entropy::Entropy;
use crate::fs::{Device, Metadata};
use crate::transfer::{Sink, Source};
use crate::{Errno, Result};

pub struct DeviceFile {
    pub device: Device,
    pub metadata: Metadata,
    pub entropy: Rc<Entropy>,
}

impl File for DeviceFile {
    fn read(&self, to: &mut dyn Sink) -> Result<()> {
        match self.device {
            Device::Random | Device::Urandom => self.entropy.pour(to),
            Device::Zero | Device::Full => {
                let zeros = [0; 1024];
                while to.room() > 0 {
                    to.put(&zeros[..to.room().min(zeros.len())])?;
                }
                Ok(())
            }
            Device::Null => Ok(()),
        }
    }

    fn write(&self, from: &mut dyn Source) -> Result<()> {
        if self.device == Device::Full {
            return Err(Errno::ENOSPC);
        }
        from.skip(from.left());
        Ok(())
    }

    fn metadata(&self) -> Metadata {
        self.metadata
    }
}
