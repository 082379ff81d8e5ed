//! Reserved and provisioned concurrency, and the account's limits.

use quickmatch_image::{MAX_UNZIPPED_BYTES, MAX_ZIP_BYTES};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answer, Asked, paging};
use crate::catalog::{Draft, Entry};
use crate::cluster::Subject;
use crate::error::{ApiError, Kind};
use crate::function::check::{required, within};
use crate::function::{self, Provisioned, Target, Version};
use crate::survey::{Query, survey};

/// No quota is larger.
const MOST: u32 = 1_000_000;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Request {
    reserved_concurrent_executions: Option<i64>,
    provisioned_concurrent_executions: Option<i64>,
}

pub async fn account_settings(Asked { node, domain, .. }: &Asked) -> Answer {
    let (tenant, usage) = (node.tenants.living(domain)?, node.catalog.usage(domain));
    let concurrency = node.catalog.concurrency(&tenant);
    Ok(json!({
        "AccountLimit": {
            "TotalCodeSize": u64::from(tenant.account.quotas.code_mib) << 20,
            "CodeSizeUnzipped": MAX_UNZIPPED_BYTES,
            "CodeSizeZipped": MAX_ZIP_BYTES,
            "ConcurrentExecutions": concurrency,
            "UnreservedConcurrentExecutions": concurrency.saturating_sub(usage.promised),
        },
        "AccountUsage": {"TotalCodeSize": node.preparer.code.bytes(domain), "FunctionCount": usage.functions},
    }))
}

pub async fn reserved(asked: &Asked) -> Answer {
    Ok(json!({"ReservedConcurrentExecutions": asked.entry(&asked.whole()?)?.family.reserved}))
}

pub async fn reserve(asked: &Asked) -> Answer {
    let field = "reservedConcurrentExecutions";
    let count = required(asked.body::<Request>()?.reserved_concurrent_executions, field)?;
    let count = within(count, field, 0..=MOST)?;
    asked.change(&asked.whole()?, |draft| Ok(draft.family.reserved.replace(count))).await?;
    Ok(json!({"ReservedConcurrentExecutions": count}))
}

pub async fn unreserve(asked: &Asked) -> Answer {
    asked
        .change(&asked.whole()?, |draft| Ok(draft.family.reserved.take()))
        .await
        .and(Ok(Value::Null))
}

/// One qualifier's, or with `List` those of all.
pub async fn provisioned(asked: &Asked) -> Answer {
    let standing = &standing(asked, &asked.target()?).await?;
    if asked.parameter("List").is_some() {
        return paging::attached(asked, "ProvisionedConcurrencyConfigs", |entry, target, _| {
            show(standing, entry, target)
        });
    }
    let target = qualified(asked)?;
    show(standing, &*asked.entry(&target)?, &target).ok_or_else(|| {
        Kind::ProvisionedConcurrencyConfigNotFound
            .because("No Provisioned Concurrency Config found for this function")
    })
}

pub async fn provision(asked: &Asked) -> Answer {
    let (target, field) = (qualified(asked)?, "provisionedConcurrentExecutions");
    let count = required(asked.body::<Request>()?.provisioned_concurrent_executions, field)?;
    let wanted =
        Provisioned { count: within(count, field, 1..=MOST)?, last_modified: function::now() };
    let provision = |draft: &mut Draft| {
        if draft.family.shares(target.qualifier()).iter().any(|it| it.0 == Version::Latest) {
            return Err(ApiError::invalid(
                "Provisioned Concurrency Configs cannot be applied to unpublished function versions.",
            ));
        }
        Ok(draft.attached(&target).provisioned.replace(wanted))
    };
    let (_, entry) = asked.node.catalog.change(&target, provision).await?;
    Ok(show(&standing(asked, &target).await?, &entry, &target).into())
}

pub async fn unprovision(asked: &Asked) -> Answer {
    let target = qualified(asked)?;
    asked
        .change(&target, |draft| Ok(draft.attached(&target).provisioned.take()))
        .await
        .and(Ok(Value::Null))
}

fn qualified(asked: &Asked) -> Result<Target<'_>, ApiError> {
    let target = asked.target()?;
    required(target.qualifier, "qualifier").and(Ok(target))
}

/// For each version on each node, how many instances it has, and why it lacks more.
type Standing = Vec<(Version, usize, Option<String>)>;

async fn standing(Asked { node, .. }: &Asked, target: &Target<'_>) -> Result<Standing, ApiError> {
    let query = Query::Standbys(Subject::of(&*node.catalog.get(target)?, Version::Latest));
    Ok(survey::<Standing>(node, query).await?.into_iter().flat_map(|it| it.1).collect())
}

fn show(standing: &Standing, entry: &Entry, target: &Target) -> Option<Value> {
    let Provisioned { count, last_modified } =
        entry.family.attached.get(target.qualifier())?.provisioned.as_ref()?;
    let (mut missing, mut failure) = (0, None);
    for (version, wanted) in entry.standbys(target.qualifier()) {
        let own = || standing.iter().filter(|it| it.0 == version.function.version);
        missing += wanted.saturating_sub(own().map(|it| it.1).sum());
        failure = failure.or(own().find_map(|it| it.2.as_ref()));
    }
    let available = (*count as usize).saturating_sub(missing);
    Some(json!({
        "FunctionArn": target.arn(),
        "RequestedProvisionedConcurrentExecutions": count,
        "AvailableProvisionedConcurrentExecutions": available,
        "AllocatedProvisionedConcurrentExecutions": available,
        "Status": match (missing, &failure) {
            (0, _) => "READY",
            (_, None) => "IN_PROGRESS",
            (_, Some(_)) => "FAILED",
        },
        "StatusReason": failure.filter(|_| missing > 0),
        "LastModified": last_modified,
    }))
}
