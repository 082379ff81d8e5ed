//! Deploying a function from a template that was made elsewhere.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::sync::Arc;

use quickmatch_image::MAX_ZIP_BYTES;
use quickmatch_snapshotd::{Manifest, Part, Progress, Template};
use tokio::task::block_in_place;

use super::Node;
use crate::code::{Blob, Hold};
use crate::deployment::{Deployment, State};
use crate::error::{ApiError, Kind};
use crate::function::{Function, Target, Version};
use crate::preparer::Unprepared;
use crate::templates::{Details, Origin, SavedFunction, refusal};
use crate::versioned::Versioned;

const DOING: &str = "deploy from the template";

impl Node {
    /// Deploys the function that `template` is of, as a new `$LATEST`. It starts from that template
    /// if it can, and then needs no runtime of this host's.
    pub async fn install(&self, template: &Template) -> Result<Arc<Deployment>, ApiError> {
        let (failed, domain, manifest) = (refusal(DOING), template.domain(), template.manifest());
        let Details { created_at, origin: Origin::Function(saved) } =
            Details::of(&manifest).map_err(&failed)?
        else {
            return Err(Kind::ResourceConflict.because("The template is not a function's"));
        };
        let Function { name, version, package, settings, traits, .. } =
            saved.function().map_err(&failed)?;
        settings.check(package.is_zip())?;
        let target = Target::unqualified(domain.as_str(), &name)?;
        let (old, function) =
            (self.catalog.get(&target).ok(), Function::new(&target, package, settings, traits));

        let turn = self.unpacking.acquire().await;
        let _holds = block_in_place(|| self.keep_sources(template, &function))?;
        let restamp = || {
            let saved =
                SavedFunction { function: function.to_value()?, runtime_image: None, ..saved };
            let details = Details { created_at, origin: Origin::Function(saved) }.to_value()?;
            let (manifest, lender) =
                (Manifest { details, parts: manifest.parts.clone() }, template.lender.clone());
            self.templates.pull(domain, manifest, lender, None, &Progress::default())
        };
        // The memory of a published version holds its number.
        let own = (version == Version::Latest)
            .then(|| block_in_place(restamp))
            .transpose()
            .map_err(&failed)?;
        drop(turn);
        let _copies = self.spread(&function.domain, function.blobs().copied().collect()).await?;

        let deployment = Deployment::new(function, self.activity(old.as_deref()), State::Pending);
        let deployment = Arc::new(deployment.with_template(own));
        deployment.template(&self.preparer).await.map_err(|unprepared| match unprepared {
            Unprepared::Host(error) => error,
            Unprepared::Init(_) => ApiError::invalid(
                "The template cannot be used on this host, and its function failed to initialise",
            ),
        })?;
        let mut tags = old.as_ref().map(|old| old.family.tags.clone()).unwrap_or_default();
        traits.write(&mut tags);
        self.put(&deployment, tags, old.as_deref()).await?;
        self.lend(&deployment).await;
        Ok(deployment)
    }

    /// Stores the code and the layers that `template` carries.
    fn keep_sources(
        &self,
        template: &Template,
        function: &Function,
    ) -> Result<Vec<Hold>, ApiError> {
        let (failed, code) = (refusal(DOING), &self.preparer.code);
        let account = &self.tenants.living(&function.domain)?.account;
        let copy = || {
            let mut all = tempfile::tempfile_in(code.folder(&function.domain)?)?;
            self.templates.export(template, Part::Zip, &mut all)?;
            all.rewind().and(Ok(all))
        };
        let all: File = copy().map_err(&failed)?;
        let most = if function.package.is_zip() { MAX_ZIP_BYTES } else { u64::MAX };
        let keep = |blob: &Blob| {
            let write =
                |mut file: &File| io::copy(&mut (&all).take(blob.size.min(most)), &mut file);
            let (hold, _) = code.put(account, |file| write(file).map_err(&failed))?;
            let wrong =
                || Kind::ResourceConflict.because("The template's code is not its function's");
            (hold.blob == *blob).then_some(hold).ok_or_else(wrong)
        };
        function.blobs().map(keep).collect()
    }
}
