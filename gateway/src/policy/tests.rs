//! These only judge addresses. None opens a socket.

use ipnet::Ipv4Net;
use proptest::prelude::*;

use super::*;

const CLOSED: [&str; 12] = [
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "168.63.129.16/32",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "224.0.0.0/4",
    "240.0.0.0/4",
];

fn policy(rules: &[&str], function: Option<&str>) -> Arc<Policy> {
    let rules = rules.iter().map(|rule| rule.parse().unwrap()).collect();
    Egress { rules, resolver: Some(at("10.9.9.9:5353")), is_sealed: false }.policy(function)
}

fn at(address: &str) -> SocketAddr {
    address.parse().unwrap()
}

fn judge(policy: &Policy, to: impl Into<SocketAddr>) -> Result<SocketAddr, Denial> {
    policy.route_given(to.into(), |ip| Ok(ip == IpAddr::from([203, 0, 113, 1]))).unwrap()
}

#[test]
fn each_closed_range_ends_exactly_where_it_should() {
    let (policy, ranges) = (policy(&[], None), CLOSED.map(|it| it.parse::<Ipv4Net>().unwrap()));
    for range in ranges {
        let (first, last) = (range.network().to_bits(), range.broadcast().to_bits());
        for ip in [first.wrapping_sub(1), first, last, last.wrapping_add(1)].map(Ipv4Addr::from) {
            let is_closed = ranges.iter().any(|range| range.contains(&ip));
            assert_eq!(judge(&policy, (ip, 80)).is_err(), is_closed, "{ip}");
        }
    }
}

#[test]
fn sealing_closes_all_but_the_rules_to_a_policy_that_is_in_use() {
    let (egress, resolver) = (SharedEgress::default(), Some(at("10.9.9.9:53")));
    let policy = egress.policy(Some("f"));
    let open = || ["198.51.100.1:80", "198.51.100.2:80"].map(|to| judge(&policy, at(to)).is_ok());
    assert_eq!(open(), [true, true]);
    egress.set(Egress {
        rules: vec!["f=198.51.100.2".parse().unwrap()],
        resolver,
        is_sealed: true,
    });
    assert_eq!(open(), [false, true]);
    assert!(judge(&policy, RESOLVER).is_err());
    egress.set(Egress { rules: vec!["169.254.100.5".parse().unwrap()], resolver, is_sealed: true });
    assert_eq!(judge(&policy, RESOLVER).ok(), resolver);
}

#[test]
fn only_global_ipv6_is_open() {
    let is_open = |ip: &str| judge(&policy(&[], None), (ip.parse::<IpAddr>().unwrap(), 80)).is_ok();
    for ip in ["::", "::1", "::a00:1", "64:ff9b::a00:1", "2002:a00:1::", "fd00::1", "fe80::1"] {
        assert!(!is_open(ip), "{ip}");
    }
    assert!(is_open("2001:db8::1"));
}

#[test]
fn the_hosts_addresses_are_closed_and_so_is_all_else_if_they_are_unknown() {
    let policy = policy(&[], None);
    assert_eq!(judge(&policy, at("203.0.113.1:80")).unwrap_err().why, OWN);
    assert!(judge(&policy, at("203.0.113.2:80")).is_ok());
    assert!(policy.route_given(at("203.0.113.2:80"), |_| Err(io::Error::other("no"))).is_err());
}

#[test]
fn a_rule_opens_only_its_range_and_ports_to_its_function() {
    let rules = ["10.1.0.0/16:80-81", "mine=10.2.0.1", "0.0.0.0/8"];
    for (function, to, is_open) in [
        (None, "10.1.255.255:81", true),
        (Some("other"), "10.1.0.0:80", true),
        (None, "10.1.0.0:82", false),
        (None, "10.0.255.255:80", false),
        (Some("mine"), "10.2.0.1:9", true),
        (Some("mine2"), "10.2.0.1:9", false),
        (None, "10.2.0.1:9", false),
        // It would reach loopback, which no rule here opens.
        (None, "0.0.0.0:80", false),
    ] {
        assert_eq!(judge(&policy(&rules, function), at(to)).is_ok(), is_open, "{function:?} {to}");
    }
}

#[test]
fn the_resolver_is_reached_only_by_its_alias() {
    let policy = policy(&[], None);
    assert_eq!(judge(&policy, RESOLVER), Ok(at("10.9.9.9:5353")));
    assert!(judge(&policy, (*RESOLVER.ip(), 54)).is_err());
    assert!(judge(&policy, at("10.9.9.9:5353")).is_err());
}

#[test]
fn the_default_resolver_is_the_first_usable_one_in_the_file() {
    let file = "#nameserver 10.0.0.1\nnameserver x\nnameserver\t10.0.0.2 # a\nnameserver 10.0.0.3";
    assert_eq!([name_server(file), name_server("")], [at("10.0.0.2:53"), at("127.0.0.1:53")]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_mapped_address_is_judged_and_reached_as_ipv4(ip: [u8; 4], port in 1..=u16::MAX) {
        let (policy, ip) = (policy(&["10.0.0.0/8:1-30000"], None), Ipv4Addr::from(ip));
        prop_assert_eq!(judge(&policy, (ip.to_ipv6_mapped(), port)), judge(&policy, (ip, port)));
    }

    #[test]
    fn the_rule_that_a_denial_names_opens_that_port_and_no_other(
        ip in prop_oneof![
            any::<[u8; 4]>().prop_map(IpAddr::from),
            any::<[u8; 16]>().prop_map(IpAddr::from),
        ],
        port in 1..u16::MAX,
        function in prop::option::of("[a-z_-]{1,64}"),
    ) {
        let function = function.as_deref();
        if let Err(denial) = judge(&policy(&[], function), (ip, port)) {
            let mended = policy(&[&denial.remedy()], function);
            prop_assert_eq!(judge(&mended, (ip, port)), Ok(denial.to));
            prop_assert!(judge(&mended, (ip, port + 1)).is_err());
        }
    }
}
