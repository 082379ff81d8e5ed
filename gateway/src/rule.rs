//! An operator's permission to reach some addresses.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;

/// `[FUNCTION=]ADDRESS[/BITS][:PORT[-PORT]]`. An IPv6 range goes in brackets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    function: Option<String>,
    range: IpNet,
    ports: RangeInclusive<u16>,
}

/// Why text is not a [`Rule`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RuleError {
    /// What comes before `=`.
    #[error("a function's name is 1 to 64 letters, digits, hyphens and underscores")]
    Function,
    /// The address or its prefix length.
    #[error("expected an address or a range, such as 10.0.0.7, 10.0.0.0/8 or [fd00::/8]")]
    Range,
    /// A slip here could open far more than was meant.
    #[error("the address has bits beyond its prefix; the range that holds it is {0}")]
    HostBits(IpNet),
    /// What comes after `:`.
    #[error("expected a port from 1 to 65535, or a span such as 8000-8099")]
    Ports,
}

impl Rule {
    pub(crate) fn applies_to(&self, function: Option<&str>) -> bool {
        self.function.is_none() || self.function.as_deref() == function
    }

    pub(crate) fn opens(&self, to: SocketAddr) -> bool {
        self.range.contains(&to.ip()) && self.ports.contains(&to.port())
    }
}

impl FromStr for Rule {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Self, RuleError> {
        let (function, text) = match text.split_once('=') {
            Some((function, rest)) => (Some(name(function)?), rest),
            None => (None, text),
        };
        let (addresses, rest) = match text.strip_prefix('[') {
            Some(text) => text.split_once(']').ok_or(RuleError::Range)?,
            None => text.split_at(text.find(':').unwrap_or(text.len())),
        };
        let range = addresses.parse().or_else(|_| addresses.parse::<IpAddr>().map(IpNet::from));
        let range = range.or(Err(RuleError::Range))?;
        // Destinations are judged in their IPv4 form, so a mapped rule would never match.
        if range.addr() != range.addr().to_canonical() {
            return Err(RuleError::Range);
        }
        if range != range.trunc() {
            return Err(RuleError::HostBits(range.trunc()));
        }
        Ok(Self { function, range, ports: ports(rest).ok_or(RuleError::Ports)? })
    }
}

fn name(text: &str) -> Result<String, RuleError> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    (is_plain && (1..=64).contains(&text.len())).then(|| text.into()).ok_or(RuleError::Function)
}

fn ports(text: &str) -> Option<RangeInclusive<u16>> {
    if text.is_empty() {
        return Some(1..=u16::MAX);
    }
    let text = text.strip_prefix(':')?;
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last) = (first.parse().ok()?, last.parse().ok()?);
    (1..=last).contains(&first).then_some(first..=last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bad_rule_is_refused_for_its_cause() {
        for (text, error) in [
            ("", RuleError::Range),
            ("db.example:5432", RuleError::Range),
            ("10.0.0.0/33", RuleError::Range),
            ("fd00::1", RuleError::Range),
            ("[::ffff:10.0.0.1]", RuleError::Range),
            ("10.0.0.7/8", RuleError::HostBits("10.0.0.0/8".parse().unwrap())),
            ("=10.0.0.7", RuleError::Function),
            ("a b=10.0.0.7", RuleError::Function),
            ("10.0.0.7:", RuleError::Ports),
            ("10.0.0.7:0", RuleError::Ports),
            ("10.0.0.7:9-8", RuleError::Ports),
            ("10.0.0.7:65536", RuleError::Ports),
            ("[fd00::1]80", RuleError::Ports),
        ] {
            assert_eq!(text.parse::<Rule>(), Err(error), "{text}");
        }
    }
}
