//! A function's tags.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answer, Asked};
use crate::catalog::Draft;
use crate::function::Tags;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Request {
    tags: Tags,
}

pub async fn list(asked: &Asked) -> Answer {
    Ok(json!({"Tags": asked.entry(&asked.whole()?)?.family.tags}))
}

pub async fn add(asked: &Asked) -> Answer {
    let Request { tags } = asked.body()?;
    let add = |draft: &mut Draft| {
        draft.family.tags.extend(tags);
        Ok(Value::Null)
    };
    asked.change(&asked.whole()?, add).await
}

pub async fn remove(asked: &Asked) -> Answer {
    let remove = |draft: &mut Draft| {
        let pairs = form_urlencoded::parse(asked.uri.query().unwrap_or_default().as_bytes());
        pairs
            .filter(|(name, _)| name == "tagKeys")
            .for_each(|(_, key)| _ = draft.family.tags.remove(&*key));
        Ok(Value::Null)
    };
    asked.change(&asked.whole()?, remove).await
}
