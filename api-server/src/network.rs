//! What a function's guests can reach.

use std::sync::Arc;

use quickmatch_gateway::{Policy, SharedEgress};

use crate::roles::{Desk, Issuer};

/// A function's way out, and its role's credentials. The default has neither rules nor a role.
#[derive(Clone, Debug, Default)]
pub struct Network {
    pub(crate) egress: SharedEgress,
    pub(crate) function: String,
    pub(crate) issuer: Option<Arc<Issuer>>,
}

impl Network {
    /// The name of the function whose it is.
    pub fn function(&self) -> &str {
        &self.function
    }

    /// The policy for its instances.
    pub(crate) fn policy(&self) -> Arc<Policy> {
        self.open(false).0
    }

    /// The policy for a guest that may become a template, and the desk at which that would ask for
    /// credentials.
    pub(crate) fn policy_for_template(&self) -> (Arc<Policy>, Option<Arc<Desk>>) {
        self.open(true)
    }

    fn open(&self, is_for_template: bool) -> (Arc<Policy>, Option<Arc<Desk>>) {
        let policy = self.egress.policy(Some(&self.function));
        match self.issuer.clone().map(|issuer| Desk::new(issuer, is_for_template)) {
            Some(desk) => (policy.with_credentials(desk.clone()).into(), Some(desk)),
            None => (policy.into(), None),
        }
    }
}
