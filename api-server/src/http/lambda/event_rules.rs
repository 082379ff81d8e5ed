//! Lambda's `FunctionEventInvokeConfig`: retries, the age limit and destinations.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answer, Asked, paging};
use crate::catalog::Draft;
use crate::error::{ApiError, Kind, excerpt};
use crate::function::check::within;
use crate::function::{EventRules, Target};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Request {
    maximum_retry_attempts: Option<i64>,
    maximum_event_age_in_seconds: Option<i64>,
    destination_config: Option<Destinations>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Destinations {
    on_success: Option<Destination>,
    on_failure: Option<Destination>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Destination {
    destination: Option<String>,
}

pub async fn get(asked: &Asked) -> Answer {
    let target = asked.target()?;
    let entry = asked.entry(&target)?;
    let rules = entry.attached(&target)?.and_then(|it| it.events.as_ref());
    Ok(show(&target, rules.ok_or_else(|| not_found(&target))?))
}

/// What is not given goes back to its default.
pub async fn put(asked: &Asked) -> Answer {
    write(asked, |_| Some(EventRules::default())).await
}

/// What is not given stays.
pub async fn update(asked: &Asked) -> Answer {
    write(asked, |old| old).await
}

pub async fn delete(asked: &Asked) -> Answer {
    let target = asked.target()?;
    let delete =
        |draft: &mut Draft| draft.attached(&target).events.take().ok_or_else(|| not_found(&target));
    asked.change(&target, delete).await.and(Ok(Value::Null))
}

pub async fn list(asked: &Asked) -> Answer {
    paging::attached(asked, "FunctionEventInvokeConfigs", |_, target, it| {
        Some(show(target, it.events.as_ref()?))
    })
}

async fn write(asked: &Asked, base: fn(Option<EventRules>) -> Option<EventRules>) -> Answer {
    let (request, target) = (asked.body::<Request>()?, asked.target()?);
    let write = |draft: &mut Draft| {
        let mut rules =
            base(draft.attached(&target).events.take()).ok_or_else(|| not_found(&target))?;
        if let Some(count) = request.maximum_retry_attempts {
            rules.retries = Some(within(count, "maximumRetryAttempts", 0..=2)?);
        }
        if let Some(seconds) = request.maximum_event_age_in_seconds {
            rules.max_age_s = Some(within(seconds, "maximumEventAgeInSeconds", 60..=21_600)?);
        }
        let Destinations { on_success, on_failure } =
            request.destination_config.unwrap_or_default();
        for (given, arn) in
            [(on_success, &mut rules.on_success), (on_failure, &mut rules.on_failure)]
        {
            if let Some(Destination { destination }) = given {
                *arn = destination.filter(|it| !it.is_empty());
                arn.iter().try_for_each(|arn| check_destination(asked, &target, arn))?;
            }
        }
        rules.last_modified = Timestamp::now().as_millisecond() as f64 / 1e3;
        Ok(show(&target, draft.attached(&target).events.insert(rules)))
    };
    asked.change(&target, write).await
}

fn check_destination(asked: &Asked, source: &Target, arn: &str) -> Result<(), ApiError> {
    if !arn.starts_with("arn:aws:lambda:") {
        return Err(ApiError::unsupported(format!(
            "A destination that is not a function, such as {},",
            excerpt(arn)
        )));
    }
    let target = Target::parse(&asked.domain, arn, None)?;
    if (target.name, target.qualifier()) == (source.name, source.qualifier()) {
        return Err(ApiError::invalid(
            "You can't specify the function as a destination for itself.",
        ));
    }
    asked
        .entry(&target)
        .map(drop)
        .map_err(|_| ApiError::invalid(format!("The destination ARN {arn} is invalid.")))
}

fn not_found(target: &Target) -> ApiError {
    Kind::ResourceNotFound
        .because(format!("The function {} doesn't have an EventInvokeConfig", target.arn()))
}

fn show(target: &Target, rules: &EventRules) -> Value {
    json!({
        "FunctionArn": target.at(target.qualifier()).arn(),
        "LastModified": rules.last_modified,
        "MaximumRetryAttempts": rules.retries,
        "MaximumEventAgeInSeconds": rules.max_age_s,
        "DestinationConfig": {
            "OnSuccess": {"Destination": rules.on_success},
            "OnFailure": {"Destination": rules.on_failure},
        },
    })
}
