//! HTTP, and the metadata service's stack. Frames stay in memory.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smoltcp::wire::{IpProtocol, Ipv4Packet, TcpPacket};

use super::{padded, step, steps};
use crate::http::{Parsed, parse};
use crate::mmds::{Mmds, Stack, Version};

const MAX_BODY: usize = 100;

const SERVICE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const GUEST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const SECRET: &str = "Never without a token";

/// Kinds of step: an IP packet, an ARP packet, a segment that fits its connection, and seconds that pass.
const IP: u8 = 0;
const ARP: u8 = 1;
const SEGMENT: u8 = 2;
const WAIT: u8 = 3;

const FIN: u8 = 1;
const SYN: u8 = 2;
const ACK: u8 = 16;

/// A stream of requests. It gives the same ones, within the limits, however it is cut up.
pub fn http(bytes: &[u8]) -> Option<()> {
    let requests = |piece: usize| {
        let (mut unread, mut seen) = (Vec::new(), Vec::new());
        for piece in bytes.chunks(piece) {
            unread.extend(piece);
            loop {
                match parse(&mut unread, MAX_BODY) {
                    Ok(Parsed::Whole(it)) => {
                        let len = it.header("content-length").map_or(0, |it| it.parse().unwrap());
                        assert!(it.body.len() == len && len <= MAX_BODY);
                        assert!(!it.path.is_empty() && !it.path.contains(['\r', '\n', ' ']));
                        seen.push((it.method, it.path, it.body, it.is_last));
                    }
                    Ok(Parsed::Partial { .. }) => break,
                    Err(_) => return (seen, None),
                }
            }
            assert!(unread.len() < (8 << 10) + MAX_BODY);
        }
        (seen, Some(unread))
    };
    let whole = requests(usize::MAX);
    assert_eq!(whole, requests(1 + bytes.len() / 16));
    let (seen, unread) = whole;
    (!seen.is_empty() && unread?.is_empty()).then_some(())
}

/// Inputs for [`http`].
pub fn http_samples() -> Vec<Vec<u8>> {
    let put = "PUT /mmds HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n{}";
    let get = "GET http://vm/version HTTP/1.0\r\nConnection: close\r\nTransfer-Encoding: identity\r\n\r\n";
    vec![put.into(), [put, get].concat().into()]
}

/// Steps of a guest's traffic to a service that demands tokens. It answers with a bounded number of
/// sound frames from its own address, and never with its document.
pub fn mmds(bytes: &[u8]) -> Option<()> {
    let mut service = Mmds::new(100).unwrap();
    service.version = Version::V2;
    service.put(serde_json::json!({ "a": SECRET })).unwrap();
    let mut stack = Stack::new(Arc::new(service.into()), SERVICE);
    // For each of the guest's ports, its next sequence number and the service's.
    let mut numbers = BTreeMap::<u16, (u32, u32)>::new();
    let mut is_answered = false;
    for (kind, body) in steps(bytes) {
        let [port, flags] = padded(body);
        match kind % 4 {
            IP => offer(&mut stack, [8, 0], summed(body.into())),
            ARP => offer(&mut stack, [8, 6], body.into()),
            SEGMENT => {
                let (data, next) =
                    (body.get(2..).unwrap_or_default(), numbers.entry(port.into()).or_default());
                offer(&mut stack, [8, 0], segment(port, *next, flags, data));
                next.0 += data.len() as u32 + u32::from(flags & (SYN | FIN) != 0);
            }
            _ => _ = stack.poll(Instant::now() + Duration::from_secs(port.into())),
        }
        for (count, frame) in (1..).zip(std::iter::from_fn(|| stack.next_frame())) {
            assert!(count <= 64 && frame.len() <= 1514);
            assert!(!frame.windows(SECRET.len()).any(|it| it == SECRET.as_bytes()));
            if frame[12..14] == [8, 6] {
                assert_eq!((frame.len(), &frame[28..32]), (42, &SERVICE.octets()[..]));
                is_answered = true;
                continue;
            }
            let ip = Ipv4Packet::new_checked(&frame[14..]).unwrap();
            assert!(ip.verify_checksum() && ip.src_addr() == SERVICE);
            if ip.next_header() == IpProtocol::Tcp {
                let tcp = TcpPacket::new_checked(ip.payload()).unwrap();
                assert!(tcp.verify_checksum(&SERVICE.into(), &ip.dst_addr().into()));
                let next = (tcp.seq_number() + tcp.segment_len()).0.cast_unsigned();
                numbers.entry(tcp.dst_port()).or_default().1 = next;
                is_answered |= !tcp.payload().is_empty();
            }
        }
    }
    is_answered.then_some(())
}

/// Inputs for [`mmds`].
pub fn mmds_samples() -> Vec<Vec<u8>> {
    let send = |flags, data: &str| step(SEGMENT, &[&[9, flags], data.as_bytes()].concat());
    let ask = |request| {
        [send(SYN, ""), send(ACK, request), step(WAIT, &[1]), send(ACK | FIN, "")].concat()
    };
    let who = [&[0, 1, 8, 0, 6, 4, 0, 1][..], &[2; 6], &GUEST.octets(), &[0; 6], &SERVICE.octets()];
    vec![
        [step(ARP, &who.concat()), step(IP, &segment(9, (0, 0), SYN, b""))].concat(),
        ask("GET /a HTTP/1.1\r\nX-metadata-token: 1-0\r\n\r\n"),
        ask("PUT /latest/api/token HTTP/1.1\r\nX-metadata-token-ttl-seconds: 60\r\n\r\n"),
    ]
}

/// Gives it a frame, if a network card would.
fn offer(stack: &mut Stack, kind: [u8; 2], packet: Vec<u8>) {
    let frame = [&[2; 12][..], &kind, &packet].concat();
    if frame.first_chunk().is_some_and(|start| stack.wants(start)) {
        stack.take(&frame);
    }
}

fn summed(mut packet: Vec<u8>) -> Vec<u8> {
    if let Ok(mut ip) = Ipv4Packet::new_checked(&mut packet) {
        ip.fill_checksum();
    }
    packet
}

fn segment(port: u8, (ours, theirs): (u32, u32), flags: u8, data: &[u8]) -> Vec<u8> {
    let ip = [0x4500_0028 + data.len() as u32, 0, 0x4006_0000, GUEST.into(), SERVICE.into()];
    let tcp = [u32::from(port) << 16 | 80, ours, theirs, 0x5000_ffff | u32::from(flags) << 16, 0];
    summed(
        [[ip, tcp].as_flattened().iter().flat_map(|it| it.to_be_bytes()).collect(), data.to_vec()]
            .concat(),
    )
}
