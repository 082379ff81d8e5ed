//! The flags of `quickmatch vm create`. What they leave out, the server chooses.

use serde_json::{Map, Value, json};

use crate::request::{given, variable};

#[derive(clap::Args)]
pub struct Options {
    /// Linux's RAM, or what a program may use [default: 512]
    #[arg(long, value_name = "MIB")]
    memory: Option<u32>,
    /// Delete it after this long
    #[arg(long, value_name = "SECONDS")]
    ttl: Option<u32>,
    #[command(flatten)]
    linux: Linux,
    #[command(flatten)]
    unikernel: Unikernel,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Linux")]
#[group(conflicts_with = "Unikernel")]
struct Linux {
    /// An ELF or a bzImage
    #[arg(long, value_name = "UPLOAD")]
    kernel: Option<String>,
    /// An initial RAM disk
    #[arg(long, value_name = "UPLOAD", requires = "kernel")]
    initrd: Option<String>,
    /// A raw image, as /dev/vda; the VM writes to a layer of its own
    #[arg(long, value_name = "UPLOAD", requires = "kernel")]
    disk: Option<String>,
    /// The kernel's command line [default: console=ttyS0 reboot=k panic=1]
    #[arg(long, value_name = "TEXT", requires = "kernel")]
    cmdline: Option<String>,
    /// How many CPUs [default: 1]
    #[arg(long, value_name = "N", requires = "kernel")]
    vcpus: Option<u8>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Unikernel")]
struct Unikernel {
    /// The root file system [default: the host's Python]
    #[arg(long, value_name = "NAME")]
    runtime: Option<String>,
    /// A zip, as /var/task
    #[arg(long, value_name = "UPLOAD")]
    code: Option<String>,
    /// An environment variable; repeat it for more
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, Value)>,
    /// A path in the guest, or a name on its PATH, and then the arguments
    #[arg(value_name = "PROGRAM", required_unless_present = "kernel", trailing_var_arg = true)]
    command: Vec<String>,
}

impl Options {
    pub fn request(self) -> Value {
        let Linux { kernel, initrd, disk, cmdline, vcpus } = self.linux;
        let Unikernel { runtime, code, env, command } = self.unikernel;
        let (kind, boot) = match kernel {
            Some(kernel) => (
                "linux",
                json!({"kernel": kernel, "initrd": initrd, "disk": disk, "cmdline": cmdline, "vcpus": vcpus}),
            ),
            None => (
                "unikernel",
                json!({"command": command, "runtime": runtime, "code": code, "env": Map::from_iter(env)}),
            ),
        };
        given(json!({kind: given(boot), "memory_mib": self.memory, "ttl_seconds": self.ttl}))
    }
}
