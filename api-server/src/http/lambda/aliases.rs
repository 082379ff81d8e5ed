//! Aliases, and their weights.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{Answer, Asked, paging};
use crate::catalog::Draft;
use crate::error::{ApiError, Kind};
use crate::function::check::{self, no_longer, required};
use crate::function::{Alias, Target, Version, is_word};

/// The body of CreateAlias and of UpdateAlias.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Request {
    name: Option<String>,
    function_version: Option<String>,
    description: Option<String>,
    routing_config: Option<Routing>,
    revision_id: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Routing {
    additional_version_weights: Option<BTreeMap<String, f64>>,
}

pub async fn create(asked: &Asked) -> Answer {
    let (mut request, function) = (asked.body::<Request>()?, asked.whole()?);
    let name = required(request.name.take(), "name")?;
    let target = function.at(checked(&name)?);
    required(request.function_version.as_ref(), "functionVersion")?;
    let create = |draft: &mut Draft| {
        if draft.family.aliases.contains_key(&name) {
            return Err(
                Kind::ResourceConflict.because(format!("Alias already exists: {}", target.arn()))
            );
        }
        let blank = Alias {
            version: Version::Latest,
            additional: None,
            description: String::new(),
            revision_id: Uuid::nil(),
        };
        request.apply(draft, &target, blank)
    };
    asked.change(&function, create).await
}

pub async fn get(asked: &Asked) -> Answer {
    let (function, target) = targets(asked)?;
    let entry = asked.entry(&function)?;
    Ok(show(
        &target,
        entry.family.aliases.get(target.qualifier()).ok_or_else(|| not_found(&target))?,
    ))
}

pub async fn update(asked: &Asked) -> Answer {
    let (request, (function, target)) = (asked.body::<Request>()?, targets(asked)?);
    let update = |draft: &mut Draft| {
        let old =
            draft.family.aliases.get(target.qualifier()).ok_or_else(|| not_found(&target))?.clone();
        check::revision(request.revision_id.as_deref(), old.revision_id)?;
        request.apply(draft, &target, old)
    };
    asked.change(&function, update).await
}

/// As on Lambda, one that does not exist is no error.
pub async fn delete(asked: &Asked) -> Answer {
    let (function, target) = targets(asked)?;
    let delete = |draft: &mut Draft| {
        draft.family.aliases.remove(target.qualifier());
        draft.family.attached.remove(target.qualifier());
        Ok(Value::Null)
    };
    asked.change(&function, delete).await
}

pub async fn list(asked: &Asked) -> Answer {
    let (function, wanted) = (asked.whole()?, asked.parameter("FunctionVersion"));
    let (entry, first) =
        (asked.entry(&function)?, paging::marker::<String>(asked)?.unwrap_or_default());
    let onward = entry.family.aliases.range(first..);
    let onward = onward
        .filter(|(_, it)| wanted.as_ref().is_none_or(|wanted| it.version.to_string() == *wanted));
    paging::page(asked, "Aliases", onward.map(|(name, it)| (name, show(&function.at(name), it))))
}

impl Request {
    /// Lays it over `alias`, and puts the result in `draft`.
    fn apply(self, draft: &mut Draft, target: &Target, mut alias: Alias) -> Answer {
        let version = |text: &str| match text.parse() {
            Ok(version) if draft.has(version) => Ok(version),
            Ok(_) => Err(target.at(text).not_found()),
            Err(_) => Err(ApiError::constraint(text, "functionVersion", "be $LATEST or a number")),
        };
        if let Some(text) = &self.function_version {
            alias.version = version(text)?;
        }
        if let Some(routing) = self.routing_config {
            let weights = routing.additional_version_weights.unwrap_or_default();
            if weights.len() > 1 {
                return Err(ApiError::invalid(
                    "Number of items in AdditionalVersionWeights cannot be greater than 1",
                ));
            }
            alias.additional = weights
                .iter()
                .next()
                .map(|(text, &share)| version(text).map(|it| (it, share)))
                .transpose()?;
        }
        match alias.additional {
            Some((_, share)) if !(0.0..=1.0).contains(&share) => {
                return Err(ApiError::constraint(
                    share,
                    "routingConfig.additionalVersionWeights",
                    "be 0 to 1",
                ));
            }
            Some((other, _)) if [other, alias.version].contains(&Version::Latest) => {
                return Err(ApiError::invalid(
                    "$LATEST is not supported for an alias pointing to more than 1 version",
                ));
            }
            Some((other, _)) if other == alias.version => {
                return Err(ApiError::invalid(format!(
                    "Invalid function version {other}. Function version {other} is already included in routing configuration."
                )));
            }
            _ => {}
        }
        if alias.version == Version::Latest && draft.attached(target).provisioned.is_some() {
            return Err(ApiError::invalid(
                "An alias with provisioned concurrency cannot point to $LATEST",
            ));
        }
        alias.description = self.description.unwrap_or(alias.description);
        no_longer(&alias.description, "description", 256)?;
        alias.revision_id = Uuid::new_v4();
        let shown = show(target, &alias);
        draft.family.aliases.insert(target.qualifier().into(), alias);
        Ok(shown)
    }
}

/// The function in the path, and the alias.
fn targets(asked: &Asked) -> Result<(Target<'_>, Target<'_>), ApiError> {
    let function = asked.whole()?;
    Ok((function, function.at(checked(asked.part("alias"))?)))
}

fn checked(name: &str) -> Result<&str, ApiError> {
    let is_sound = is_word(name, 128) && !name.bytes().all(|byte| byte.is_ascii_digit());
    let must = "be 1 to 128 letters, digits, hyphens and underscores, and not a number";
    is_sound.then_some(name).ok_or_else(|| ApiError::constraint(name, "name", must))
}

fn not_found(target: &Target) -> ApiError {
    Kind::ResourceNotFound.because(format!("Cannot find alias arn: {}", target.arn()))
}

fn show(target: &Target, alias: &Alias) -> Value {
    let routing =
        |(version, share): (Version, f64)| json!({"AdditionalVersionWeights": {version: share}});
    json!({
        "AliasArn": target.arn(),
        "Name": target.qualifier,
        "FunctionVersion": alias.version,
        "Description": alias.description,
        "RoutingConfig": alias.additional.map(routing),
        "RevisionId": alias.revision_id,
    })
}
