//! A virtio block device. Data moves straight between the guest's buffers and the file.

mod disk;

use std::io;

use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

pub use self::disk::Disk;
use super::buffers::Buffers;
use super::{Device, Identity, QUEUE_SIZE, Queues};
use crate::devices::{Counts, Fault, Limiter, Limits};

const REQUESTS: usize = 0;
const SECTOR: u64 = 512;
const HEADER: usize = 16;

const COUNTS: &[&str] =
    &["read_bytes", "read_count", "write_bytes", "write_count", "flush_count", "execute_fails"];

#[derive(Default)]
pub struct BlockOptions {
    /// What the guest reads as its serial number.
    pub id: String,
    pub read_only: bool,
    /// Whether the guest can ask for its writes to be synced.
    pub flushes: bool,
    pub limits: Option<Limits>,
}

pub struct Block {
    pub disk: Disk,
    pub limiter: Limiter,
    options: BlockOptions,
    counts: Counts,
}

impl Block {
    pub fn new(disk: Disk, options: BlockOptions) -> Self {
        Self { disk, limiter: Limiter::new(options.limits), options, counts: Counts::of(COUNTS) }
    }

    /// Gives how many bytes it wrote to `output`.
    fn execute(
        &mut self,
        kind: u32,
        sector: u64,
        input: &Buffers,
        output: &Buffers,
        writes_through: bool,
    ) -> io::Result<usize> {
        match kind {
            VIRTIO_BLK_T_IN => {
                self.disk.read(self.locate(sector, output)?, output)?;
                self.counts.add("read_count", 1);
                self.counts.add("read_bytes", output.len());
                Ok(output.len())
            }
            VIRTIO_BLK_T_OUT if self.options.read_only => {
                Err(io::ErrorKind::ReadOnlyFilesystem.into())
            }
            VIRTIO_BLK_T_OUT => {
                self.disk.write(self.locate(sector, input)?, input)?;
                if writes_through {
                    self.disk.sync()?;
                }
                self.counts.add("write_count", 1);
                self.counts.add("write_bytes", input.len());
                Ok(0)
            }
            VIRTIO_BLK_T_FLUSH => {
                self.counts.add("flush_count", 1);
                self.disk.sync().and(Ok(0))
            }
            VIRTIO_BLK_T_GET_ID => {
                let mut id = self.options.id.clone().into_bytes();
                id.resize(VIRTIO_BLK_ID_BYTES as usize, 0);
                Ok(output.copy_from(&id))
            }
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// The offset of `data`, which must be whole sectors of the disk.
    fn locate(&self, sector: u64, data: &Buffers) -> io::Result<u64> {
        let (len, sectors) = (data.len() as u64, self.disk.len() / SECTOR);
        let fits = len.is_multiple_of(SECTOR) && sector.saturating_add(len / SECTOR) <= sectors;
        if fits { Ok(sector * SECTOR) } else { Err(io::ErrorKind::InvalidInput.into()) }
    }
}

impl Device for Block {
    fn identity(&self) -> Identity {
        let mut features =
            vec![VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC, VIRTIO_BLK_F_SEG_MAX];
        features.extend(self.options.read_only.then_some(VIRTIO_BLK_F_RO));
        features.extend(self.options.flushes.then_some(VIRTIO_BLK_F_FLUSH));
        Identity { id: VIRTIO_ID_BLOCK, queues: 1, features }
    }

    fn config(&self) -> Vec<u8> {
        // A request also has a header and a status.
        let most_pieces = u32::from(QUEUE_SIZE) - 2;
        [&(self.disk.len() / SECTOR).to_le_bytes()[..], &[0; 4], &most_pieces.to_le_bytes()]
            .concat()
    }

    fn process(&mut self, queues: &mut Queues<'_>, _: Option<usize>) -> Result<(), Fault> {
        // A driver that declines to flush takes each write for stable once it has ended.
        let writes_through = self.options.flushes && !queues.has(VIRTIO_BLK_F_FLUSH);
        while let Some(chain) = queues.pop_within(REQUESTS, &mut self.limiter)? {
            let (Some(header), Some(room)) =
                (chain.readable.first::<HEADER>(), chain.writable.len().checked_sub(1))
            else {
                return Err(Fault::Buffer("a disk"));
            };
            let header = u128::from_le_bytes(header);
            let (input, output) =
                (chain.readable.part(HEADER, usize::MAX), chain.writable.part(0, room));
            self.limiter.spend(input.len() + room);
            let (kind, sector) = (header as u32, (header >> 64) as u64);
            let (status, written) =
                match self.execute(kind, sector, &input, &output, writes_through) {
                    Ok(written) => (VIRTIO_BLK_S_OK, written),
                    Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                        (VIRTIO_BLK_S_UNSUPP, 0)
                    }
                    Err(_) => {
                        self.counts.add("execute_fails", 1);
                        (VIRTIO_BLK_S_IOERR, 0)
                    }
                };
            chain.writable.part(room, 1).copy_from(&[status as u8]);
            // The length counts from the first byte, so the status is in it only if all before is.
            queues.finish(REQUESTS, chain.head, written + usize::from(written == room))?;
        }
        Ok(())
    }

    // Every request ends in the turn that takes it.
    fn reset(&mut self) {}

    fn counts(&mut self) -> &mut Counts {
        &mut self.counts
    }
}
