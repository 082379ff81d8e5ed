//! Making functions, and new revisions of them.

use std::io::{BufWriter, Write};
use std::sync::Arc;
use std::time::Duration;

use quickmatch_image::{self as image, ContainerError, check_layer, write_container_image};
use tokio::task::block_in_place;
use uuid::Uuid;

use super::Node;
use crate::activity::Activity;
use crate::catalog::{Draft, Entry};
use crate::cluster::Line;
use crate::code::{Blob, Hold, refusal};
use crate::deployment::{Deployment, State};
use crate::error::{ApiError, Kind};
use crate::function::request::Source;
use crate::function::{Function, Image, Package, Settings, Tags, Target, Traits, Version, check};
use crate::preparer::{Unprepared, container_of};
use crate::vms::Label;

/// How an `ImageUri` begins that names an upload.
pub const UPLOAD: &str = "upload:";

/// The first and the longest wait before an update that the host could not prepare is tried again.
const RETRY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_mins(1));

/// A revision whose code is sound and on disk, and which is not yet in the catalog.
struct Staged {
    deployment: Arc<Deployment>,
    _holds: Vec<Hold>,
    _copies: Vec<Line>,
}

/// A change to `$LATEST`.
pub struct Update {
    /// Absent if the code stays as it is.
    pub source: Option<Source>,
    pub settings: Settings,
    pub publish: bool,
    /// Whether it is only to be checked.
    pub is_dry_run: bool,
}

impl Node {
    /// Stores a new function, as Lambda does: before anyone knows whether it initialises.
    pub async fn create(
        &self,
        target: &Target<'_>,
        source: Source,
        settings: Settings,
        tags: Tags,
        publish: bool,
    ) -> Result<(Version, Arc<Entry>), ApiError> {
        self.catalog.check_vacant(target)?;
        self.catalog.check_tags(target, &tags)?;
        let (_hold, package) = self.fetch(target.domain, source).await?;
        let function = Function::new(target, package, settings, Traits::of(&tags));
        let staged = self.stage(function, None, State::Pending).await?;
        self.catalog.create(&staged.deployment, tags, |draft| publish_if(publish, draft)).await
    }

    /// Likewise for a new revision of `old`, which serves until that is ready.
    pub async fn update(
        &self,
        old: Arc<Entry>,
        Update { source, settings, publish, is_dry_run }: Update,
    ) -> Result<(Version, Arc<Entry>), ApiError> {
        let (was, target) = (&old.latest().function, old.latest().function.target());
        if old.latest().state().is_changing() {
            return Err(update_in_progress(&target));
        }
        let (_hold, package) = match source {
            Some(source) => self.fetch(target.domain, source).await?,
            None => {
                (self.preparer.code.hold(target.domain, &was.package.blob)?, was.package.clone())
            }
        };
        let function = Function::new(&target, package, settings, was.traits);
        let staged = self.stage(function, Some(&old), State::Updating).await?;
        if is_dry_run {
            return Ok((Version::Latest, old.clone()));
        }
        let replace = |draft: &mut Draft| {
            if draft.family.latest.revision_id != was.revision_id {
                return Err(update_in_progress(&target));
            }
            draft.replace(&staged.deployment);
            publish_if(publish, draft)
        };
        self.catalog.change(&target, replace).await
    }

    /// Initialises a function and, only if that works, stores it in place of `old`.
    pub async fn deploy(
        &self,
        target: &Target<'_>,
        source: Source,
        settings: Settings,
        tags: Tags,
        old: Option<&Entry>,
    ) -> Result<Arc<Deployment>, Unprepared> {
        self.catalog.check_tags(target, &tags)?;
        let (_hold, package) = self.fetch(target.domain, source).await?;
        let function = Function::new(target, package, settings, Traits::of(&tags));
        let staged = self.stage(function, old, State::Pending).await?;
        staged.deployment.template(&self.preparer).await?;
        let deployment = self.put(&staged.deployment, tags, old).await?;
        self.lend(&deployment).await;
        Ok(deployment)
    }

    /// Begins to make the templates that a change has left `entry` without. The outcome of each
    /// becomes its version's state, and each invocation reports a failure afresh.
    pub fn prepare_soon(self: &Arc<Self>, entry: &Entry) {
        for deployment in entry.versions.values().filter(|it| it.state().is_changing()) {
            let (node, deployment) = (self.clone(), deployment.clone());
            tokio::spawn(async move {
                // While the last revision takes the calls, none of them will try again.
                let mut rest = RETRY.0;
                while deployment.template(&node.preparer).await.is_err()
                    && deployment.has_elder()
                    && !deployment.is_retired()
                {
                    tokio::time::sleep(rest).await;
                    rest = (rest * 2).min(RETRY.1);
                }
                node.lend(&deployment).await;
            });
        }
    }

    /// Stores the zip of a layer, if it is a sound one.
    pub async fn keep_layer(
        &self,
        domain: &str,
        zip: &[u8],
    ) -> Result<(Hold, Vec<Line>), ApiError> {
        let turn = self.unpacking.acquire().await;
        let hold = block_in_place(|| {
            check_layer(zip).map_err(refusal).and_then(|()| self.keep(domain, zip))
        })?;
        drop(turn);
        let copies = self.spread(domain, vec![hold.blob]).await?;
        Ok((hold, copies))
    }

    async fn stage(
        &self,
        function: Function,
        old: Option<&Entry>,
        state: State,
    ) -> Result<Staged, ApiError> {
        let (code, turn) = (&self.preparer.code, self.unpacking.acquire().await);
        let _holds = code.hold_all(&function)?;
        container_of(&function).transpose()?;
        self.preparer.gather(&function).await?;
        let unpacked = block_in_place(|| {
            let unpacked = code.unpack(&function)?;
            function.settings.runtime.map(|it| self.preparer.check_runtime(it)).transpose()?;
            Ok::<_, ApiError>(unpacked)
        })?;
        drop(turn);
        let _copies = self.spread(&function.domain, function.blobs().copied().collect()).await?;
        let deployment = Deployment::new(function, self.activity(old), state).with_code(unpacked);
        Ok(Staged { deployment: deployment.into(), _holds, _copies })
    }

    /// In a cluster, puts code in a second place. Keep the result until a record names the code.
    pub(super) async fn spread(
        &self,
        domain: &str,
        blobs: Vec<Blob>,
    ) -> Result<Vec<Line>, ApiError> {
        let mut copies = Vec::new();
        if let Some(courier) = &self.preparer.courier {
            for blob in blobs {
                copies.extend(courier.spread(domain, &blob).await?);
            }
        }
        Ok(copies)
    }

    /// Likewise any template of a revision that is in the catalog. A failure is no failure of the
    /// deployment: the code is in two places, so the loss of the template would cost only time.
    pub(super) async fn lend(&self, deployment: &Deployment) {
        let function = &deployment.function;
        if let Some(courier) = &self.preparer.courier
            && let Some(template) = deployment.kept()
            && let Ok(entry) = self.catalog.get(&function.target())
            && !courier.lend(&entry, function, &template).await
        {
            let warning =
                "no other node took its template. One that needs it will fetch or make it";
            entry.activity.journal.note(None, warning);
            tracing::warn!("{}: {warning}", function.name);
        }
    }

    pub(super) fn activity(&self, old: Option<&Entry>) -> Arc<Activity> {
        old.map_or_else(|| self.catalog.activity(Uuid::new_v4()), |old| old.activity.clone())
    }

    /// Makes `deployment` the `$LATEST` of `old`, or of a new function.
    pub(super) async fn put(
        &self,
        deployment: &Arc<Deployment>,
        tags: Tags,
        old: Option<&Entry>,
    ) -> Result<Arc<Deployment>, ApiError> {
        let Some(old) = old else {
            return self
                .catalog
                .create(deployment, tags, |_| Ok(()))
                .await
                .and(Ok(deployment.clone()));
        };
        let replace = |draft: &mut Draft| {
            let revision = old.family.latest.revision_id.to_string();
            check::revision(Some(&revision), draft.family.latest.revision_id)?;
            // Only the difference, since a change to tags makes no revision and so is no conflict.
            let (was, now) = (&old.family.tags, &mut draft.family.tags);
            now.retain(|key, _| tags.contains_key(key) || !was.contains_key(key));
            now.extend(tags.into_iter().filter(|(key, value)| was.get(key) != Some(value)));
            draft.replace(deployment);
            Ok(())
        };
        self.catalog
            .change(&deployment.function.target(), replace)
            .await
            .and(Ok(deployment.clone()))
    }

    /// Stores a function's own code.
    async fn fetch(&self, domain: &str, source: Source) -> Result<(Hold, Package), ApiError> {
        let (hold, image) = match source {
            Source::Zip(zip) => (block_in_place(|| self.keep(domain, &zip))?, None),
            Source::Image(uri) => {
                let _turn = self.long_turn(domain)?;
                let (hold, container) = block_in_place(|| self.pull(domain, &uri))?;
                (hold, Some(Image { uri, container }))
            }
        };
        let blob = hold.blob;
        Ok((hold, Package { blob, image }))
    }

    fn keep(&self, domain: &str, zip: &[u8]) -> Result<Hold, ApiError> {
        let account = &self.tenants.living(domain)?.account;
        let failed = |error| ApiError::host("store the code", error);
        Ok(self.preparer.code.put(account, |mut file| file.write_all(zip).map_err(failed))?.0)
    }

    fn pull(&self, domain: &str, uri: &str) -> Result<(Hold, image::Container), ApiError> {
        let (tenant, code) = (self.tenants.living(domain)?, &self.preparer.code);
        let open = |name: &str| {
            self.vms
                .uploads
                .read(domain, &Label::try_from(name.to_owned()).map_err(ApiError::invalid)?)
        };
        let upload = uri.strip_prefix(UPLOAD).map(open).transpose()?;
        code.put(&tenant.account, |file| {
            let mut out = BufWriter::new(file);
            let mut write = || {
                let registries = &self.registries.of(&tenant)?;
                let source = match &upload {
                    Some(archive) => image::Source::Archive(archive),
                    None => image::Source::Registry { reference: uri, registries },
                };
                let scratch = code.folder(domain).map_err(ContainerError::Output)?;
                let container = write_container_image(source, &scratch, &mut out)?;
                out.flush().map_err(ContainerError::Output).and(Ok(container))
            };
            write().map_err(|error| match error {
                ContainerError::Output(cause) => ApiError::host("store the image", cause),
                _ => ApiError::invalid(error),
            })
        })
    }
}

fn publish_if(publish: bool, draft: &mut Draft) -> Result<Version, ApiError> {
    if publish { draft.publish(None) } else { Ok(Version::Latest) }
}

fn update_in_progress(target: &Target) -> ApiError {
    Kind::ResourceConflict.because(format!(
        "The operation cannot be performed at this time. An update is in progress for resource: {}",
        target.arn()
    ))
}
