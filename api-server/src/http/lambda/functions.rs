//! Creating, reading, updating, publishing and deleting functions.

use std::sync::Arc;

use jiff::Timestamp;
use quickmatch_image::Reference;
use serde::Deserialize;
use serde_json::{Value, json};

use super::configuration::configuration;
use super::paging::{self, PAGE};
use super::{Answer, Asked};
use crate::catalog::Entry;
use crate::deployment::Deployment;
use crate::error::ApiError;
use crate::function::check::{self, one_of, required};
use crate::function::request::{Changes, CodeUpdate, Creation};
use crate::function::{LATEST, Package, Settings, Target, Version};
use crate::node::{UPLOAD, Update};

/// The body of PublishVersion.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Publication {
    code_sha256: Option<String>,
    description: Option<String>,
    revision_id: Option<String>,
}

pub async fn create(asked: &Asked) -> Answer {
    let (Asked { node, domain, .. }, mut request) = (asked, asked.body::<Creation>()?);
    let name = required(request.function_name.take(), "functionName")?;
    let (target, source) = (Target::unqualified(domain, &name)?, request.source()?);
    let find_layer = |arn: &str| node.layers.find(domain, arn);
    let settings = request.changes.apply(Settings::default(), source.is_zip(), find_layer)?;
    let (tags, publish) = (request.tags.unwrap_or_default(), request.publish.unwrap_or_default());
    let (version, entry) = node.create(&target, source, settings, tags, publish).await?;
    Ok(changed(asked, &entry, version, None))
}

pub async fn get(asked: &Asked) -> Answer {
    let target = asked.target()?;
    let entry = asked.entry(&target)?;
    let (deployment, family) = (entry.version(&target)?, &entry.family);
    Ok(json!({
        "Configuration": configuration(deployment, target.qualifier),
        "Code": code(asked, &deployment.function.package),
        "Tags": Some(&family.tags).filter(|tags| !tags.is_empty()),
        "Concurrency": family.reserved.map(|count| json!({"ReservedConcurrentExecutions": count})),
    }))
}

pub async fn get_configuration(asked: &Asked) -> Answer {
    let target = asked.target()?;
    Ok(configuration(asked.entry(&target)?.version(&target)?, target.qualifier))
}

/// No function has one, and Terraform asks.
pub async fn get_code_signing(asked: &Asked) -> Answer {
    let entry = asked.entry(&asked.whole()?)?;
    Ok(json!({"FunctionName": entry.family.latest.name, "CodeSigningConfigArn": ""}))
}

pub async fn list(asked: &Asked) -> Answer {
    let choice =
        asked.parameter("FunctionVersion").map(|it| one_of(&it, "functionVersion", &["ALL"]));
    let (wants_all, marker) = (choice.transpose()?.is_some(), paging::marker::<String>(asked)?);
    let read = |text| {
        let target = Target::parse(&asked.domain, text, None).ok()?;
        Some((target.name, target.qualifier().parse().ok()?))
    };
    let first = marker
        .as_deref()
        .map_or(Some(("", Version::Latest)), read)
        .ok_or_else(paging::bad_marker)?;
    // One more than a page, and another in case the first has no version left.
    let entries = asked.node.catalog.list(&asked.domain, first.0, PAGE + 2);
    let versions = entries
        .iter()
        .flat_map(|it| it.versions.values().take(if wants_all { usize::MAX } else { 1 }));
    let onward = versions.filter(|it| (it.function.name.as_str(), it.function.version) >= first);
    let show = |it: &Arc<Deployment>| {
        let version = it.function.version.to_string();
        (
            format!("{}:{version}", it.function.name),
            configuration(it, wants_all.then_some(&version)),
        )
    };
    paging::page(asked, "Functions", onward.map(show))
}

pub async fn list_versions(asked: &Asked) -> Answer {
    let entry = asked.entry(&asked.whole()?)?;
    let onward = entry.versions.range(paging::marker(asked)?.unwrap_or(Version::Latest)..);
    paging::page(
        asked,
        "Versions",
        onward.map(|(at, it)| (at, configuration(it, Some(&at.to_string())))),
    )
}

pub async fn update_code(asked: &Asked) -> Answer {
    let (request, old) = (asked.body::<CodeUpdate>()?, latest(asked)?);
    let (was, source) = (&old.latest().function, request.code.source()?);
    check::revision(request.revision_id.as_deref(), was.revision_id)?;
    if request.architectures.is_some_and(|all| all.iter().any(|it| it != "x86_64")) {
        return Err(ApiError::unsupported("Any architecture but x86_64"));
    }
    if source.is_zip() != was.package.is_zip() {
        return Err(ApiError::invalid("A function's PackageType cannot be changed"));
    }
    let update = Update {
        source: Some(source),
        settings: was.settings.clone(),
        publish: request.publish.unwrap_or_default(),
        is_dry_run: request.dry_run.unwrap_or_default(),
    };
    let (version, entry) = asked.node.update(old, update).await?;
    let number = (version != Version::Latest).then(|| version.to_string());
    Ok(changed(asked, &entry, version, number.as_deref()))
}

pub async fn update_configuration(asked: &Asked) -> Answer {
    let (changes, old) = (asked.body::<Changes>()?, latest(asked)?);
    let (was, find_layer) =
        (&old.latest().function, |arn: &str| asked.node.layers.find(&asked.domain, arn));
    check::revision(changes.revision_id.as_deref(), was.revision_id)?;
    let settings = changes.apply(was.settings.clone(), was.package.is_zip(), find_layer)?;
    let update = Update { source: None, settings, publish: false, is_dry_run: false };
    let (version, entry) = asked.node.update(old, update).await?;
    Ok(changed(asked, &entry, version, None))
}

pub async fn publish(asked: &Asked) -> Answer {
    let (Publication { code_sha256, description, revision_id }, target) =
        (asked.body()?, asked.whole()?);
    let published = asked.node.catalog.change(&target, |draft| {
        check::revision(revision_id.as_deref(), draft.family.latest.revision_id)?;
        let current = draft.family.latest.package.code_sha256();
        if code_sha256.is_some_and(|given| given != current) {
            return Err(ApiError::invalid(format!(
                "CodeSHA256 is different from current CodeSHA256 in $LATEST ({current}). Please try \
                 again with the CodeSHA256 in $LATEST."
            )));
        }
        draft.publish(description)
    });
    let (version, entry) = published.await?;
    Ok(changed(asked, &entry, version, Some(&version.to_string())))
}

pub async fn delete(asked: &Asked) -> Answer {
    let target = asked.target()?;
    asked.entry(&target)?;
    match target.qualifier.map(str::parse) {
        None => asked.node.catalog.delete(&target).await?,
        Some(Ok(Version::Latest)) => {
            return Err(ApiError::invalid(
                "$LATEST version cannot be deleted without deleting the function.",
            ));
        }
        Some(Ok(version)) => asked.change(&target, |draft| draft.unpublish(version)).await?,
        Some(Err(_)) => {
            return Err(ApiError::invalid("Deletion of aliases is not currently supported."));
        }
    }
    Ok(Value::Null)
}

/// The function that an update is for.
fn latest(asked: &Asked) -> Result<Arc<Entry>, ApiError> {
    let target = asked.target()?;
    if target.qualifier() != LATEST {
        return Err(ApiError::invalid("Only $LATEST can be updated"));
    }
    asked.entry(&target)
}

/// Describes what a change has made, and then has its templates made.
fn changed(asked: &Asked, entry: &Entry, version: Version, qualifier: Option<&str>) -> Value {
    let reply = configuration(entry.versions.get(&version).unwrap_or(entry.latest()), qualifier);
    asked.node.prepare_soon(entry);
    reply
}

/// Lambda's `FunctionCodeLocation`.
fn code(asked: &Asked, package: &Package) -> Value {
    let Some(image) = &package.image else {
        let location = asked.node.links.code(&asked.domain, &package.blob, Timestamp::now());
        return json!({"RepositoryType": "S3", "Location": location});
    };
    let pinned = image.uri.parse::<Reference>().ok().filter(|_| !image.uri.starts_with(UPLOAD));
    let pinned = pinned.map(|it| it.pinned(&image.container.digest));
    json!({"RepositoryType": "ECR", "ImageUri": image.uri, "ResolvedImageUri": pinned})
}
