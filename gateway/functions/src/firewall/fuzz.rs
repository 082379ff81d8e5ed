use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use quickmatch_byway::{Protocol, Verdict};

use super::{Rule, decide};
use crate::flows::Key;

/// A rule has one meaning when it is written out in full, and matches up to its edges and no further.
pub fn firewall_rule(bytes: &[u8]) -> Option<()> {
    let rule: Rule = str::from_utf8(bytes).ok()?.parse().ok()?;
    assert_eq!(write(&rule).parse().as_ref(), Ok(&rule));
    let (protocol, clients) = (rule.protocol.unwrap_or(Protocol::Tcp), rule.clients);
    let (first, last) = rule.ports.clone().into_inner();
    let allowing = [Rule { verdict: Verdict::Pass, ..rule }];
    let matches = |client: IpAddr, port: u16| {
        let (client, service) = ((client, 9).into(), ([10, 0, 0, 5], port).into());
        decide(&allowing, Key { protocol, client, service }) == Verdict::Pass
    };
    let range = clients.unwrap_or_default();
    assert!(matches(range.network(), first) && matches(range.broadcast(), last));
    let beyond = [first.checked_sub(1), last.checked_add(1)];
    assert!(!beyond.into_iter().flatten().any(|port| matches(range.network(), port)));
    let next = match range.broadcast() {
        IpAddr::V4(ip) => ip.to_bits().checked_add(1).map(|it| Ipv4Addr::from(it).into()),
        IpAddr::V6(ip) => ip.to_bits().checked_add(1).map(|it| Ipv6Addr::from(it).into()),
    };
    assert!(next.is_none_or(|next| !matches(next, first)));
    Some(())
}

/// Each form.
pub fn firewall_rule_samples() -> Vec<Vec<u8>> {
    let rules =
        ["allow=all", "deny=10.0.0.7", "allow=udp:10.0.0.0/8:53", "deny=tcp:[fd00::/8]:8-90"];
    rules.map(Into::into).into()
}

fn write(Rule { verdict, protocol, clients, ports }: &Rule) -> String {
    let action = if *verdict == Verdict::Pass { "allow" } else { "deny" };
    let protocol = protocol.map_or("", |it| if it == Protocol::Tcp { "tcp:" } else { "udp:" });
    let clients = clients.map_or("all".into(), |it| match it.addr() {
        IpAddr::V4(_) => it.to_string(),
        IpAddr::V6(_) => format!("[{it}]"),
    });
    match ports.clone().into_inner() {
        (0, _) => format!("{action}={protocol}{clients}"),
        (first, last) => format!("{action}={protocol}{clients}:{first}-{last}"),
    }
}
