//! Finding damage, and mending it from other copies.

use std::io;
use std::sync::Arc;

use serde::Serialize;
use utoipa::ToSchema;

use super::Store;
use crate::blob::read_nodes;
use crate::disk::Local;
use crate::{Domain, Level, Listed, Name, Progress, Template, Tier};

/// What a check found.
#[derive(Debug, Serialize, ToSchema)]
pub struct Verdict {
    /// How many templates were looked at.
    pub templates: usize,
    /// How many pages on the disk were newly found wrong, whether or not a template needs them.
    pub damaged_pages: u64,
    /// The templates that were damaged.
    pub damaged: Vec<Damage>,
}

/// A template that was damaged.
#[derive(Debug, Serialize, ToSchema)]
pub struct Damage {
    /// Which.
    #[schema(value_type = String)]
    pub name: Name,
    /// What was wrong.
    pub error: String,
    /// Whether it is now whole again.
    pub repaired: bool,
}

impl Store {
    /// Hashes the pages of some templates, or with no `names` all that the domain has on the disk.
    /// Of pages that are lent, it only asks whether a tier still has them.
    pub fn verify(
        &self,
        domain: &Domain,
        names: &[Name],
        progress: &Progress,
    ) -> io::Result<Verdict> {
        let mut chosen = self.disk().list(domain);
        for name in names.iter().filter(|name| !chosen.iter().any(|it| it.0 == **name)) {
            self.get(domain, name)?;
        }
        chosen.retain(|(name, _)| names.is_empty() || names.contains(name));
        let damaged_pages =
            if names.is_empty() { self.disk().check(domain, progress)? } else { 0 };
        chosen.iter().flat_map(|it| &it.1).for_each(|it| progress.expect(it.manifest().bytes()));

        // All are looked at before any is mended, since to mend one may mend others.
        let examine = |(name, listed): &(Name, Listed)| match listed {
            Ok(template) => self
                .examine(name, template, names.is_empty(), progress)
                .err()
                .map(|it| it.to_string()),
            Err(why) => Some(why.to_string()),
        };
        let errors = Vec::from_iter(chosen.iter().map(examine));
        let damaged = chosen.iter().zip(errors).filter_map(|((name, listed), error)| {
            let (error, name) = (error?, name.clone());
            let repaired = listed.as_ref().is_ok_and(|template| self.mend(&name, template).is_ok());
            Some(Damage { name, error, repaired })
        });
        Ok(Verdict { templates: chosen.len(), damaged_pages, damaged: damaged.collect() })
    }

    /// If all pages have just `been_hashed`, it is enough that they are listed.
    fn examine(
        &self,
        name: &Name,
        template: &Arc<Template>,
        been_hashed: bool,
        progress: &Progress,
    ) -> io::Result<()> {
        let (local, reader) =
            (Local(self.disk(), template.domain()), self.sources.reader(template.domain()));
        for (&part, entry) in &template.manifest().parts {
            let hashes = |nodes: &[crate::Node]| Vec::from_iter(nodes.iter().map(|node| node.1));
            let outcome = if template.is_lent(part) {
                entry.blob.walk(&reader, progress, |_, nodes| reader.holds_all(&hashes(nodes)))
            } else {
                entry.blob.walk(&local, progress, |level, nodes| {
                    let is_listed = || {
                        Ok::<_, io::Error>(
                            !local.0.holds(local.1, &hashes(nodes))?.contains(&false),
                        )
                    };
                    let is_sound = level == Level::Index || been_hashed && is_listed()?;
                    if is_sound { Ok(()) } else { read_nodes(&local, nodes).map(drop) }
                })
            };
            outcome.map_err(|error| io::Error::other(format!("{part}: {error}")))?;
        }
        self.disk().check_record(name, template)
    }

    fn mend(&self, name: &Name, template: &Arc<Template>) -> io::Result<()> {
        let (domain, progress) = (template.domain(), Progress::default());
        // The first try finds the damaged pages, and so stops them from being counted on.
        let (manifest, local) = (template.manifest(), Local(self.disk(), domain));
        for (_, entry) in manifest.parts.iter().filter(|it| !template.is_lent(*it.0)) {
            _ = entry.blob.walk(&self.sources.reader(domain), &progress, |_, nodes| {
                _ = read_nodes(&local, nodes);
                Ok(())
            });
        }
        self.pull(domain, (*manifest).clone(), template.lender.clone(), None, &progress)?;
        self.disk().update(template)?;
        self.examine(name, template, false, &progress)
    }
}
