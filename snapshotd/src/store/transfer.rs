//! Moving templates between this host and its tiers.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use super::Store;
use crate::sources::Visitor;
use crate::{Clash, Domain, Lender, Manifest, Name, Progress, Template, Tier};

impl Store {
    /// Copies a template to a tier. One that has `name` there, and is the same, is no clash.
    pub fn push(
        &self,
        template: &Template,
        to: &Lender,
        clash: Clash,
        progress: &Progress,
    ) -> io::Result<()> {
        let (domain, manifest) = (template.domain(), template.manifest());
        self.with_tier(&to.tier, |tier| {
            let is_there = || match tier.manifest(domain, &to.name)? {
                Some(other) if !other.has_parts_of(&manifest) => Err(taken(&to.name)),
                same => Ok(same.is_some()),
            };
            let clash = if clash == Clash::Replace || is_there()? { Clash::Replace } else { clash };
            progress.expect(manifest.bytes());
            let reader = self.sources.reader(domain);
            match tier.receive(domain, &to.name, clash, &manifest, &reader, progress) {
                // Another push came first.
                Err(error) if error.kind() == ErrorKind::AlreadyExists && is_there()? => Ok(()),
                outcome => outcome,
            }
        })
    }

    /// The manifest of a template in a tier.
    pub fn look_up(&self, domain: &Domain, Lender { tier, name }: &Lender) -> io::Result<Manifest> {
        let absent = || {
            io::Error::new(ErrorKind::NotFound, format!("the tier {tier} has no template {name}"))
        };
        self.with_tier(tier, |tier| tier.manifest(domain, name))?.ok_or_else(absent)
    }

    /// Makes a template with no name of `manifest`, from a host of the same operator's. So what is
    /// public there is public here.
    pub fn copy(
        &self,
        domain: &Domain,
        manifest: Manifest,
        from: &dyn Tier,
    ) -> io::Result<Arc<Template>> {
        let (progress, source) = (Progress::default(), Visitor(from, domain));
        let mut draft = self.disk().draft(domain, &progress)?;
        manifest.parts.values().try_for_each(|entry| draft.copy(entry, &source))?;
        draft.finish(manifest)
    }

    /// Makes a template of `manifest`, from pages wherever they are. With a `lender`, its regions
    /// and disks are left there. With no `name`, it lasts while it is held or until it is given one.
    pub fn pull(
        &self,
        domain: &Domain,
        mut manifest: Manifest,
        lender: Option<Lender>,
        mut name: Option<(&Name, Clash)>,
        progress: &Progress,
    ) -> io::Result<Arc<Template>> {
        if let Some((name, clash)) = &mut name {
            match self.disk().find(domain, name) {
                Some(Ok(own)) if own.manifest().has_parts_of(&manifest) => {
                    // What is whole here may be the only copy, and the lender only its borrower.
                    if own.lender.is_none() && lender.is_some() && *clash == Clash::Refuse {
                        return Ok(own);
                    }
                    *clash = Clash::Replace;
                }
                Some(_) if *clash == Clash::Refuse => return Err(taken(name)),
                _ => self.disk().check_room(domain, name, *clash)?,
            }
        }
        // Only this host's operator fills its public pool.
        for entry in manifest.parts.values_mut() {
            entry.public = entry.public && self.disk().is_public(entry.blob.root)?;
        }
        let template = Template::new(domain.clone(), manifest, lender);
        let (manifest, reader) = (template.manifest(), self.sources.reader(domain));
        let wanted = || manifest.parts.iter().filter(|it| !template.is_lent(*it.0)).map(|it| it.1);
        progress.expect(wanted().map(|entry| entry.blob.bytes).sum());
        let mut draft = self.disk().draft(domain, progress)?;
        wanted().try_for_each(|entry| draft.copy(entry, &reader))?;
        match name {
            Some((name, clash)) => draft.publish_as(name, template, clash),
            None => draft.commit(&template).and(Ok(template)),
        }
    }
}

fn taken(name: &Name) -> io::Error {
    let why = format!("there is another template {name} already; give --force to replace it");
    io::Error::new(ErrorKind::AlreadyExists, why)
}
