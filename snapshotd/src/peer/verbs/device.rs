//! Finding the device and the port that face a peer.

use std::net::IpAddr;
use std::sync::Arc;
use std::{io, slice};

use quickmatch_mmtemplate::PAGE_SIZE;

use super::sys::*;
use super::{IN_FLIGHT, Owned, outcome};
use crate::BATCH;

/// The most addresses that a device may have. The library lists none of one that has more.
const MAX_GIDS: usize = 1024;

/// A device's port.
#[derive(Clone, Copy)]
pub struct Port {
    /// Counted from 1.
    pub number: u8,
    /// Its address on InfiniBand.
    pub lid: u16,
    /// As the library codes it.
    pub mtu: u32,
    /// The global address to send from, and its place among the port's.
    pub gid: ibv_gid,
    pub gid_index: u8,
    pub is_roce: bool,
    /// Whether its packets must bear global addresses on InfiniBand too, as a virtual function's do.
    pub needs_gid: bool,
}

/// As much as a device allows of what is wanted of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// The READs that may be posted on a queue pair.
    pub posted: usize,
    /// Those that it may have in flight, and those that it may be answering.
    pub asked: u8,
    pub answered: u8,
    /// The pages in one piece of pinned memory.
    pub pinned_pages: usize,
}

impl Capacity {
    pub(super) fn of(device: &ibv_device_attr) -> Self {
        let reads = |most: i32| most.clamp(0, IN_FLIGHT.into()) as u8;
        Self {
            posted: device.max_qp_wr.min(device.max_cqe).clamp(1, BATCH as i32) as usize,
            asked: reads(device.max_qp_init_rd_atom),
            answered: reads(device.max_qp_rd_atom),
            pinned_pages: (device.max_mr_size / PAGE_SIZE as u64) as usize,
        }
    }
}

/// A protection domain: a queue pair reaches only the memory that is in the same one.
pub struct Protection {
    domain: Owned<ibv_pd>,
    context: Owned<ibv_context>,
    pub(super) verbs: &'static Verbs,
    pub(super) port: Port,
    pub(super) capacity: Capacity,
}

impl Protection {
    /// A new one, on the RoCE port that has this host's `address`, or else on the first active
    /// InfiniBand port.
    pub fn open(address: IpAddr) -> io::Result<Arc<Self>> {
        let verbs = Verbs::get()?;
        let mut contexts = open_devices(verbs)?;
        let mut ports = Vec::new();
        for (at, context) in contexts.iter().enumerate() {
            ports.extend(facing(verbs, context, address).map(|port| (at, port)));
        }
        let best = ports.into_iter().min_by_key(|(_, port)| !port.is_roce);
        let (at, port) = best
            .ok_or_else(|| unsupported(format!("no active RDMA port has the address {address}")))?;
        let context = contexts.swap_remove(at);
        let mut device = ibv_device_attr::default();
        // SAFETY: the context is open, and `device` has the size of what the library fills.
        let status = unsafe { (verbs.ibv_query_device)(context.raw(), &mut device) };
        outcome("look at a device", status)?;
        // SAFETY: the context is open, and is dropped after the domain.
        let domain = unsafe {
            let made = (verbs.ibv_alloc_pd)(context.raw());
            Owned::new(made, verbs.ibv_dealloc_pd, "make a protection domain")?
        };
        Ok(Arc::new(Self { domain, context, verbs, port, capacity: Capacity::of(&device) }))
    }

    /// The most pages that can be exposed in one piece.
    pub fn max_pages(&self) -> usize {
        self.capacity.pinned_pages
    }

    pub(super) fn raw(&self) -> *mut ibv_pd {
        self.domain.raw()
    }

    pub(super) fn context(&self) -> *mut ibv_context {
        self.context.raw()
    }
}

/// Fails unless this host has the library and a device.
pub fn check() -> io::Result<()> {
    open_devices(Verbs::get()?).map(drop)
}

/// An address as RoCE v2 writes it.
pub fn gid(address: IpAddr) -> ibv_gid {
    let address = match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    };
    ibv_gid { raw: address.octets() }
}

/// Every device that can be opened, of which there is at least one.
fn open_devices(verbs: &Verbs) -> io::Result<Vec<Owned<ibv_context>>> {
    let (mut count, mut opened) = (0, Vec::new());
    let mut complaint = unsupported("this host has no RDMA device".into());
    // SAFETY: the list has `count` devices, and an open device outlives it.
    unsafe {
        let list = (verbs.ibv_get_device_list)(&mut count);
        if list.is_null() {
            return Err(complaint);
        }
        for &device in slice::from_raw_parts(list, count as usize) {
            let made = (verbs.ibv_open_device)(device);
            match Owned::new(made, verbs.ibv_close_device, "open a device") {
                Ok(context) => opened.push(context),
                Err(error) => complaint = error,
            }
        }
        (verbs.ibv_free_device_list)(list);
    }
    if opened.is_empty() { Err(complaint) } else { Ok(opened) }
}

/// A device's active ports that either have `address` or are on InfiniBand.
fn facing(
    verbs: &Verbs,
    context: &Owned<ibv_context>,
    address: IpAddr,
) -> impl Iterator<Item = Port> {
    let (mut gids, size) = (vec![ibv_gid_entry::default(); MAX_GIDS], size_of::<ibv_gid_entry>());
    // SAFETY: the context is open, and there is room for as many entries as are asked for.
    let count = unsafe {
        (verbs._ibv_query_gid_table)(context.raw(), gids.as_mut_ptr(), MAX_GIDS, 0, size)
    };
    gids.truncate(count.try_into().unwrap_or(0));
    gids.into_iter().filter_map(move |entry| {
        let is_roce = match entry.gid_type {
            IBV_GID_TYPE_ROCE_V2 if entry.gid.raw == gid(address).raw => true,
            IBV_GID_TYPE_IB => false,
            _ => return None,
        };
        let (number, mut port) = (entry.port_num.try_into().ok()?, ibv_port_attr::default());
        // SAFETY: the context is open, and `port` is as large as any that the library fills.
        let status = unsafe { (verbs.ibv_query_port)(context.raw(), number, &mut port) };
        outcome("look at a port", status).ok()?;
        let is_usable = port.state == IBV_PORT_ACTIVE && (is_roce || port.lid != 0);
        is_usable.then_some(Port {
            number,
            lid: port.lid,
            mtu: port.active_mtu,
            gid: entry.gid,
            gid_index: entry.gid_index.try_into().ok()?,
            is_roce,
            needs_gid: u32::from(port.flags) & IBV_QPF_GRH_REQUIRED != 0,
        })
    })
}

fn unsupported(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, why)
}
