//! The registries of container images that the operator vouches for.

use std::io;

use quickmatch_image::{self as image, ContainerError};
use serde::Deserialize;

use crate::roles::only_the_operator;
use crate::tenants::Tenant;

/// One of them, and who may use it.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Registry {
    host: String,
    #[serde(default)]
    plain_http: bool,
    username: Option<String>,
    password: Option<String>,
    /// Names or ids.
    #[serde(default = "only_the_operator")]
    accounts: Vec<String>,
}

pub struct Registries(Vec<Registry>);

impl Registries {
    pub fn new(listed: Vec<Registry>) -> io::Result<Self> {
        let check = |it: &Registry| image::Registries::new(vec![it.entry()], |_| false).map(drop);
        listed.iter().try_for_each(check).map_err(io::Error::other).and(Ok(Self(listed)))
    }

    /// Those that are listed for `tenant`, and any other that its guests could connect to.
    pub fn of(&self, tenant: &Tenant) -> Result<image::Registries, ContainerError> {
        let is_open =
            |it: &&Registry| it.accounts.iter().any(|name| tenant.account.answers_to(name));
        let (listed, policy) = (self.0.iter().filter(is_open), tenant.egress.policy(None));
        image::Registries::new(listed.map(Registry::entry).collect(), move |to| policy.allows(to))
    }
}

impl Registry {
    fn entry(&self) -> image::Registry {
        let Self { host, plain_http, username, password, .. } = self.clone();
        image::Registry { host, plain_http, username, password }
    }
}
