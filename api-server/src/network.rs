//! What a function's guests can reach.

use std::sync::Arc;

use quickmatch_abi::flow::CREDENTIALS;
use quickmatch_abi::shm::INVOKER;
use quickmatch_gateway::{Policy, SharedEgress};

use crate::roles::{Desk, Issuer};
use crate::shm::Member;

/// A function's way out, its role's credentials, and the other functions of its domain. The default
/// has none of them.
#[derive(Clone, Debug, Default)]
pub struct Network {
    pub(crate) egress: SharedEgress,
    pub(crate) function: String,
    pub(crate) issuer: Option<Arc<Issuer>>,
    pub(crate) member: Option<Member>,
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
        let mut policy = self.egress.policy(Some(&self.function));
        if let Some(member) = self.member.clone() {
            policy = policy.with_service(INVOKER, Arc::new(member));
        }
        match self.issuer.clone().map(|issuer| Desk::new(issuer, is_for_template)) {
            Some(desk) => (policy.with_service(CREDENTIALS, desk.clone()).into(), Some(desk)),
            None => (policy.into(), None),
        }
    }
}
