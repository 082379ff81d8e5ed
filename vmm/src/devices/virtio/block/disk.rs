//! What a block device reads and writes: one file, or layers over one that never changes.
//!
//! A layer's blocks lie at their own offsets, with holes between. A saved one goes on, from the end
//! of the disk's last block, with `QMDL`, a little-endian 32-bit version, and a bit for each block.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;

use crate::devices::virtio::buffers::Buffers;
use crate::host;

const BLOCK: u64 = 4096;
const MAGIC: [u8; 4] = *b"QMDL";
const VERSION: u32 = 1;

/// The largest disk with layers, each of which then has 8 MiB of bits.
const MAX_LAYERED: u64 = 256 << 30;

pub struct Disk {
    base: File,
    len: u64,
    /// The lowest first. Writes go to the last, or with none to the base.
    layers: Vec<Layer>,
}

struct Layer {
    file: File,
    held: Vec<u8>,
}

impl Layer {
    fn holds(&self, block: u64) -> bool {
        self.held[(block / 8) as usize] >> (block % 8) & 1 == 1
    }

    fn hold(&mut self, block: u64) {
        self.held[(block / 8) as usize] |= 1 << (block % 8);
    }
}

impl Disk {
    pub fn plain(base: File) -> io::Result<Self> {
        Ok(Self { len: host::length(&base)?, base, layers: Vec::new() })
    }

    /// `inherited` is a layer that [`Self::save`] wrote, and `own` an empty file.
    pub fn layered(base: File, inherited: Option<File>, own: File) -> io::Result<Self> {
        let mut disk = Self::plain(base)?;
        if disk.len > MAX_LAYERED {
            return Err(io::Error::other("it is over 256 GiB"));
        }
        if let Some(file) = inherited {
            disk.layers.push(disk.saved_layer(file)?);
        }
        disk.layers.push(disk.layer(own));
        Ok(disk)
    }

    fn layer(&self, file: File) -> Layer {
        Layer { file, held: vec![0; self.len.div_ceil(8 * BLOCK) as usize] }
    }

    fn saved_layer(&self, file: File) -> io::Result<Layer> {
        let damaged = || io::Error::other("its layer is damaged, or of another disk");
        let (mut header, mut layer) = ([[0; 4]; 2], self.layer(file));
        layer.file.read_exact_at(header.as_flattened_mut(), self.end()).map_err(|_| damaged())?;
        match (header[0], u32::from_le_bytes(header[1])) {
            (MAGIC, VERSION) => {}
            (MAGIC, other) => {
                let why =
                    format!("its layer has version {other}, and this VMM reads version {VERSION}");
                return Err(io::Error::other(why));
            }
            _ => return Err(damaged()),
        }
        let bits = self.end() + size_of_val(&header) as u64;
        layer.file.read_exact_at(&mut layer.held, bits).map_err(|_| damaged())?;
        Ok(layer)
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    fn end(&self) -> u64 {
        self.len.next_multiple_of(BLOCK)
    }

    /// The highest layer that holds `block`.
    fn holder(&self, block: u64) -> Option<usize> {
        self.layers.iter().rposition(|layer| layer.holds(block))
    }

    fn file(&self, layer: Option<usize>) -> &File {
        layer.map_or(&self.base, |index| &self.layers[index].file)
    }

    fn top(&self) -> Option<usize> {
        self.layers.len().checked_sub(1)
    }

    /// The bytes must lie within the disk.
    pub(super) fn read(&self, start: u64, into: &Buffers) -> io::Result<()> {
        let end = start + into.len() as u64;
        in_steps(start, into, |offset, rest| {
            let holder = self.holder(offset / BLOCK);
            let mut later = (offset / BLOCK + 1)..end.div_ceil(BLOCK);
            let stop =
                later.find(|&block| self.holder(block) != holder).map_or(end, |it| it * BLOCK);
            rest.part(0, (stop - offset) as usize).read_from(self.file(holder), Some(offset))
        })
    }

    /// The bytes must lie within the disk.
    pub(super) fn write(&mut self, start: u64, from: &Buffers) -> io::Result<()> {
        let (end, top) = (start + from.len() as u64, self.top());
        // A layer holds whole blocks, so it first takes those that the write only touches.
        for edge in [start, end].into_iter().filter(|edge| !edge.is_multiple_of(BLOCK)) {
            if self.holder(edge / BLOCK) != top {
                self.copy(edge / BLOCK, self.file(top))?;
            }
        }
        in_steps(start, from, |offset, rest| rest.write_to(self.file(top), Some(offset)))?;
        if let Some(own) = self.layers.last_mut() {
            (start / BLOCK..end.div_ceil(BLOCK)).for_each(|block| own.hold(block));
        }
        Ok(())
    }

    fn copy(&self, block: u64, to: &File) -> io::Result<()> {
        let bytes = &mut [0; BLOCK as usize][..BLOCK.min(self.len - block * BLOCK) as usize];
        self.file(self.holder(block)).read_exact_at(bytes, block * BLOCK)?;
        to.write_all_at(bytes, block * BLOCK)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file(self.top()).sync_data()
    }

    /// Writes all that differs from the base to an empty file, as one layer.
    pub fn save(&self, file: File) -> io::Result<()> {
        let mut merged = self.layer(file);
        for block in (0..self.end() / BLOCK).filter(|&block| self.holder(block).is_some()) {
            self.copy(block, &merged.file)?;
            merged.hold(block);
        }
        merged
            .file
            .write_all_at(&[&MAGIC[..], &VERSION.to_le_bytes(), &merged.held].concat(), self.end())
    }
}

/// Calls `step` with an offset and the buffers that are left, until it has moved them all.
fn in_steps(
    start: u64,
    buffers: &Buffers,
    step: impl Fn(u64, Buffers) -> io::Result<usize>,
) -> io::Result<()> {
    let (mut done, len) = (0, buffers.len());
    while done < len {
        match step(start + done as u64, buffers.part(done, len))? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            moved => done += moved,
        }
    }
    Ok(())
}
