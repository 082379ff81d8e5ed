//! Opening files.

use alloc::rc::{Rc, Weak};

use linux_raw_sys::general::*;

use super::descriptors::only;
use super::paths::{CWD, follow_unless};
use super::{Call, Stop};
use crate::file::{DeviceFile, Fd, NamedPipe, NodeFile, OpenFile};
use crate::fs::{Body, Generated, Kind, Metadata, NAME_MAX, Node, Place};
use crate::task::Progress;
use crate::{Errno, Result};

pub(super) fn open(c: &Call, at: Fd, path: usize, flags: u32, mode: u32) -> Result<Fd, Stop> {
    let has = |bits| flags & bits == bits;
    // Before anything is made or truncated.
    c.process.files.lowest_free(0)?;
    let exclusive = has(O_CREAT | O_EXCL);
    let entry = c.entry((at, path), follow_unless(has(O_NOFOLLOW) || exclusive))?;
    let place = match &entry.found {
        Some(directory) if has(O_TMPFILE) => {
            return Ok(open_unnamed(
                c,
                directory,
                b"#",
                flags & !O_DIRECTORY,
                c.permissions(mode),
            )?);
        }
        Some(place) if !exclusive => place.clone(),
        None if has(O_CREAT) && c.path(path)?.ends_with(b"/") => return Err(Errno::EISDIR.into()),
        _ if has(O_CREAT) => {
            let place = c.create(&entry, c.empty_file(), c.permissions(mode))?;
            return Ok(c.install(NodeFile::new(place), flags)?);
        }
        _ => return Err(Errno::ENOENT.into()),
    };
    check_open(&place.node, flags)?;

    let metadata = place.node.metadata();
    let body = place.node.writable().ok().map(|inode| &inode.body);
    Ok(match (body, place.node.generated()) {
        _ if has(O_PATH) => c.install(NodeFile::new(place), flags),
        (_, Some(Generated::Open(_, handle))) => {
            let open = handle.downcast_ref().and_then(Weak::<OpenFile>::upgrade);
            c.process.files.add(open.ok_or(Errno::ENOENT)?, has(O_CLOEXEC))
        }
        (Some(&Body::Device(device)), _) => {
            c.install(DeviceFile { device, metadata, entropy: c.kernel.entropy.clone() }, flags)
        }
        (Some(Body::Pipe(pipe)), _) => return open_pipe(c, pipe, metadata, flags),
        (Some(Body::Socket), _) => Err(Errno::ENXIO),
        (Some(Body::File(_)), _) if has(O_TRUNC) => {
            place.resize(0).and_then(|()| c.install(NodeFile::new(place), flags))
        }
        _ => c.install(NodeFile::new(place), flags),
    }?)
}

fn check_open(node: &Node, flags: u32) -> Result<()> {
    let (has, metadata) = (|bits| flags & bits == bits, node.metadata());
    let reads = if flags & O_ACCMODE == O_WRONLY { 0 } else { R_OK };
    let writes = flags & O_ACCMODE != O_RDONLY || has(O_TRUNC);
    match (metadata.kind, node) {
        (kind, _) if has(O_DIRECTORY) && kind != Kind::Directory => Err(Errno::ENOTDIR),
        _ if has(O_PATH) => Ok(()),
        (Kind::Symlink, _) => Err(Errno::ELOOP),
        (Kind::Directory, _) if writes || has(O_CREAT) => Err(Errno::EISDIR),
        (_, Node::Image(_)) if writes => Err(Errno::EROFS),
        (_, Node::Image(_)) => Ok(()),
        _ if metadata.allows(reads | if writes { W_OK } else { 0 }) => Ok(()),
        _ => Err(Errno::EACCES),
    }
}

/// Waits, unless told not to, until the other end is open too.
fn open_pipe(c: &Call, pipe: &NamedPipe, metadata: Metadata, flags: u32) -> Result<Fd, Stop> {
    let wanted = [flags & O_ACCMODE != O_WRONLY, flags & O_ACCMODE != O_RDONLY];
    let side = usize::from(wanted[1]);
    pipe.waiting[side].update(|count| count.saturating_sub(c.resumed.into()));
    // A partner that came while this call slept may already have gone again.
    let was_joined = c.resumed && pipe.waiters.changes() != c.progress.get().done as u64;
    if wanted != [true; 2] && !pipe.users()[1 - side] && !was_joined {
        if flags & O_NONBLOCK == 0 {
            let stop = c.block();
            pipe.waiting[side].update(|count| count + usize::from(matches!(stop, Stop::Blocked)));
            c.progress.set(Progress { done: pipe.waiters.changes() as usize, deadline: None });
            pipe.waiters.subscribe(&c.thread.waker);
            return Err(stop);
        } else if wanted[1] {
            return Err(Errno::ENXIO.into());
        }
    }
    Ok(c.install(pipe.open(wanted, metadata), flags)?)
}

fn open_unnamed(
    c: &Call,
    directory: &Rc<Place>,
    label: &[u8],
    flags: u32,
    permissions: u32,
) -> Result<Fd> {
    let inode = directory.node.writable()?.sibling(c.empty_file(), permissions);
    c.install(NodeFile::new(directory.child(label, Node::Memory(inode))?), flags)
}

pub(super) fn open_memory(c: &Call, name: usize, flags: u32) -> Result<Fd> {
    let label =
        [b"memfd:", &c.space.read_string(name, NAME_MAX).or(Err(Errno::EINVAL))?[..]].concat();
    let flags = if only(flags, MFD_CLOEXEC | MFD_ALLOW_SEALING)? & MFD_CLOEXEC == 0 {
        0
    } else {
        O_CLOEXEC
    };
    open_unnamed(c, &c.resolve(CWD, b"/dev", 0)?, &label, flags | O_RDWR, 0o777)
}
