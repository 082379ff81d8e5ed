//! Where a guest may connect.

#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};
use std::pin::Pin;
use std::sync::Arc;
use std::{fmt, fs, io};

use if_addrs::{IfAddr, Interface, get_if_addrs};
use parking_lot::RwLock;
use quickmatch_abi::flow::RESOLVER;
use tokio::io::DuplexStream;

use crate::Rule;

/// The operator's choices, for a domain's guests.
#[derive(Clone, Debug, Default)]
pub struct Egress {
    /// What is open although it would be closed by default.
    pub rules: Vec<Rule>,
    /// The name server. By default it is the first in the host's `resolv.conf` at the time.
    pub resolver: Option<SocketAddr>,
    /// Whether public addresses and the name server are closed by default too.
    pub is_sealed: bool,
}

impl Egress {
    /// The policy for `function`, or for a program that is not one.
    pub fn policy(&self, function: Option<&str>) -> Arc<Policy> {
        SharedEgress(Arc::new(self.clone().into())).policy(function).into()
    }
}

/// An [`Egress`] that may change. Each new flow is judged by it as it is then.
#[derive(Clone, Debug, Default)]
pub struct SharedEgress(Arc<RwLock<Egress>>);

impl SharedEgress {
    /// Replaces it, for all its policies.
    pub fn set(&self, egress: Egress) {
        *self.0.write() = egress;
    }

    /// The policy for `function`, or for a program that is not one.
    pub fn policy(&self, function: Option<&str>) -> Policy {
        Policy { function: function.map(Into::into), egress: self.clone(), services: Vec::new() }
    }
}

/// Something that the host itself answers, with no socket.
pub trait Service: fmt::Debug + Send + Sync {
    /// Serves one connection. The future is dropped when the guest closes that.
    fn serve(self: Arc<Self>, stream: DuplexStream) -> Pin<Box<dyn Future<Output = ()> + Send>>;
}

/// Where one function may connect.
#[derive(Clone, Debug)]
pub struct Policy {
    function: Option<String>,
    egress: SharedEgress,
    services: Vec<(SocketAddr, Arc<dyn Service>)>,
}

/// A flow that was not allowed. It displays as one short line, with no text of the guest's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Denial {
    function: Option<String>,
    pub(crate) to: SocketAddr,
    why: &'static str,
}

impl Denial {
    /// The narrowest rule that would allow it.
    fn remedy(&self) -> String {
        match &self.function {
            Some(function) => format!("{function}={}", self.to),
            None => self.to.to_string(),
        }
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { to, why, .. }, remedy) = (self, self.remedy());
        write!(f, "denied a connection to {to}, which is {why}. To open it, add --allow {remedy}")
    }
}

impl Policy {
    /// Has `service` answer TCP at `address`.
    pub fn with_service(mut self, address: SocketAddrV4, service: Arc<dyn Service>) -> Self {
        self.services.push((address.into(), service));
        self
    }

    pub(crate) fn service(&self, wanted: SocketAddr) -> Option<Arc<dyn Service>> {
        let wanted = SocketAddr::new(wanted.ip().to_canonical(), wanted.port());
        self.services.iter().find(|it| it.0 == wanted).map(|it| it.1.clone())
    }

    /// Whether the host may connect to `to` on its guest's behalf.
    pub fn allows(&self, to: SocketAddr) -> bool {
        matches!(self.route(to), Ok(Ok(judged)) if judged.ip() == to.ip().to_canonical())
    }

    /// The address to connect to when a guest asks for `wanted`. It is the one that was judged.
    pub(crate) fn route(&self, wanted: SocketAddr) -> io::Result<Result<SocketAddr, Denial>> {
        self.route_given(wanted, |ip| Ok(get_if_addrs()?.iter().any(|it| answers_to(it, ip))))
    }

    fn route_given(
        &self,
        wanted: SocketAddr,
        is_own: impl FnOnce(IpAddr) -> io::Result<bool>,
    ) -> io::Result<Result<SocketAddr, Denial>> {
        let to = SocketAddr::new(reached(wanted.ip()), wanted.port());
        let Egress { rules, resolver, is_sealed } = &*self.egress.0.read();
        let opens = |rule: &Rule| rule.applies_to(self.function.as_deref()) && rule.opens(to);
        let is_opened = rules.iter().any(opens);
        if to == RESOLVER.into() && (is_opened || !is_sealed) {
            return Ok(Ok(resolver.unwrap_or_else(|| {
                name_server(&fs::read_to_string("/etc/resolv.conf").unwrap_or_default())
            })));
        }
        if to.port() == 0 {
            return Err(rustix::io::Errno::CONNREFUSED.into());
        }
        if is_opened {
            return Ok(Ok(to));
        }
        let why = match closed(to.ip()) {
            _ if *is_sealed => "closed to a sealed account",
            Some(why) => why,
            None if is_own(to.ip())? => OWN,
            None => return Ok(Ok(to)),
        };
        Ok(Err(Denial { function: self.function.clone(), to, why }))
    }
}

const OWN: &str = "the host's own";

/// Linux makes the whole of an IPv4 range local when it is given to the loopback interface.
fn answers_to(interface: &Interface, ip: IpAddr) -> bool {
    match (&interface.addr, ip) {
        (IfAddr::V4(own), IpAddr::V4(ip)) if interface.name.split(':').next() == Some("lo") => {
            own.ip & own.netmask == ip & own.netmask
        }
        _ => interface.ip() == ip,
    }
}

/// Where Linux really takes a connection to `ip`.
fn reached(ip: IpAddr) -> IpAddr {
    match ip.to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    }
}

/// Why `ip` is closed on every host, if it is.
fn closed(ip: IpAddr) -> Option<&'static str> {
    Some(match ip {
        IpAddr::V4(ip) => match ip.octets() {
            [0 | 127, ..] => OWN,
            [10, ..] | [172, 16..=31, ..] | [192, 168, ..] => "private",
            [100, 64..=127, ..] => "shared",
            [169, 254, ..] => "link-local",
            // Azure keeps a machine's settings and secrets at this public address.
            [168, 63, 129, 16] => "a cloud's metadata service",
            [224..=239, ..] => "multicast",
            [255, 255, 255, 255] => "broadcast",
            [192, 0, 0, _] | [198, 18..=19, ..] | [240..=255, ..] => "reserved",
            _ => return None,
        },
        IpAddr::V6(Ipv6Addr::LOCALHOST) => OWN,
        IpAddr::V6(ip) => match ip.segments() {
            // Teredo and 6to4 lead to an IPv4 address, which could be any.
            [0x2001, 0, ..] | [0x2002, ..] => "a tunnel",
            [0x2000..=0x3fff, ..] => return None,
            [0xfc00..=0xfdff, ..] => "private",
            [0xfe80..=0xfebf, ..] => "link-local",
            [0xff00..=0xffff, ..] => "multicast",
            _ => "reserved",
        },
    })
}

/// As for the C library, a file that names no server means the host itself.
fn name_server(resolv_conf: &str) -> SocketAddr {
    let mut named = resolv_conf.lines().filter_map(|line| {
        line.strip_prefix("nameserver")?.split_whitespace().next()?.parse::<IpAddr>().ok()
    });
    SocketAddr::new(named.next().unwrap_or(Ipv4Addr::LOCALHOST.into()), RESOLVER.port())
}
