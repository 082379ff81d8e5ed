//! Making and changing function URLs. Calls to them are in `visit`.

use axum::http::HeaderValue;
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{Answer, Asked, paging};
use crate::catalog::Draft;
use crate::error::{ApiError, Kind};
use crate::function::check::{one_of, required, short_list, within};
use crate::function::{Cors, LATEST, Target, Url, Version};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Request {
    auth_type: Option<String>,
    invoke_mode: Option<String>,
    cors: Option<Cors>,
}

pub async fn create(asked: &Asked) -> Answer {
    let (request, target) = (asked.body::<Request>()?, asked.target()?);
    required(request.auth_type.as_ref(), "authType")?;
    if let Ok(Version::Published(number)) = target.qualifier().parse() {
        return Err(ApiError::constraint(number, "qualifier", "be an alias"));
    }
    let create = |draft: &mut Draft| {
        if draft.attached(&target).url.is_some() {
            return Err(Kind::ResourceConflict.because(format!(
                "Failed to create function url config for [functionArn = {}]. Error message:  FunctionUrlConfig exists for this Lambda function",
                target.arn()
            )));
        }
        let id = Uuid::new_v4().simple().to_string();
        let blank = Url {
            id,
            is_public: false,
            streams: false,
            cors: None,
            created: now(),
            last_modified: now(),
        };
        Ok(show(asked, &target, draft.attached(&target).url.insert(request.apply(blank)?)))
    };
    asked.change(&target, create).await
}

pub async fn get(asked: &Asked) -> Answer {
    let target = asked.target()?;
    let entry = asked.entry(&target)?;
    Ok(show(
        asked,
        &target,
        entry.attached(&target)?.and_then(|it| it.url.as_ref()).ok_or_else(not_found)?,
    ))
}

pub async fn update(asked: &Asked) -> Answer {
    let (request, target) = (asked.body::<Request>()?, asked.target()?);
    let update = |draft: &mut Draft| {
        let url = &mut draft.attached(&target).url;
        let new = request.apply(url.take().ok_or_else(not_found)?)?;
        Ok(show(asked, &target, url.insert(new)))
    };
    asked.change(&target, update).await
}

pub async fn delete(asked: &Asked) -> Answer {
    let target = asked.target()?;
    asked
        .change(&target, |draft| draft.attached(&target).url.take().ok_or_else(not_found))
        .await
        .and(Ok(Value::Null))
}

pub async fn list(asked: &Asked) -> Answer {
    paging::attached(asked, "FunctionUrlConfigs", |_, target, it| {
        Some(show(asked, target, it.url.as_ref()?))
    })
}

impl Request {
    fn apply(self, mut url: Url) -> Result<Url, ApiError> {
        if let Some(kind) = self.auth_type {
            url.is_public = one_of(&kind, "authType", &["NONE", "AWS_IAM"])? == "NONE";
        }
        if let Some(mode) = self.invoke_mode {
            url.streams =
                one_of(&mode, "invokeMode", &["BUFFERED", "RESPONSE_STREAM"])? != "BUFFERED";
        }
        if let Some(cors) = self.cors {
            check(&cors)?;
            url.cors = Some(cors).filter(|it| *it != Cors::default());
        }
        Ok(Url { last_modified: now(), ..url })
    }
}

fn check(cors: &Cors) -> Result<(), ApiError> {
    for (list, field, count, length) in [
        (&cors.allow_headers, "cors.allowHeaders", 100, 1024),
        (&cors.allow_methods, "cors.allowMethods", 6, 7),
        (&cors.allow_origins, "cors.allowOrigins", 100, 253),
        (&cors.expose_headers, "cors.exposeHeaders", 100, 1024),
    ] {
        short_list(list, field, count, length)?;
        if let Some(bad) = list.iter().find(|text| HeaderValue::from_str(text).is_err()) {
            return Err(ApiError::constraint(bad, field, "have no control character"));
        }
    }
    within(cors.max_age.unwrap_or(0).into(), "cors.maxAge", 0..=86_400).map(drop)
}

fn now() -> String {
    format!("{:.6}", jiff::Timestamp::now())
}

fn not_found() -> ApiError {
    Kind::ResourceNotFound.because("The resource you requested does not exist.")
}

fn show(asked: &Asked, target: &Target, url: &Url) -> Value {
    json!({
        "FunctionUrl": asked.node.links.function(&url.id),
        "FunctionArn": Target { qualifier: target.qualifier.filter(|&it| it != LATEST), ..*target }.arn(),
        "AuthType": if url.is_public { "NONE" } else { "AWS_IAM" },
        "InvokeMode": if url.streams { "RESPONSE_STREAM" } else { "BUFFERED" },
        "Cors": url.cors,
        "CreationTime": url.created,
        "LastModifiedTime": url.last_modified,
    })
}
