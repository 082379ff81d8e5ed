//! Layers.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::{Answer, Asked, paging};
use crate::error::{ApiError, Kind};
use crate::function;
use crate::function::check::{no_longer, one_of, required, short_list};
use crate::function::request::{Code, Source};
use crate::layers::{Layer, LayerName, LayerVersion};

/// The body of PublishLayerVersion.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Request {
    content: Option<Code>,
    description: Option<String>,
    license_info: Option<String>,
    compatible_runtimes: Option<Vec<String>>,
    compatible_architectures: Option<Vec<String>>,
}

pub async fn publish(asked: &Asked) -> Answer {
    let (request, name) = (asked.body::<Request>()?, name(asked)?);
    let (description, license) = (request.description.unwrap_or_default(), request.license_info);
    let runtimes = request.compatible_runtimes.unwrap_or_default();
    let architectures = request.compatible_architectures.unwrap_or_default();
    no_longer(&description, "description", 256)?;
    no_longer(license.as_deref().unwrap_or_default(), "licenseInfo", 512)?;
    short_list(&runtimes, "compatibleRuntimes", 15, 32)?;
    short_list(&architectures, "compatibleArchitectures", 2, 8)?;
    for architecture in &architectures {
        one_of(architecture, "compatibleArchitectures", &["x86_64", "arm64"])?;
    }
    let content = required(request.content, "content")?;
    let Source::Zip(zip) = block_in_place(|| content.source())? else {
        return Err(ApiError::invalid("A layer's Content is a ZipFile"));
    };
    let (hold, _copies) = asked.node.keep_layer(&asked.domain, &zip).await?;
    let version = LayerVersion {
        blob: hold.blob,
        created: function::now(),
        description,
        license,
        runtimes,
        architectures,
    };
    let number = asked.node.layers.publish(&name, version.clone()).await?;
    Ok(describe(asked, &name, number, &version))
}

pub async fn get(asked: &Asked) -> Answer {
    find(asked, &name(asked)?, number(asked)?)
}

pub async fn delete(asked: &Asked) -> Answer {
    asked.node.layers.unpublish(&name(asked)?, number(asked)?).await.and(Ok(Value::Null))
}

/// With `Arn` it is GetLayerVersionByArn.
pub async fn list(asked: &Asked) -> Answer {
    if let Some(arn) = asked.parameter("Arn") {
        let (name, number) = LayerName::parse_version(&asked.domain, &arn)?;
        return find(asked, &name, number);
    }
    let (all, first) = (
        asked.node.layers.list(&asked.domain),
        paging::marker::<String>(asked)?.unwrap_or_default(),
    );
    let onward = all.iter().filter(|(name, _)| *name >= first).filter_map(|(text, layer)| {
        let name = LayerName { domain: &asked.domain, name: text };
        let (_, latest) = matching(asked, name, layer, u32::MAX).next()?;
        Some((
            text,
            json!({"LayerName": text, "LayerArn": name.arn(None), "LatestMatchingVersion": latest}),
        ))
    });
    paging::page(asked, "Layers", onward)
}

pub async fn list_versions(asked: &Asked) -> Answer {
    let (name, first) = (name(asked)?, paging::marker(asked)?.unwrap_or(u32::MAX));
    paging::page(
        asked,
        "LayerVersions",
        matching(asked, name, &asked.node.layers.get(&name), first),
    )
}

fn name(asked: &Asked) -> Result<LayerName<'_>, ApiError> {
    LayerName::parse(&asked.domain, asked.part("name"))
}

fn number(asked: &Asked) -> Result<u32, ApiError> {
    let text = asked.part("version");
    text.parse().map_err(|_| ApiError::constraint(text, "versionNumber", "be a version's number"))
}

fn find(asked: &Asked, name: &LayerName, number: u32) -> Answer {
    let missing = || Kind::ResourceNotFound.because("The resource you requested does not exist.");
    Ok(describe(
        asked,
        name,
        number,
        asked.node.layers.get(name).versions.get(&number).ok_or_else(missing)?,
    ))
}

/// The versions that the query's filters pass, from `first` down.
fn matching(
    asked: &Asked,
    name: LayerName,
    layer: &Layer,
    first: u32,
) -> impl Iterator<Item = (u32, Value)> {
    let (runtime, architecture) =
        (asked.parameter("CompatibleRuntime"), asked.parameter("CompatibleArchitecture"));
    let has = |list: &[String], wanted: &Option<String>| {
        wanted.as_ref().is_none_or(|it| list.contains(it))
    };
    let versions = layer.versions.range(..=first).rev();
    let versions = versions.filter(move |(_, it)| {
        has(&it.runtimes, &runtime) && has(&it.architectures, &architecture)
    });
    versions.map(move |(&number, version)| (number, summarise(&name, number, version)))
}

fn summarise(name: &LayerName, number: u32, version: &LayerVersion) -> Value {
    json!({
        "LayerVersionArn": name.arn(Some(number)),
        "Version": number,
        "Description": version.description,
        "CreatedDate": version.created,
        "LicenseInfo": version.license,
        "CompatibleRuntimes": Some(&version.runtimes).filter(|it| !it.is_empty()),
        "CompatibleArchitectures": Some(&version.architectures).filter(|it| !it.is_empty()),
    })
}

fn describe(asked: &Asked, name: &LayerName, number: u32, version: &LayerVersion) -> Value {
    let (mut reply, blob) = (summarise(name, number, version), &version.blob);
    let location = asked.node.links.code(name.domain, blob, Timestamp::now());
    reply["LayerArn"] = name.arn(None).into();
    reply["Content"] =
        json!({"Location": location, "CodeSha256": blob.base64(), "CodeSize": blob.size});
    reply
}
