use std::net::{Ipv4Addr, SocketAddr};

use Protocol::{Tcp, Udp};
use proptest::prelude::*;

use super::*;

fn allows(rules: &str, protocol: Protocol, client: &str, port: u16) -> bool {
    let rules: Vec<Rule> = rules.split(' ').map(|rule| rule.parse().unwrap()).collect();
    let client = SocketAddr::new(client.parse().unwrap(), 5000);
    decide(&rules, Key { protocol, client, service: ([10, 0, 0, 5], port).into() }) == Verdict::Pass
}

#[test]
fn the_first_match_wins_and_the_rest_is_denied() {
    let rules =
        "deny=10.0.0.7 allow=10.0.0.0/8 deny=tcp:[fd00::/8]:80 allow=[::/0] allow=udp:all:53";
    for (protocol, client, port, allowed) in [
        (Tcp, "10.0.0.7", 80, false),
        (Udp, "10.0.0.7", 53, false),
        (Tcp, "10.0.0.8", 80, true),
        (Tcp, "fd00::1", 80, false),
        (Udp, "fd00::1", 80, true),
        (Tcp, "fd00::1", 81, true),
        (Udp, "192.0.2.1", 53, true),
        (Tcp, "192.0.2.1", 53, false),
    ] {
        assert_eq!(allows(rules, protocol, client, port), allowed, "{client} to {port}");
    }
    assert!(allows("allow=all", Tcp, "::1", 1) && allows("allow=all", Udp, "1.1.1.1", 1));
}

#[test]
fn a_doubtful_rule_is_refused() {
    let rules = "all allow= allow=tcp allow=icmp:all allow=10.0.0.1/8 allow=10.0.0.0/33 \
        allow=fd00::1:80 allow=[10.0.0.1] allow=[::1 allow=all: allow=all:0 allow=all:9-8 \
        deny=[::ffff:10.0.0.1]";
    for rule in rules.split(' ') {
        assert!(rule.parse::<Rule>().is_err(), "{rule}");
    }
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn a_rule_matches_its_prefix_and_its_ports(
        (address, bits, flipped) in (any::<u32>(), 1..=32u32, 0..32u32),
        (first, more, port) in (1..20u16, 0..20u16, 1..40u16),
    ) {
        let network = Ipv4Addr::from(address & u32::MAX << (32 - bits));
        let rule = format!("allow={network}/{bits}:{first}-{}", first + more);
        let client = Ipv4Addr::from(address ^ 1 << (31 - flipped)).to_string();
        let expected = flipped >= bits && first <= port && port <= first + more;
        prop_assert_eq!(allows(&rule, Tcp, &client, port), expected);
    }
}
