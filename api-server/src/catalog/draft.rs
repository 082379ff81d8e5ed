//! A change to one function that has yet to be stored.

use std::io;
use std::sync::Arc;

use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::{Entry, Usage, key};
use crate::account::Account;
use crate::activity::Activity;
use crate::deployment::{Deployment, State};
use crate::error::{ApiError, Kind};
use crate::function::{Attached, Family, Function, Target, Traits, Version};
use crate::store::Write;
use crate::versioned::Versioned;

/// The most that a function's aliases, policies and the like may take together, as JSON.
const MAX_RECORD_BYTES: usize = 1 << 20;

pub struct Draft {
    pub family: Family,
    pub(super) old: Option<Arc<Entry>>,
    /// A new `$LATEST`, a new version, or both.
    pub(super) added: Vec<Arc<Deployment>>,
    removed: Option<Version>,
    activity: Arc<Activity>,
}

impl Draft {
    pub(super) fn new(family: Family, old: Option<Arc<Entry>>, activity: Arc<Activity>) -> Self {
        Self { family, old, added: Vec::new(), removed: None, activity }
    }

    /// Whether the function had `version` before this change.
    pub fn has(&self, version: Version) -> bool {
        self.old.as_ref().is_some_and(|old| old.versions.contains_key(&version))
    }

    /// What belongs to `target`'s qualifier.
    pub fn attached(&mut self, target: &Target) -> &mut Attached {
        self.family.attached.entry(target.qualifier().into()).or_default()
    }

    /// Makes `deployment` the new `$LATEST`.
    pub fn replace(&mut self, deployment: &Arc<Deployment>) {
        self.family.latest = deployment.function.clone();
        self.added.push(deployment.clone());
    }

    /// Makes a version of `$LATEST`, unless the last one is that already.
    pub fn publish(&mut self, description: Option<String>) -> Result<Version, ApiError> {
        let latest = &self.family.latest;
        let content = serde_json::json!([latest.package, latest.settings]).to_string();
        let content = hex::encode(Sha256::digest(content));
        let number = match &self.family.published {
            Some((last, was)) if *was == content && self.has(Version::Published(*last)) => {
                return Ok(Version::Published(*last));
            }
            Some((last, _)) => last.checked_add(1),
            None => Some(1),
        };
        let number =
            number.ok_or_else(|| ApiError::invalid("The function has used every version"))?;
        let (version, revision_id) = (Version::Published(number), Uuid::new_v4());
        let traits = Traits::of(&self.family.tags);
        let mut function = Function { version, revision_id, traits, ..latest.clone() };
        function.settings.description = description.unwrap_or(function.settings.description);
        function.settings.check(function.package.is_zip())?;
        self.family.published = Some((number, content));
        self.added.push(Deployment::new(function, self.activity.clone(), State::Pending).into());
        Ok(version)
    }

    /// Deletes a published version.
    pub fn unpublish(&mut self, version: Version) -> Result<(), ApiError> {
        let leads_there =
            |alias: &&String| self.family.shares(alias).iter().any(|it| it.0 == version);
        let aliases = Vec::from_iter(self.family.aliases.keys().filter(leads_there).cloned());
        if !aliases.is_empty() {
            return Err(Kind::ResourceConflict.because(format!(
                "Unable to delete version because the following aliases reference it: [{}]",
                aliases.join(", ")
            )));
        }
        self.family.attached.remove(&version.to_string());
        self.removed = Some(version);
        Ok(())
    }

    /// Only growth is refused, so that an account whose quota was lowered can get back under it.
    pub(super) fn check_quotas(
        &self,
        usage: Usage,
        account: &Account,
        concurrency: u64,
    ) -> Result<(), ApiError> {
        let Self { family, old, .. } = self;
        let is_new = |it: &&Arc<Deployment>| !self.has(it.function.version);
        let (more, quota) = (self.added.iter().filter(is_new).count(), account.quotas.functions);
        if more > 0 && usage.versions + more as u64 > quota.into() {
            return Err(Kind::CodeStorageExceeded
                .because(format!("The account may have {quota} functions and versions")));
        }
        if let Some(reserved) = family.reserved.filter(|&it| it < family.provisioned()) {
            return Err(ApiError::invalid(format!(
                "Provisioned concurrency ({}) should not be greater than reserved concurrency \
                 ({reserved})",
                family.provisioned()
            )));
        }
        let before = old.as_ref().map_or(0, |old| old.family.promised());
        let free = concurrency.saturating_sub(usage.promised.saturating_sub(before.into()));
        if family.promised() > before && u64::from(family.promised()) > free {
            return Err(ApiError::invalid(format!(
                "The account's concurrency is {concurrency}, and other functions have reserved or \
                 provisioned all but {free} of it"
            )));
        }
        if family.encode().is_ok_and(|record| record.len() > MAX_RECORD_BYTES) {
            return Err(Kind::CodeStorageExceeded.because(format!(
                "A function's aliases, policies and URLs may take {MAX_RECORD_BYTES} bytes together"
            )));
        }
        Ok(())
    }

    pub(super) fn writes(&self) -> io::Result<Vec<Write>> {
        let target = self.family.latest.target();
        let mut writes = vec![(key(&target, Version::Latest), Some(self.family.encode()?))];
        for function in self.added.iter().map(|it| &it.function) {
            if function.version != Version::Latest {
                writes.push((key(&target, function.version), Some(function.encode()?)));
            }
        }
        writes.extend(self.removed.map(|version| (key(&target, version), None)));
        Ok(writes)
    }
}
