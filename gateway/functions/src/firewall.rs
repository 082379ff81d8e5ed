//! Passes or drops each packet from the network, by the first rule that it matches.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;
use quickmatch_byway::{Direction, Error, Protocol, Right, Verdict};

use crate::flows::Key;
use crate::{Failure, open};

#[cfg(feature = "fuzz")]
pub mod fuzz;
#[cfg(test)]
mod tests;

/// `ACTION=[PROTOCOL:]CLIENTS[:PORT[-PORT]]`. `None` matches all.
#[derive(Debug, PartialEq)]
struct Rule {
    verdict: Verdict,
    protocol: Option<Protocol>,
    clients: Option<IpNet>,
    ports: RangeInclusive<u16>,
}

pub fn run(arguments: &[&str]) -> Result<(), Failure> {
    let resets = arguments.contains(&"--reset");
    let rules = (arguments.iter().filter(|&&word| word != "--reset"))
        .map(|word| word.parse().map_err(|why| format!("{word}: {why}")))
        .collect::<Result<Vec<Rule>, _>>()?;
    if rules.is_empty() {
        return Err("expected at least one rule, such as allow=10.0.0.0/8".into());
    }
    let byway = open(&[Right::RxNet, Right::FilterVm])?;
    if resets {
        byway.rights().require(Right::TxNet)?;
    }
    Ok(byway.run(|packet, outbox| {
        let verdict = match packet.direction() {
            Direction::ToVm => decide(&rules, Key::of(packet)),
            Direction::ToNet => Verdict::Pass,
        };
        if resets && verdict == Verdict::Drop {
            match outbox.reset(packet) {
                // UDP and resets get no answer, and a flood need not.
                Ok(()) | Err(Error::Unsuitable | Error::Full) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(verdict)
    })?)
}

fn decide(rules: &[Rule], flow: Key) -> Verdict {
    let matches = |rule: &&Rule| {
        rule.protocol.is_none_or(|protocol| protocol == flow.protocol)
            && rule.clients.is_none_or(|clients| clients.contains(&flow.client.ip()))
            && rule.ports.contains(&flow.service.port())
    };
    rules.iter().find(matches).map_or(Verdict::Drop, |rule| rule.verdict)
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (verdict, text) = match text.split_once('=') {
            Some(("allow", rest)) => (Verdict::Pass, rest),
            Some(("deny", rest)) => (Verdict::Drop, rest),
            _ => return Err("expected allow= or deny=, then [tcp:|udp:]CLIENTS[:PORTS]".into()),
        };
        let (protocol, text) = match text.split_once(':') {
            Some(("tcp", rest)) => (Some(Protocol::Tcp), rest),
            Some(("udp", rest)) => (Some(Protocol::Udp), rest),
            _ => (None, text),
        };
        let (clients, ports) = match text.rsplit_once(':') {
            Some((clients, ports)) if !text.ends_with(']') => (clients, Some(ports)),
            _ => (text, None),
        };
        let clients = (clients != "all").then(|| network(clients)).transpose()?;
        let ports = (ports.map_or(Some(0..=u16::MAX), span))
            .ok_or("expected a port from 1 to 65535, or a span such as 8000-8099")?;
        Ok(Self { verdict, protocol, clients, ports })
    }
}

fn network(text: &str) -> Result<IpNet, String> {
    let bracketed = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let text = bracketed.unwrap_or(text);
    let network = (text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from)))
        .filter(|network: &IpNet| network.addr().is_ipv6() == bracketed.is_some())
        .ok_or("expected all, an address or a range, such as 10.0.0.7, 10.0.0.0/8 or [fd00::/8]")?;
    // No client has such an address, so a denial of one would deny nobody.
    if network.addr() != network.addr().to_canonical() {
        return Err("give an IPv4 address in its own form, such as 10.0.0.7".into());
    }
    // A slip here could allow far more than was meant.
    match network.trunc() {
        range if range == network => Ok(range),
        range => Err(format!("the address has bits beyond its prefix; its range is {range}")),
    }
}

fn span(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last) = (first.parse().ok()?, last.parse().ok()?);
    (0 < first && first <= last).then_some(first..=last)
}
