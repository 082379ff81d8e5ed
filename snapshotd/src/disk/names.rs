//! The templates that have names.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tempfile::TempPath;

use super::{Disk, files};
use crate::manifest::{seal, unseal};
use crate::{Domain, Lender, Manifest, Name, Template};

/// Of one domain.
const MAX_TEMPLATES: usize = 10_000;

/// A template, or why its manifest cannot be read. Such a one is listed so that it can be deleted.
pub type Listed = Result<Arc<Template>, Arc<str>>;

/// What to do about a template that has the name already.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Clash {
    /// Fail with [`ErrorKind::AlreadyExists`].
    Refuse,
    /// Take its place. Its clones go on.
    Replace,
}

impl Clash {
    /// What comes of finding `name` taken.
    pub(crate) fn judge(self, name: &Name) -> io::Result<()> {
        let taken = format!("there is a template {name} already");
        (self == Self::Replace).then_some(()).ok_or(io::Error::new(ErrorKind::AlreadyExists, taken))
    }
}

#[derive(Serialize, Deserialize)]
struct Record {
    #[serde(flatten)]
    manifest: Manifest,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lender: Option<Lender>,
}

impl Disk {
    /// A domain's templates, in order of name.
    pub fn list(&self, domain: &Domain) -> Vec<(Name, Listed)> {
        self.named.lock().get(domain).cloned().into_iter().flatten().collect()
    }

    /// One of them.
    pub fn find(&self, domain: &Domain, name: &Name) -> Option<Listed> {
        self.named.lock().get(domain)?.get(name).cloned()
    }

    /// Whether a template could be given `name` now.
    pub fn check_room(&self, domain: &Domain, name: &Name, clash: Clash) -> io::Result<()> {
        let named = self.named.lock();
        match named.get(domain).map(|own| (own.contains_key(name), own.len())) {
            Some((true, _)) => clash.judge(name),
            Some((false, MAX_TEMPLATES..)) => Err(io::Error::new(
                ErrorKind::TooManyLinks,
                format!("there are {MAX_TEMPLATES} templates; delete one"),
            )),
            _ => Ok(()),
        }
    }

    /// Gives a name to a template of this disk's, in place of any other.
    pub fn name(&self, name: &Name, template: &Arc<Template>) -> io::Result<()> {
        self.install(name, template, self.stage(template)?, Clash::Replace)
    }

    /// Takes a name away, if `is_meant` accepts what has it. Says whether it did.
    pub fn remove_if(
        &self,
        domain: &Domain,
        name: &Name,
        is_meant: impl FnOnce(&Listed) -> bool,
    ) -> io::Result<bool> {
        let _renaming = self.renaming.lock();
        if !self.find(domain, name).is_some_and(|it| is_meant(&it)) {
            return Ok(false);
        }
        match fs::remove_file(self.folder(domain).join(name.as_str())) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        // Its claim lasts until the name cannot come back.
        let _removed = self.named.lock().get_mut(domain).and_then(|own| own.remove(name));
        files::sync_folder(&self.folder(domain)).and(Ok(true))
    }

    /// Writes a template's manifest again, under whatever names it has.
    pub(crate) fn update(&self, template: &Arc<Template>) -> io::Result<()> {
        let (_renaming, domain) = (self.renaming.lock(), template.domain());
        let is_it = |listed: &Listed| listed.as_ref().is_ok_and(|it| Arc::ptr_eq(it, template));
        let named = self.named.lock();
        let names = named.get(domain).into_iter().flatten().filter(|(_, listed)| is_it(listed));
        let names = Vec::from_iter(names.map(|(name, _)| name.clone()));
        drop(named);
        for name in names {
            self.stage(template)?.persist(self.folder(domain).join(name.as_str()))?;
            files::sync_folder(&self.folder(domain))?;
        }
        Ok(())
    }

    /// Fails if the file of a template that has `name` no longer holds a manifest.
    pub(crate) fn check_record(&self, name: &Name, template: &Arc<Template>) -> io::Result<()> {
        let (_renaming, domain) = (self.renaming.lock(), template.domain());
        match self.find(domain, name) {
            Some(Ok(named)) if Arc::ptr_eq(&named, template) => {
                read(domain, &self.folder(domain).join(name.as_str())).map(drop)
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn domains(&self) -> Vec<Domain> {
        self.named.lock().keys().cloned().collect()
    }

    /// The first template, of one domain or of any, whose manifest cannot be read.
    pub(super) fn unreadable(&self, domain: Option<&Domain>) -> Option<(Name, Arc<str>)> {
        let named = self.named.lock();
        let chosen = named.iter().filter(|(owner, _)| domain.is_none_or(|it| it == *owner));
        chosen.flat_map(|it| it.1).find_map(|(name, it)| Some((name.clone(), it.clone().err()?)))
    }

    pub(super) fn stage(&self, template: &Template) -> io::Result<TempPath> {
        let manifest = Manifest::clone(&template.manifest());
        // What could not be sent to a tier, or read back, is not stored.
        manifest.encode()?;
        files::create_folder(&self.folder(template.domain()))?;
        files::stage(&self.scratch, &seal(&Record { manifest, lender: template.lender.clone() })?)
    }

    pub(super) fn install(
        &self,
        name: &Name,
        template: &Arc<Template>,
        record: TempPath,
        clash: Clash,
    ) -> io::Result<()> {
        let (_renaming, domain) = (self.renaming.lock(), template.domain());
        self.check_room(domain, name, clash)?;
        record.persist(self.folder(domain).join(name.as_str()))?;
        let _replaced = self.enter(domain, name.clone(), Ok(template.clone()));
        files::sync_folder(&self.folder(domain))
    }

    pub(super) fn read_names(&self) -> io::Result<()> {
        let root = self.root.join("templates");
        files::create_folder(&root)?;
        let named = |path: PathBuf| Some((path.file_name()?.to_str()?.parse().ok()?, path));
        for (domain, folder) in files::entries(&root)?.into_iter().filter_map(named) {
            let domain = Domain(domain);
            for (name, path) in files::entries(&folder)?.into_iter().filter_map(named) {
                let listed = read(&domain, &path).map_err(|why| why.to_string().into());
                match &listed {
                    Ok(template) => self.admit(template),
                    Err(why) => tracing::warn!("The template {name} is unusable: {why}"),
                }
                self.enter(&domain, name, listed);
            }
        }
        Ok(())
    }

    fn enter(&self, domain: &Domain, name: Name, listed: Listed) -> Option<Listed> {
        self.named.lock().entry(domain.clone()).or_default().insert(name, listed)
    }

    fn folder(&self, domain: &Domain) -> PathBuf {
        self.root.join("templates").join(domain.as_str())
    }
}

fn read(domain: &Domain, path: &Path) -> io::Result<Arc<Template>> {
    let bytes = quickmatch_protocol::blob::read(fs::File::open(path)?, 2 * Manifest::MAX_LEN)?;
    let Record { manifest, lender } = unseal(&bytes)?;
    Ok(Template::new(domain.clone(), manifest.checked()?, lender))
}
