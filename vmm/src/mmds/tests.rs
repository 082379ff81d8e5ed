use std::net::Ipv4Addr;
use std::sync::Arc;

use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::http::{Parsed, parse};

const ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);

fn service() -> Mmds {
    let mut mmds = Mmds::new(100).unwrap();
    mmds.put(json!({ "a": { "b": "text", "c": { "d": 1 } } })).unwrap();
    mmds
}

fn ask(mmds: &Mmds, line: &str, headers: &str) -> (u16, String) {
    let mut bytes = format!("{line} HTTP/1.1\r\n{headers}\r\n\r\n").into_bytes();
    let Ok(Parsed::Whole(request)) = parse(&mut bytes, 0) else { panic!("{line}") };
    let response = mmds.answer(&request, Instant::now());
    (response.status, response.body)
}

#[test]
fn a_guest_reads_lists_and_text_or_json() {
    let mmds = service();
    assert_eq!(ask(&mmds, "GET //a/", ""), (200, "b\nc/".into()));
    assert_eq!(ask(&mmds, "GET /a/b", ""), (200, "text".into()));
    assert_eq!(ask(&mmds, "GET /a/c", "Accept: application/json"), (200, r#"{"d":1}"#.into()));
    let statuses = ["GET /a/c/d", "GET /x", "POST /a", "PUT /a"].map(|it| ask(&mmds, it, "").0);
    assert_eq!(statuses, [501, 404, 405, 404]);
}

#[test]
fn version_2_needs_a_token_which_no_proxy_can_get() {
    let mmds = Mmds { version: Version::V2, ..service() };
    let grant = |headers| ask(&mmds, "PUT /latest/api/token", headers);
    let (_, token) = grant("X-metadata-token-ttl-seconds: 60");
    let read = |token| ask(&mmds, "GET /a/b", &format!("X-aws-ec2-metadata-token: {token}")).0;
    assert_eq!([read(&*token), read("forged"), ask(&mmds, "GET /a/b", "").0], [200, 401, 401]);
    let life = "X-metadata-token-ttl-seconds:";
    for headers in
        [format!("{life} 0"), format!("{life} 21601"), format!("{life} 9\r\nX-Forwarded-For: a")]
    {
        assert_eq!(ask(&mmds, "PUT /latest/api/token", &headers).0, 400);
    }
}

#[test]
fn a_patch_merges_and_one_that_would_overfill_changes_nothing() {
    let mut mmds = service();
    mmds.patch(json!({ "a": { "c": null, "e": [1] } })).unwrap();
    assert!(matches!(mmds.patch(json!({ "f": "x".repeat(80) })), Err(Refused::TooLarge(100))));
    assert_eq!(mmds.get(), json!({ "a": { "b": "text", "e": [1] } }));
}

/// A TCP segment for port 80, whose header is `head` from its sequence number on.
fn segment(port: u8, head: &[u8; 16], data: &[u8]) -> Vec<u8> {
    let len = (40 + data.len() as u16).to_be_bytes();
    let mut ip =
        [&[0x45, 0][..], &len, &[0, 0, 0, 0, 64, 6, 0, 0, 10, 0, 0, 2], &ADDRESS.octets()].concat();
    smoltcp::wire::Ipv4Packet::new_unchecked(&mut ip).fill_checksum();
    [&[2; 12][..], &[8, 0], &ip, &[1, port, 0, 80], head, data].concat()
}

fn head(sequence: u32, acknowledged: u32, flags: u8) -> [u8; 16] {
    let words = [sequence, acknowledged, 5 << 28 | u32::from(flags) << 16 | 0xffff, 0];
    words.map(u32::to_be_bytes).concat().try_into().unwrap()
}

proptest! {
    #![proptest_config(crate::tests::seeded(64))]

    #[test]
    fn hostile_segments_leave_the_service_answering(
        noise in prop::collection::vec((1..20_u8, any::<[u8; 16]>(), 0..32_u8, prop::collection::vec(any::<u8>(), 0..60)), 0..100),
    ) {
        const SYN: u8 = 2;
        const ACK: u8 = 16;
        let mut stack = Stack::new(Arc::new(service().into()), ADDRESS);
        let mut exchange = |frame: Vec<u8>| {
            stack.take(&frame);
            Vec::from_iter(std::iter::from_fn(|| stack.next_frame()))
        };
        for (port, wild, flags, data) in noise {
            prop_assert!(exchange(segment(port, &wild, &data)).len() <= 64);
            exchange(segment(port, &head(0, 0, flags), &data));
        }
        let ours = |frame: &&Vec<u8>| frame[36..38] == [1, 0];
        let answers = exchange(segment(0, &head(0, 0, SYN), b""));
        let theirs = u32::from_be_bytes(answers.iter().find(ours).unwrap()[38..42].try_into().unwrap());
        let answers = exchange(segment(0, &head(1, theirs.wrapping_add(1), ACK), b"GET /a/b HTTP/1.1\r\n\r\n"));
        prop_assert!(answers.iter().filter(ours).any(|frame| frame.ends_with(b"\r\n\r\ntext")));
    }
}
