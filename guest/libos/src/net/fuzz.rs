use super::{Address, Family, netlink};

/// The kinds of message that end an answer.
const ERROR: u8 = 2;
const DONE: u8 = 3;

/// A request to the kernel. The answer is whole messages that repeat its number, and one last one.
pub fn netlink(bytes: &[u8]) -> Option<()> {
    let Some(answer) = netlink::answer(bytes, 7) else {
        assert!(bytes.len() < 16);
        return None;
    };
    let mut rest = &answer[..];
    while let Some(&len) = rest.first_chunk() {
        let (message, after) = rest.split_at(u32::from_le_bytes(len) as usize);
        assert_eq!((&message[8..12], &message[12..16]), (&bytes[8..12], &[7, 0, 0, 0][..]));
        let is_last = matches!(message[4], ERROR | DONE);
        assert!(message.len().is_multiple_of(4) && is_last == after.is_empty());
        rest = after;
    }
    assert!(!answer.is_empty() && rest.is_empty());
    (answer[4] != ERROR).then_some(())
}

/// Requests for the links, for the addresses, and for the routes, which are refused.
pub fn netlink_samples() -> Vec<Vec<u8>> {
    let request = |kind: u32| [20, 0x301 << 16 | kind, 1, 0, 2].map(u32::to_le_bytes).concat();
    [18, 22, 26].map(request).into()
}

/// A `sockaddr`, given to a socket of each family. One that is taken is shown back as the same.
pub fn socket_address(bytes: &[u8]) -> Option<()> {
    let mut is_taken = false;
    for family in [Family::Inet, Family::Inet6, Family::Unix, Family::Netlink] {
        let Ok(address) = Address::parse(bytes, family) else { continue };
        let shown = address.to_bytes(family);
        assert!(shown.len() <= Address::MAX_LEN);
        // As on Linux, a path that fills `sun_path` is shown with a terminator beyond it.
        assert_eq!(Address::parse(&shown[..shown.len().min(110)], family), Ok(address));
        is_taken = true;
    }
    is_taken.then_some(())
}

/// One of each kind.
pub fn socket_address_samples() -> Vec<Vec<u8>> {
    let inet = |text: &str| Address::Inet(text.parse().unwrap());
    let unix = |name: &str| Address::Unix { name: name.into(), file: None }.to_bytes(Family::Unix);
    vec![
        inet("127.0.0.1:80").to_bytes(Family::Inet),
        inet("127.0.0.1:80").to_bytes(Family::Inet6),
        inet("[::1]:443").to_bytes(Family::Inet6),
        Address::Netlink(9).to_bytes(Family::Netlink),
        unix("/tmp/socket"),
        unix("\0abstract"),
    ]
}
