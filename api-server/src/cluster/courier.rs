//! Code and templates between nodes, and to and from the object store. Their pages go through
//! snapshotd, so each is checked, and none is sent to a node that has it.
//!
//! A node fetches what it lacks when it first needs it. What is deployed is put in a second place
//! at once, so that the loss of one node loses nothing.

mod upkeep;

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use quickmatch_snapshotd::{
    self as snapshotd, Clash, Domain, Lender, Manifest, Material, Part, Peer, Progress, Template,
};
use tokio::task::block_in_place;
use tokio::time::sleep;
use uuid::Uuid;

pub use self::upkeep::keep_copies;
use super::{Ask, Cluster, Line, Member, Subject};
use crate::catalog::Entry;
use crate::code::{Blob, CodeStore, Hold};
use crate::error::{ApiError, Kind};
use crate::function::Function;
use crate::templates::{self, Details, Origin, SavedFunction, refusal};
use crate::tenants::Tenants;
use crate::versioned::Versioned;

/// How long one transfer may take.
const TRANSFER_LIMIT: Duration = Duration::from_mins(15);

/// How many nodes are asked at a time whether they have something.
const SEARCH_WIDTH: usize = 4;

/// How long a copy of code is kept beyond its deployment, for the record that names it to arrive.
const GRACE: Duration = Duration::from_secs(30);

/// How the names of the cluster's own templates begin, in the object store.
const PREFIX: &str = "cluster:";

pub struct Courier {
    pub cluster: Arc<Cluster>,
    pub code: CodeStore,
    pub templates: Arc<snapshotd::Store>,
    pub tenants: Arc<Tenants>,
}

/// Keeps another node's code, and for [`GRACE`] after it is dropped.
pub struct Kept(Option<Hold>);

impl Courier {
    /// Fetches code that a record names, unless it is here.
    pub async fn gather(&self, domain: &str, blob: &Blob) -> Result<(), ApiError> {
        if self.code.has(domain, blob) {
            return Ok(());
        }
        let (ask, mut failure) = (Ask::HasCode(domain.into(), *blob), None);
        for group in self.cluster.members.helpers(&blob.sha256).chunks(SEARCH_WIDTH) {
            let answers = join_all(group.iter().map(|peer| self.cluster.ask(peer, &ask))).await;
            for holder in answers.into_iter().flatten().filter(|it| it.value) {
                match self.fetch_code(holder.line, domain, blob).await {
                    Ok(_) => return Ok(()),
                    Err(error) => failure = Some(error),
                }
            }
        }
        let parcel = block_in_place(|| self.download(domain, &hex::encode(blob.sha256)));
        let missing =
            || Kind::ServiceUnavailable.because("No node that answers has the function's code");
        self.unpack(&*parcel.ok_or_else(|| failure.unwrap_or_else(missing))?, blob).map(drop)
    }

    /// Puts code in a second place. Keep any line that this gives until a record names the code.
    pub async fn spread(&self, domain: &str, blob: &Blob) -> Result<Option<Line>, ApiError> {
        let mut why = "no other node is there, and no --tier is an object store".to_owned();
        match self.upload_code(domain, blob) {
            Some(Ok(())) => return Ok(None),
            Some(Err(error)) => why = error.message,
            None => {}
        }
        for peer in self.cluster.members.helpers(&blob.sha256).iter().take(SEARCH_WIDTH) {
            match self.send_code(peer, domain, blob).await {
                Ok(line) => return Ok(Some(line.hold())),
                Err(error) => why = error.message,
            }
        }
        Err(Kind::ServiceUnavailable
            .because(format!("The code could not be put in a second place: {why}")))
    }

    /// The same for the template of a function that is in the catalog. Says whether that worked.
    pub async fn lend(&self, entry: &Entry, function: &Function, template: &Template) -> bool {
        if let Some(Ok(())) =
            block_in_place(|| self.upload(&function.revision_id.to_string(), template))
        {
            return true;
        }
        let ask =
            Ask::KeepTemplate(Subject::of(entry, function.version), self.cluster.name().into());
        let (mut peers, candidates) =
            (self.colleagues(entry.family.id), self.cluster.candidates(entry));
        peers.sort_by_cached_key(|it| !candidates.contains(it));
        for peer in peers {
            let keep =
                async { self.cluster.line(&peer).await?.exchange(&ask, TRANSFER_LIMIT).await };
            if let Ok((true, _)) = keep.await {
                return true;
            }
        }
        false
    }

    /// A function's template from elsewhere, if one can be found. It is sought `from` that node first.
    pub async fn borrow(
        &self,
        family: Uuid,
        function: &Function,
        from: Option<&str>,
    ) -> Option<Arc<Template>> {
        let (domain, ask) = (
            templates::domain(&function.domain).ok()?,
            Ask::Template(Subject::whatever_its_revision(function)),
        );
        let first = from.map(String::from).or_else(|| self.cluster.hints.get(family));
        let first = first
            .and_then(|it| self.cluster.members.get(&it))
            .filter(|it| !self.cluster.members.is_own(it));
        for peer in first.into_iter().chain(self.colleagues(family)) {
            let Ok(answer) = self.cluster.ask::<()>(&peer, &ask).await else { continue };
            let Some(manifest) =
                Manifest::decode(&answer.body).ok().and_then(|it| restamp(it, function))
            else {
                continue;
            };
            let _held = answer.line.hold();
            match self.copy(&domain, manifest, &peer) {
                Ok(template) => return Some(template),
                Err(error) => {
                    tracing::warn!("{}: could not fetch its template: {error}", function.name)
                }
            }
        }
        block_in_place(|| {
            let lender = self.in_bucket(&function.revision_id.to_string())?;
            let manifest = restamp(self.templates.look_up(&domain, &lender).ok()?, function)?;
            self.templates.pull(&domain, manifest, None, None, &Progress::default()).ok()
        })
    }

    /// Code as a template, which lasts while it is held.
    pub(super) fn pack(&self, domain: &str, blob: &Blob) -> Result<Arc<Template>, ApiError> {
        let pack = || {
            let file = Material::File(File::open(self.code.path(domain, blob))?.into());
            self.templates.create(
                &templates::domain(domain)?,
                None,
                &[(Part::Zip, file)],
                Default::default(),
            )
        };
        block_in_place(pack).map_err(refusal("read the code"))
    }

    /// What another node needs in order to fetch a template.
    pub(super) fn label(template: &Template) -> Result<Vec<u8>, ApiError> {
        template.manifest().encode().map_err(refusal("describe a template"))
    }

    /// Takes a copy of code that the node `from` has.
    pub(super) async fn keep(
        &self,
        domain: &str,
        blob: &Blob,
        from: &str,
    ) -> Result<Kept, ApiError> {
        if let Some(hold) =
            self.code.hold(domain, blob).ok().filter(|_| self.code.has(domain, blob))
        {
            return Ok(Kept(Some(hold)));
        }
        let unknown = || Kind::ServiceUnavailable.because(format!("The node {from} is not listed"));
        let line = self.cluster.line(&self.cluster.members.get(from).ok_or_else(unknown)?).await?;
        Ok(Kept(Some(self.fetch_code(line, domain, blob).await?)))
    }

    /// The few nodes that are likeliest to have a function's template, or to want it.
    fn colleagues(&self, family: Uuid) -> Vec<Arc<Member>> {
        self.cluster.members.helpers(family.as_bytes()).into_iter().take(SEARCH_WIDTH).collect()
    }

    async fn send_code(
        &self,
        peer: &Arc<Member>,
        domain: &str,
        blob: &Blob,
    ) -> Result<Line, ApiError> {
        let (mut line, ask) = (
            self.cluster.line(peer).await?,
            Ask::KeepCode(domain.into(), *blob, self.cluster.name().into()),
        );
        line.exchange::<()>(&ask, TRANSFER_LIMIT).await.and(Ok(line))
    }

    async fn fetch_code(
        &self,
        mut line: Line,
        domain: &str,
        blob: &Blob,
    ) -> Result<Hold, ApiError> {
        let ((), label) = line.exchange(&Ask::Code(domain.into(), *blob), TRANSFER_LIMIT).await?;
        let held = line.hold();
        let copy = || self.copy(&templates::domain(domain)?, Manifest::decode(&label)?, &held.peer);
        self.unpack(&*copy().map_err(|error| ApiError::host("fetch the code", error))?, blob)
    }

    fn copy(
        &self,
        domain: &Domain,
        manifest: Manifest,
        from: &Member,
    ) -> io::Result<Arc<Template>> {
        let peer = || Peer::tcp(&from.pages.to_string(), &self.cluster.settings.key);
        block_in_place(|| self.templates.copy(domain, manifest, &peer()?))
    }

    fn unpack(&self, parcel: &Template, blob: &Blob) -> Result<Hold, ApiError> {
        let (failed, tenant) =
            (refusal("store the code"), self.tenants.find(parcel.domain().as_str())?);
        let write =
            |mut file: &File| self.templates.export(parcel, Part::Zip, &mut file).map_err(failed);
        let (hold, ()) = block_in_place(|| self.code.put(&tenant.account, write))?;
        (hold.blob == *blob)
            .then_some(hold)
            .ok_or_else(|| ApiError::host("fetch the code", "it is damaged"))
    }

    /// These give `None` if there is no object store.
    fn in_bucket(&self, name: &str) -> Option<Lender> {
        Some(Lender {
            tier: self.templates.bucket()?.clone(),
            name: [PREFIX, name].concat().parse().ok()?,
        })
    }

    fn upload_code(&self, domain: &str, blob: &Blob) -> Option<Result<(), ApiError>> {
        let name = hex::encode(blob.sha256);
        let (lender, owner) = (self.in_bucket(&name)?, templates::domain(domain).ok()?);
        if block_in_place(|| self.templates.look_up(&owner, &lender)).is_ok() {
            return Some(Ok(()));
        }
        match self.pack(domain, blob) {
            Ok(parcel) => block_in_place(|| self.upload(&name, &parcel)),
            Err(error) => Some(Err(error)),
        }
    }

    fn upload(&self, name: &str, template: &Template) -> Option<Result<(), ApiError>> {
        let pushed = self.templates.push(
            template,
            &self.in_bucket(name)?,
            Clash::Replace,
            &Progress::default(),
        );
        Some(pushed.map_err(refusal("use the object store")))
    }

    fn download(&self, domain: &str, name: &str) -> Option<Arc<Template>> {
        let (domain, lender) = (templates::domain(domain).ok()?, self.in_bucket(name)?);
        let manifest = self.templates.look_up(&domain, &lender).ok()?;
        self.templates.pull(&domain, manifest, None, None, &Progress::default()).ok()
    }
}

/// `manifest`, if it is `function`'s, as one that needs no runtime of this node's.
fn restamp(manifest: Manifest, function: &Function) -> Option<Manifest> {
    let Details { created_at, origin: Origin::Function(saved) } = Details::of(&manifest).ok()?
    else {
        return None;
    };
    saved.function().ok().filter(|it| it == function)?;
    let origin = Origin::Function(SavedFunction { runtime_image: None, ..saved });
    Some(Manifest { details: Details { created_at, origin }.to_value().ok()?, ..manifest })
}

impl Drop for Kept {
    fn drop(&mut self) {
        if let (hold, Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move {
                sleep(GRACE).await;
                drop(hold);
            });
        }
    }
}
