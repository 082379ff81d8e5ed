//! Two network namespaces with no way out: the node's, and one outside it for the load.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsRawFd;
use std::process::{self, Command};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};

use crate::host::{find, output};

/// The node's own, on a link with no XDP program, which would slow the kernel's traffic.
pub const KERNEL_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 77, 0, 1));

/// No interface has it. The packet path answers for it on [`PACKET_INTERFACE`].
pub const PACKET_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 77, 1, 1));
pub const PACKET_INTERFACE: &str = "packets";

const KERNEL_INTERFACE: &str = "kernel";

/// Each veth pair, whose ends have one name, and the address of its outer end.
const PAIRS: [(&str, &str); 2] =
    [(KERNEL_INTERFACE, "10.77.0.2/24"), (PACKET_INTERFACE, "10.77.1.2/24")];

/// Nothing names the namespaces, so they end with this process, and their links and rules with them.
pub struct Links {
    node: File,
    outside: File,
}

impl Links {
    /// This thread stays in the node's namespace, as do the threads and processes that it then starts.
    pub fn make() -> Result<Self> {
        let links = Self { outside: enter_new()?, node: enter_new()? };
        let outside = format!("/proc/{}/fd/{}", process::id(), links.outside.as_raw_fd());
        for (name, address) in PAIRS {
            run("ip", &format!("link add {name} type veth peer name {name} netns {outside}"))?;
            run("ip", &format!("link set {name} up"))?;
            links.outside(|| {
                run("ip", &format!("address add {address} dev {name}"))?;
                run("ip", &format!("link set {name} up"))
            })?;
        }
        run("ip", &format!("address add {KERNEL_ADDRESS}/24 dev {KERNEL_INTERFACE}"))?;
        run("ip", "link set lo up")?;
        // A veth leaves checksums unfinished, and XDP is not told so. On a wire they are whole.
        links.outside(|| run("ethtool", &format!("--offload {PACKET_INTERFACE} tx off")))?;
        Ok(links)
    }

    /// Does `work` in the load's namespace, where its sockets then stay.
    pub fn outside<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        setns(&self.outside, CloneFlags::CLONE_NEWNET)?;
        let outcome = work();
        setns(&self.node, CloneFlags::CLONE_NEWNET)?;
        outcome
    }
}

fn enter_new() -> Result<File> {
    unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
    Ok(File::open("/proc/thread-self/ns/net")?)
}

fn run(program: &str, words: &str) -> Result<()> {
    output(Command::new(find(program)?).args(words.split(' '))).map(drop)
}
