//! A function with all its versions, as it was at one moment.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::activity::Activity;
use crate::deployment::Deployment;
use crate::error::ApiError;
use crate::function::{Attached, Family, Target, Version};
use crate::store::Revision;

pub struct Entry {
    pub family: Family,
    /// `$LATEST` is always among them.
    pub versions: BTreeMap<Version, Arc<Deployment>>,
    pub activity: Arc<Activity>,
    pub revision: Revision,
}

impl Entry {
    pub fn latest(&self) -> &Arc<Deployment> {
        &self.versions[&Version::Latest]
    }

    /// The version that `target` names. An alias stands for its main one.
    pub fn version(&self, target: &Target) -> Result<&Arc<Deployment>, ApiError> {
        self.pick(target, 1.0)
    }

    /// The version for a call that has drawn `lot`, from 0 up to 1.
    pub fn pick(&self, target: &Target, lot: f64) -> Result<&Arc<Deployment>, ApiError> {
        let alias = self.family.aliases.get(target.qualifier()).map(|alias| alias.pick(lot));
        let version = alias.or_else(|| target.qualifier().parse().ok());
        version.and_then(|version| self.versions.get(&version)).ok_or_else(|| target.not_found())
    }

    /// What belongs to `target`'s qualifier, which must exist.
    pub fn attached(&self, target: &Target) -> Result<Option<&Attached>, ApiError> {
        self.version(target).map(|_| self.family.attached.get(target.qualifier()))
    }

    /// The instances that are to be kept ready for `qualifier`.
    pub fn standbys(&self, qualifier: &str) -> impl Iterator<Item = (&Arc<Deployment>, usize)> {
        let wanted = self.family.standbys(qualifier).into_iter();
        wanted.filter_map(|(version, count)| Some((self.versions.get(&version)?, count)))
    }
}
