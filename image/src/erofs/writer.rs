//! Lays a [`Tree`] out and streams it, in one pass and with no seeking.

use std::io::{self, BufWriter, Read, Write};

use zerocopy::{FromZeros, IntoBytes};

use super::format::{
    BLOCK_SIZE, Dirent, EXTENDED_FLAT_PLAIN, FileType, Inode, MAGIC, NID_UNIT, SUPERBLOCK_OFFSET,
    Superblock,
};
use super::places::{HUGE_PAGE, places};
use super::tree::{Content, NodeId, ROOT, Tree};

const BLOCK: u64 = BLOCK_SIZE as u64;
const INODES_OFFSET: usize = SUPERBLOCK_OFFSET + size_of::<Superblock>();

impl<F> Tree<F> {
    /// Writes the image to `out`. `fill` must write each file's bytes, exactly as many as its size.
    pub fn write<E: From<io::Error>>(
        &self,
        out: impl Write,
        mut fill: impl FnMut(&F, &mut dyn Write) -> Result<(), E>,
    ) -> Result<(), E> {
        let layout = Layout::of(self);
        let (superblock, inodes) = layout.metadata()?;

        let mut out = Counted { out: BufWriter::with_capacity(256 << 10, out), written: 0 };
        out.write_all(&[0; SUPERBLOCK_OFFSET])?;
        out.write_all(superblock.as_bytes())?;
        out.write_all(inodes.as_bytes())?;
        let mut files = Vec::from_iter(layout.order.iter().zip(&inodes));
        files.sort_by_key(|(_, inode)| inode.first_block.get());
        for (&id, inode) in files {
            out.pad_to(u64::from(inode.first_block.get()) * BLOCK)?;
            let start = out.written;
            match &self.nodes[id].content {
                Content::Directory(_) => out.write_all(&layout.directory(id))?,
                Content::Symlink(target) => out.write_all(target)?,
                Content::File { source, .. } => fill(source, &mut out)?,
            }
            if out.written - start != inode.size.get() {
                return Err(io::Error::other("a file changed size while it was read").into());
            }
        }
        // A pmem device is a whole number of huge pages.
        out.pad_to(out.written.next_multiple_of(HUGE_PAGE))?;
        Ok(out.flush()?)
    }
}

/// The order of a tree's inodes, which most of their data follows.
struct Layout<'a, F> {
    tree: &'a Tree<F>,
    order: Vec<NodeId>,
    /// Indexed by [`NodeId`].
    nids: Vec<u64>,
    /// How many names each node has, likewise.
    names: Vec<u32>,
}

impl<'a, F> Layout<'a, F> {
    fn of(tree: &'a Tree<F>) -> Self {
        let mut order = vec![ROOT];
        let (mut visited, mut names) = (0, vec![0; tree.nodes.len()]);
        while let Some(&id) = order.get(visited) {
            if let Content::Directory(children) = &tree.nodes[id].content {
                for &child in children.values() {
                    names[child] += 1;
                    if names[child] == 1 {
                        order.push(child);
                    }
                }
            }
            visited += 1;
        }
        // Directories go first, so that path look-ups touch few and neighbouring pages.
        order.sort_by_key(|&id| tree.nodes[id].content.file_type() != FileType::Directory);

        let mut nids = vec![0; tree.nodes.len()];
        for (index, &id) in order.iter().enumerate() {
            nids[id] = ((INODES_OFFSET + index * size_of::<Inode>()) / NID_UNIT) as u64;
        }
        Self { tree, order, nids, names }
    }

    fn metadata(&self) -> io::Result<(Superblock, Vec<Inode>)> {
        let count = self.order.len();
        let (mut inodes, mut files) = (Vec::with_capacity(count), Vec::with_capacity(count));
        for (&id, number) in self.order.iter().zip(1..) {
            let node = &self.tree.nodes[id];
            let (size, links) = match &node.content {
                Content::Directory(_) => {
                    let entries = self.entries(id);
                    let links = entries.iter().filter(|e| self.type_of(e.1) == FileType::Directory);
                    (self.directory(id).len() as u64, links.count() as u32)
                }
                Content::Symlink(target) => (target.len() as u64, self.names[id]),
                Content::File { size, .. } => (*size, self.names[id]),
            };
            files.push((size, node.attributes.anchor.or((size >= HUGE_PAGE).then_some(0))));
            inodes.push(Inode {
                format: EXTENDED_FLAT_PLAIN.into(),
                mode: (self.type_of(id).mode_bits() | node.attributes.permissions).into(),
                size: size.into(),
                number: number.into(),
                mtime: node.attributes.mtime.into(),
                links: links.into(),
                ..Inode::new_zeroed()
            });
        }
        let block = |offset: u64| {
            u32::try_from(offset.div_ceil(BLOCK)).or(Err(io::ErrorKind::FileTooLarge))
        };
        let mut end = (INODES_OFFSET + count * size_of::<Inode>()) as u64;
        for (inode, place) in inodes.iter_mut().zip(places(&files, end)).filter(|it| it.0.size != 0)
        {
            inode.first_block = block(place)?.into();
            end = end.max(place + inode.size.get());
        }
        let superblock = Superblock {
            magic: MAGIC.into(),
            block_size_bits: BLOCK_SIZE.ilog2() as u8,
            root_nid: (self.nids[ROOT] as u16).into(),
            inodes: (count as u64).into(),
            blocks: block(end)?.into(),
            ..Superblock::new_zeroed()
        };
        Ok((superblock, inodes))
    }

    fn type_of(&self, id: NodeId) -> FileType {
        self.tree.nodes[id].content.file_type()
    }

    /// A directory's entries. Readers search them by bisection, so `.` and `..` are sorted too.
    fn entries(&self, id: NodeId) -> Vec<(&'a [u8], NodeId)> {
        let node = &self.tree.nodes[id];
        let mut entries = vec![(&b"."[..], id), (b"..", node.parent)];
        if let Content::Directory(children) = &node.content {
            entries.extend(children.iter().map(|(name, &child)| (name.as_slice(), child)));
        }
        entries.sort();
        entries
    }

    /// A directory's data: whole blocks, but for the last.
    fn directory(&self, id: NodeId) -> Vec<u8> {
        let entries = self.entries(id);
        let mut rest = entries.as_slice();
        let mut data = Vec::new();
        while !rest.is_empty() {
            let mut used = 0;
            let fitting = rest.iter().take_while(|(name, _)| {
                used += size_of::<Dirent>() + name.len();
                used <= BLOCK_SIZE
            });
            let block;
            (block, rest) = rest.split_at(fitting.count());

            data.resize(data.len().next_multiple_of(BLOCK_SIZE), 0);
            let mut name_offset = block.len() * size_of::<Dirent>();
            for &(name, child) in block {
                let dirent = Dirent {
                    nid: self.nids[child].into(),
                    name_offset: (name_offset as u16).into(),
                    file_type: self.type_of(child),
                    reserved: 0,
                };
                data.extend(dirent.as_bytes());
                name_offset += name.len();
            }
            data.extend(block.iter().flat_map(|&(name, _)| name));
        }
        data
    }
}

struct Counted<W> {
    out: W,
    written: u64,
}

impl<W: Write> Counted<W> {
    fn pad_to(&mut self, offset: u64) -> io::Result<()> {
        let padding = offset.saturating_sub(self.written);
        io::copy(&mut io::repeat(0).take(padding), self).map(drop)
    }
}

impl<W: Write> Write for Counted<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.out.write(bytes).inspect(|&count| self.written += count as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
