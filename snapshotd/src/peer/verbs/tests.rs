//! The settings for devices that no test has.

use std::net::Ipv4Addr;

use super::*;

fn capacity(reads: c_int, posted: c_int) -> Capacity {
    Capacity::of(&ibv_device_attr {
        max_mr_size: 1 << 20,
        max_qp_wr: posted,
        max_cqe: 4 * posted,
        max_qp_rd_atom: reads,
        max_qp_init_rd_atom: 2 * reads,
        ..Default::default()
    })
}

fn settings(is_roce: bool, ours: Endpoint, theirs: Endpoint) -> ibv_qp_attr {
    let Endpoint { lid, mtu, needs_gid, .. } = ours;
    let gid = ibv_gid { raw: ours.gid };
    let port = Port { number: 1, lid, mtu, gid, gid_index: 3, is_roce, needs_gid };
    connection(&port, &capacity(4, 64), &ours, &theirs, Ipv4Addr::LOCALHOST.into())
}

#[test]
fn no_more_is_asked_of_a_device_than_it_allows() {
    assert_eq!(capacity(4, 64), Capacity { posted: 64, asked: 8, answered: 4, pinned_pages: 256 });
    let Capacity { posted, asked, answered, .. } = capacity(256, 1 << 20);
    assert_eq!((posted, asked, answered), (BATCH, IN_FLIGHT, IN_FLIGHT));
}

#[test]
fn a_connection_keeps_within_the_lesser_of_its_ends() {
    let end = |answered, mtu| Endpoint { answered, mtu, ..Endpoint::default() };
    for (theirs, expected) in [(end(2, 5), (2, 4, 3)), (end(16, 2), (8, 4, 2))] {
        let made = settings(true, end(4, 3), theirs);
        assert_eq!((made.max_rd_atomic, made.max_dest_rd_atomic, made.path_mtu), expected);
    }
}

#[test]
fn packets_bear_global_addresses_on_roce_and_where_either_port_needs_them() {
    let end = |needs_gid| Endpoint { lid: 9, gid: [7; 16], needs_gid, ..Endpoint::default() };
    let path = |is_roce, ours, theirs| {
        let path = settings(is_roce, end(ours), end(theirs)).ah_attr;
        (path.dlid, (path.is_global == 1).then_some((path.grh.sgid_index, path.grh.dgid.raw)))
    };
    assert_eq!(path(false, false, false), (9, None));
    assert_eq!(path(false, true, false), (9, Some((3, [7; 16]))));
    assert_eq!(path(false, false, true), (9, Some((3, [7; 16]))));
    // Not the address that the peer claims.
    let connected_from = Ipv4Addr::LOCALHOST.to_ipv6_mapped().octets();
    assert_eq!(path(true, false, true), (0, Some((3, connected_from))));
}
