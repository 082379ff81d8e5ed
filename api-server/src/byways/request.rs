//! A byway as its owner writes it, and the limits on that.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use ipnet::IpNet;
use quickmatch_byway::layout::right;
use quickmatch_gateway::packets::Terms;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::ApiError;
use crate::vms::{Label, within};

const MAX_PORTS: usize = 16;
const MAX_CHAIN: usize = 8;
const MAX_DESTINATIONS: usize = 16;
const MAX_ARGUMENTS: usize = 64 << 10;

/// It must fit in one message.
const MAX_ENVIRONMENT: usize = 2048;

/// Network functions, and the ports whose packets pass through them.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Byway {
    /// It may be left out where the route has it.
    pub name: Option<Label>,
    /// Each is an address of the packet path's, and a node port.
    #[schema(value_type = Vec<String>, min_items = 1, max_items = 16, example = json!(["10.0.0.5:30080"]))]
    pub ports: Vec<SocketAddr>,
    #[serde(default)]
    pub on_failure: OnFailure,
    /// In the order in which packets from the network meet them.
    #[schema(min_items = 1, max_items = 8)]
    pub functions: Vec<NetworkFunction>,
}

/// What becomes of a packet that a function should judge, and cannot.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnFailure {
    /// It is dropped.
    #[default]
    Closed,
    /// It goes on as it came.
    Open,
}

/// Give either `builtin` or `upload`.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NetworkFunction {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub builtin: Option<Builtin>,
    /// A statically linked program. Replacing or deleting the upload changes no byway.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upload: Option<Label>,
    #[serde(default)]
    pub arguments: Vec<String>,
    /// Unlike arguments, these are hidden from the host's other users.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// By default, those that a built-in function usually needs.
    pub rights: Option<Vec<Right>>,
    /// If there are any, `tx-net` reaches only these networks.
    #[serde(default)]
    #[schema(value_type = Vec<String>, max_items = 16, example = json!(["10.1.0.0/16"]))]
    pub tx_net_to: Vec<IpNet>,
    /// Of one core.
    #[serde(default = "usual::<25>")]
    #[schema(minimum = 1, maximum = 100, default = 25)]
    pub cpu_percent: u32,
    #[serde(default = "usual::<64>")]
    #[schema(minimum = 16, maximum = 1024, default = 64)]
    pub memory_mib: u32,
    /// How many of its own it may send.
    #[serde(default = "usual::<1000>")]
    #[schema(minimum = 1, maximum = 100_000, default = 1000)]
    pub packets_per_second: u32,
}

/// A network function that comes with Quickmatch.
#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Builtin {
    Firewall,
    Scanner,
    Cipher,
    Monitor,
    Pass,
}

/// `rx` names where a packet comes from, and the others where it is going.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
#[repr(u32)]
pub enum Right {
    RxNet = right::RX_NET,
    RxVm = right::RX_VM,
    TxVm = right::TX_VM,
    TxNet = right::TX_NET,
    XformVm = right::XFORM_VM,
    XformNet = right::XFORM_NET,
    FilterVm = right::FILTER_VM,
    FilterNet = right::FILTER_NET,
    VmStatus = right::VM_STATUS,
}

impl Byway {
    /// Also fills in each function's rights.
    pub fn check(mut self) -> Result<Self, ApiError> {
        within("The number of ports", self.ports.len(), 1..=MAX_PORTS)?;
        within("The number of functions", self.functions.len(), 1..=MAX_CHAIN)?;
        for port in &mut self.ports {
            // A scope would make it unlike the same port in a packet.
            *port = SocketAddr::new(port.ip(), within("A port", port.port(), 1..=u16::MAX)?);
        }
        let has_cipher =
            self.functions.iter().any(|it| matches!(it.builtin, Some(Builtin::Cipher)));
        if has_cipher && self.on_failure == OnFailure::Open {
            return Err(ApiError::invalid("A cipher must fail closed, or plaintext could pass"));
        }
        self.functions.iter_mut().try_for_each(NetworkFunction::check)?;
        Ok(self)
    }
}

impl NetworkFunction {
    /// What its program is called.
    pub fn name(&self) -> String {
        let builtin = self.builtin.map(|it| it.usage().0.into());
        builtin.or(self.upload.as_ref().map(Label::to_string)).unwrap_or_default()
    }

    pub fn environment(&self) -> Vec<String> {
        self.env.iter().map(|(name, value)| format!("{name}={value}")).collect()
    }

    pub fn terms(&self, on_failure: OnFailure) -> Terms {
        Terms {
            rights: self.rights.iter().flatten().fold(0, |all, &it| all | it as u32),
            destinations: self.tx_net_to.clone(),
            packets_per_second: self.packets_per_second,
            fails_open: on_failure == OnFailure::Open,
        }
    }

    fn check(&mut self) -> Result<(), ApiError> {
        let refuse = |why| Err(ApiError::invalid(why));
        if self.builtin.is_some() == self.upload.is_some() {
            return refuse("Give a function either builtin or upload");
        }
        within("cpu_percent", self.cpu_percent, 1..=100)?;
        within("memory_mib", self.memory_mib, 16..=1024)?;
        within("packets_per_second", self.packets_per_second, 1..=100_000)?;
        within("The length of tx_net_to", self.tx_net_to.len(), 0..=MAX_DESTINATIONS)?;
        let bytes = |texts: &[String]| texts.iter().map(|it| it.len() + 1).sum();
        within("The bytes of arguments", bytes(&self.arguments), 0..=MAX_ARGUMENTS)?;
        within("The bytes of env", bytes(&self.environment()), 0..=MAX_ENVIRONMENT)?;
        if self.env.keys().any(|name| name.is_empty() || name.contains('=')) {
            return refuse("A name in env must not be empty, or hold '='");
        }
        if self.arguments.iter().chain(&self.environment()).any(|text| text.contains('\0')) {
            return refuse("arguments and env must not hold NUL");
        }
        let Some(rights) = self.rights.take().or(self.builtin.map(|it| it.usage().1.into())) else {
            return refuse("Give an uploaded function its rights");
        };
        let has = |wanted: &[Right]| wanted.iter().any(|it| rights.contains(it));
        if has(&[Right::XformVm, Right::FilterVm]) && !has(&[Right::RxNet]) {
            return refuse("xform-vm and filter-vm need rx-net, to see those packets");
        }
        if has(&[Right::XformNet, Right::FilterNet]) && !has(&[Right::RxVm]) {
            return refuse("xform-net and filter-net need rx-vm, to see those packets");
        }
        if !self.tx_net_to.is_empty() && !has(&[Right::TxNet]) {
            return refuse("tx_net_to needs the right tx-net");
        }
        self.rights = Some(rights);
        Ok(())
    }
}

impl Builtin {
    /// Its name, and its usual rights.
    fn usage(self) -> (&'static str, &'static [Right]) {
        use Right::*;
        match self {
            Self::Firewall => ("firewall", &[RxNet, FilterVm]),
            Self::Scanner => ("scanner", &[RxNet, RxVm, FilterVm, FilterNet]),
            Self::Cipher => ("cipher", &[RxNet, RxVm, XformVm, XformNet, FilterVm, FilterNet]),
            Self::Monitor => ("monitor", &[RxNet, RxVm]),
            Self::Pass => ("pass", &[RxNet, RxVm]),
        }
    }
}

fn usual<const VALUE: u32>() -> u32 {
    VALUE
}
