//! Bringing the copy, and all that hangs on it, into line with the store.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use super::{Catalog, Entry, Index, PREFIX, Parts, Usage};
use crate::deployment::Deployment;
use crate::function::{Family, Function, Traits, Version};
use crate::store::Change;
use crate::versioned::Versioned;

/// The changes to one function's keys. That of `$LATEST` is its family's.
type Changes<'a> = BTreeMap<Version, &'a Change>;

impl Catalog {
    pub(super) fn apply(&self, changes: Vec<Change>) -> io::Result<()> {
        let mut functions = BTreeMap::<_, Changes>::new();
        for change in &changes {
            let strange = || io::Error::other(format!("the key {} is damaged", change.key));
            let (place, version) = match Vec::from_iter(change.key[PREFIX.len()..].split('/'))[..] {
                [domain, name] => ((domain, name), Version::Latest),
                [domain, name, number] => ((domain, name), number.parse().map_err(|_| strange())?),
                _ => return Err(strange()),
            };
            functions.entry(place).or_default().insert(version, change);
        }
        for ((domain, name), changes) in functions {
            let old = self.find(domain, name);
            let new = self.successor(old.as_deref(), &changes)?;
            self.hand_over(old.as_deref(), new.as_deref(), || {
                self.index.write().replace(domain, name, new.clone());
            });
        }
        Ok(())
    }

    fn successor(&self, old: Option<&Entry>, changes: &Changes) -> io::Result<Option<Arc<Entry>>> {
        let Some(&&Change { ref key, value: Some(ref record), revision }) =
            changes.get(&Version::Latest)
        else {
            return Ok(None);
        };
        let family = Family::decode(record, key)?;
        let known = old.iter().flat_map(|old| old.versions.values());
        let known = known.map(|it| (it.function.version, it.function.clone()));
        let mut functions = BTreeMap::from_iter(known);
        for (&version, Change { key, value, .. }) in changes {
            match value {
                _ if version == Version::Latest => functions.insert(version, family.latest.clone()),
                Some(record) => functions.insert(version, Function::decode(record, key)?),
                None => functions.remove(&version),
            };
        }

        let (staged, traits) = (self.staged.lock().clone(), Traits::of(&family.tags));
        // After a break, one change may stand for the end of a function and the start of another.
        let activity = (old.filter(|old| old.family.id == family.id).map(|old| &old.activity))
            .or(staged.get(&family.latest.revision_id).map(|it| &it.activity))
            .cloned()
            .unwrap_or_else(|| self.activity(family.id));
        if *activity.sidecar.borrow() != family.sidecar {
            activity.sidecar.send_replace(family.sidecar.clone());
        }
        let deploy = |(version, function): (Version, Function)| {
            let function = Function { traits, ..function };
            let held =
                [old.and_then(|old| old.versions.get(&version)), staged.get(&function.revision_id)];
            let held = held.into_iter().flatten().find(|it| it.function == function).cloned();
            let stored =
                || Deployment::stored(function, activity.clone(), &self.parts.templates).into();
            (version, held.unwrap_or_else(stored))
        };
        let versions = functions.into_iter().map(deploy).collect();
        Ok(Some(Arc::new(Entry { family, versions, activity, revision })))
    }

    /// Starts and ends deployments around the moment at which `show` makes `new` visible.
    fn hand_over(&self, old: Option<&Entry>, new: Option<&Entry>, show: impl FnOnce()) {
        let Parts { code, templates, instances, .. } = &self.parts;
        let (coming, going) = (only_in(new, old), only_in(old, new));
        for Deployment { function, .. } in coming.iter().map(|it| &***it) {
            function.blobs().for_each(|blob| _ = code.retain(&function.domain, blob));
        }
        for deployment in &going {
            deployment.hand_over(
                new.and_then(|new| new.versions.get(&deployment.function.version)),
                instances,
            );
        }
        show();
        for deployment in going {
            deployment.unlist(templates);
            let function = &deployment.function;
            function.blobs().for_each(|blob| code.release(&function.domain, blob));
        }
        // Only now, so that no template of an old revision can take a name back.
        coming.iter().for_each(|deployment| deployment.list(templates));
        let has_ended = |old: &&Entry| new.is_none_or(|new| new.family.id != old.family.id);
        old.filter(has_ended).inspect(|old| old.activity.journal.delete());
    }
}

/// The deployments of `one` that `other` does not have.
fn only_in<'a>(one: Option<&'a Entry>, other: Option<&Entry>) -> Vec<&'a Arc<Deployment>> {
    let is_shared = |deployment: &Arc<Deployment>| {
        let theirs = other.and_then(|other| other.versions.get(&deployment.function.version));
        theirs.is_some_and(|theirs| Arc::ptr_eq(theirs, deployment))
    };
    one.into_iter().flat_map(|it| it.versions.values()).filter(|it| !is_shared(it)).collect()
}

impl Index {
    fn replace(&mut self, domain: &str, name: &str, new: Option<Arc<Entry>>) {
        let shelf = self.domains.entry(domain.into()).or_default();
        if let Some(old) = shelf.entries.remove(name) {
            shelf.usage.count(&old, u64::wrapping_sub);
            urls(&old).for_each(|(id, _)| _ = self.urls.remove(id));
        }
        if let Some(new) = new {
            shelf.usage.count(&new, u64::wrapping_add);
            self.urls.extend(urls(&new).map(|(id, at)| (id.clone(), (new.clone(), at.clone()))));
            shelf.entries.insert(name.into(), new);
        }
    }
}

/// The id and the qualifier of each.
fn urls(entry: &Entry) -> impl Iterator<Item = (&String, &String)> {
    let attached = entry.family.attached.iter();
    attached.filter_map(|(qualifier, it)| Some((&it.url.as_ref()?.id, qualifier)))
}

impl Usage {
    fn count(&mut self, entry: &Entry, with: fn(u64, u64) -> u64) {
        self.functions = with(self.functions, 1);
        self.versions = with(self.versions, entry.versions.len() as u64);
        self.promised = with(self.promised, entry.family.promised().into());
    }
}
