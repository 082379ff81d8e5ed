//! What callers ask for, and the limits on it.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::Deserialize;
use utoipa::ToSchema;

use super::Label;
use crate::error::ApiError;

pub(super) const MEMORY_MIB: RangeInclusive<u32> = 128..=10_240;
pub(super) const VCPUS: RangeInclusive<u8> = 1..=32;
const CLONES: RangeInclusive<u32> = 1..=100;
const TTL_SECONDS: RangeInclusive<u32> = 1..=365 * 24 * 3600;

/// The VMM adds to it, and Linux takes 2,048 bytes in all.
const MAX_CMDLINE: usize = 1536;

/// A VM to boot. Give either `linux` or `unikernel`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct VmRequest {
    linux: Option<Linux>,
    unikernel: Option<Unikernel>,
    /// Linux's RAM, or what a unikernel's program may use.
    #[serde(default = "default_memory")]
    #[schema(minimum = 128, maximum = 10_240, default = 512)]
    memory_mib: u32,
    /// It is deleted this long after it starts. By default it stays.
    #[schema(minimum = 1, maximum = 31_536_000)]
    ttl_seconds: Option<u32>,
}

/// A kernel, and the uploads that go with it.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Linux {
    /// An ELF or a bzImage.
    pub kernel: Label,
    pub initrd: Option<Label>,
    /// A raw image, which becomes `/dev/vda` and the root. The upload is never written.
    pub disk: Option<Label>,
    /// The kernel's command line.
    #[serde(default = "default_cmdline")]
    #[schema(max_length = 1536, default = default_cmdline)]
    pub cmdline: String,
    #[serde(default = "one")]
    #[schema(minimum = 1, maximum = 32, default = 1)]
    pub vcpus: u8,
}

/// A program on a runtime's image.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Unikernel {
    /// A path in the guest, or a name on its `PATH`, and then the arguments.
    #[schema(min_items = 1)]
    pub command: Vec<String>,
    /// By default, the host's Python.
    pub runtime: Option<String>,
    /// An uploaded zip, whose files are in `/var/task`, where the program then starts.
    pub code: Option<Label>,
    /// Environment variables, beside the runtime's.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
}

/// Clones to start.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CloneRequest {
    #[serde(default = "one")]
    #[schema(minimum = 1, maximum = 100, default = 1)]
    count: u32,
    /// Each is deleted this long after it starts. By default they stay.
    #[schema(minimum = 1, maximum = 31_536_000)]
    ttl_seconds: Option<u32>,
}

/// A template to make.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SnapshotRequest {
    pub name: Label,
}

/// What to boot, within every limit.
pub enum Boot {
    Linux(Linux, u32),
    Unikernel(Unikernel, u32),
}

impl VmRequest {
    /// Also returns the time to live.
    pub(super) fn check(self) -> Result<(Boot, Option<Duration>), ApiError> {
        let memory_mib = within("memory_mib", self.memory_mib, MEMORY_MIB)?;
        let boot = match (self.linux, self.unikernel) {
            (Some(linux), None) => Boot::Linux(linux.check()?, memory_mib),
            (None, Some(program)) => Boot::Unikernel(program.check()?, memory_mib),
            _ => return Err(ApiError::invalid("Give either linux or unikernel")),
        };
        Ok((boot, ttl(self.ttl_seconds)?))
    }
}

impl Linux {
    fn check(self) -> Result<Self, ApiError> {
        within("vcpus", self.vcpus, VCPUS)?;
        within("The length of cmdline", self.cmdline.len(), 0..=MAX_CMDLINE)?;
        if !self.cmdline.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            return Err(ApiError::invalid("cmdline must be printable ASCII"));
        }
        Ok(self)
    }
}

impl Unikernel {
    fn check(self) -> Result<Self, ApiError> {
        if self.command.first().is_none_or(String::is_empty) {
            return Err(ApiError::invalid("command must name a program"));
        }
        if self.env.keys().any(|name| name.is_empty() || name.contains('=')) {
            return Err(ApiError::invalid("A name in env must not be empty, or hold '='"));
        }
        let mut texts = self.command.iter().chain(self.env.keys()).chain(self.env.values());
        if texts.any(|text| text.contains('\0')) {
            return Err(ApiError::invalid("command and env must not hold NUL"));
        }
        Ok(self)
    }
}

impl CloneRequest {
    /// How many, and their time to live.
    pub(super) fn check(self) -> Result<(u32, Option<Duration>), ApiError> {
        Ok((within("count", self.count, CLONES)?, ttl(self.ttl_seconds)?))
    }
}

fn ttl(seconds: Option<u32>) -> Result<Option<Duration>, ApiError> {
    let seconds = seconds.map(|seconds| within("ttl_seconds", seconds, TTL_SECONDS)).transpose()?;
    Ok(seconds.map(|seconds| Duration::from_secs(seconds.into())))
}

pub fn within<T: PartialOrd + Display>(
    what: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<T, ApiError> {
    if range.contains(&value) {
        return Ok(value);
    }
    Err(ApiError::invalid(format!(
        "{what} must be from {} to {}, not {value}",
        range.start(),
        range.end()
    )))
}

fn default_memory() -> u32 {
    512
}

fn default_cmdline() -> String {
    "console=ttyS0 reboot=k panic=1".into()
}

fn one<T: From<u8>>() -> T {
    1.into()
}
