//! Moving templates between this host and its tiers.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use super::Store;
use crate::{Clash, Domain, Lender, Manifest, Name, Progress, Template};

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
            if clash == Clash::Refuse
                && tier.manifest(domain, &to.name)?.is_some_and(|it| !it.has_parts_of(&manifest))
            {
                return Err(taken(&to.name));
            }
            progress.expect(manifest.bytes());
            tier.receive(domain, &to.name, &manifest, &self.sources.reader(domain), progress)
        })
    }

    /// The manifest of a template in a tier.
    pub fn look_up(&self, domain: &Domain, Lender { tier, name }: &Lender) -> io::Result<Manifest> {
        let absent = || {
            io::Error::new(ErrorKind::NotFound, format!("the tier {tier} has no template {name}"))
        };
        self.with_tier(tier, |tier| tier.manifest(domain, name))?.ok_or_else(absent)
    }

    /// Makes a template of `manifest`, from pages wherever they are. With a `lender`, its regions
    /// and disks are left there. With no `name`, it lasts while it is held or until it is given one.
    pub fn pull(
        &self,
        domain: &Domain,
        manifest: Manifest,
        lender: Option<Lender>,
        mut name: Option<(&Name, Clash)>,
        progress: &Progress,
    ) -> io::Result<Arc<Template>> {
        if let Some((name, clash)) = &mut name {
            match self.disk().find(domain, name) {
                Some(Ok(own)) if own.manifest().has_parts_of(&manifest) => *clash = Clash::Replace,
                Some(_) if *clash == Clash::Refuse => return Err(taken(name)),
                _ => self.disk().check_room(domain, name, *clash)?,
            }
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
