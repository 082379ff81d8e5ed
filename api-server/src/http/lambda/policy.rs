//! A function's resource policy, which is kept for the tools that expect one and grants nothing.

use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{Answer, Asked, WARNING};
use crate::account::is_account_id;
use crate::catalog::Draft;
use crate::error::{Kind, excerpt};
use crate::function::check::{self, Pattern, matching, required, whole};
use crate::function::{Family, Target};

/// Lambda's limit.
const MAX_BYTES: usize = 20_480;

const NOT_ENFORCED: &str = "The permission is stored but not enforced: only the function's own \
                            account can invoke it, except through a URL whose AuthType is NONE.";

static STATEMENT_ID: Pattern = Pattern::new(|| whole(r"[a-zA-Z0-9_.\-]{1,100}"));
static ACTION: Pattern = Pattern::new(|| whole("lambda:[*]|lambda:[a-zA-Z]+|[*]"));
static PRINCIPAL: Pattern = Pattern::new(|| whole(r"[^\s]+"));

/// The body of AddPermission.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Request {
    statement_id: Option<String>,
    action: Option<String>,
    principal: Option<String>,
    source_arn: Option<String>,
    source_account: Option<String>,
    event_source_token: Option<String>,
    #[serde(rename = "PrincipalOrgID")]
    principal_org_id: Option<String>,
    function_url_auth_type: Option<String>,
    invoked_via_function_url: Option<bool>,
    revision_id: Option<String>,
}

pub async fn get(asked: &Asked) -> Answer {
    let target = asked.target()?;
    let entry = asked.entry(&target)?;
    let statements = entry.attached(&target)?.map(|it| &it.statements).filter(|it| !it.is_empty());
    let statements = statements.ok_or_else(|| {
        Kind::ResourceNotFound.because("The resource you requested does not exist.")
    })?;
    Ok(json!({"Policy": document(statements), "RevisionId": revision(&entry.family, &target)}))
}

pub async fn add(asked: &Asked) -> Answer {
    let (mut request, target) = (asked.body::<Request>()?, asked.target()?);
    let (expected, statement) = (request.revision_id.take(), request.statement(&target)?);
    let add = |draft: &mut Draft| {
        check::revision(expected.as_deref(), revision(&draft.family, &target))?;
        let statements = &mut draft.attached(&target).statements;
        if statements.iter().any(|it| it["Sid"] == statement["Sid"]) {
            return Err(Kind::ResourceConflict.because(format!(
                "The statement id ({}) provided already exists. Please provide a new statement id, or remove the existing statement.",
                statement["Sid"].as_str().unwrap_or_default()
            )));
        }
        statements.push(statement.clone());
        match document(statements).len() {
            ..=MAX_BYTES => Ok(()),
            size => Err(Kind::PolicyLengthExceeded.because(format!(
                "The final policy size ({size}) is bigger than the limit ({MAX_BYTES})."
            ))),
        }
    };
    let ((), entry) = asked.node.catalog.change(&target, add).await?;
    entry.activity.journal.note(None, NOT_ENFORCED);
    Ok(json!({"Statement": statement.to_string(), WARNING: NOT_ENFORCED}))
}

pub async fn remove(asked: &Asked) -> Answer {
    let (target, id) = (asked.target()?, asked.part("statement"));
    let remove = |draft: &mut Draft| {
        check::revision(
            asked.parameter("RevisionId").as_deref(),
            revision(&draft.family, &target),
        )?;
        let statements = &mut draft.attached(&target).statements;
        let place = statements.iter().position(|it| it["Sid"] == id).ok_or_else(|| {
            Kind::ResourceNotFound
                .because(format!("Statement {} is not found in resource policy.", excerpt(id)))
        })?;
        Ok(statements.remove(place))
    };
    asked.change(&target, remove).await.and(Ok(Value::Null))
}

impl Request {
    /// In IAM's words, from which Terraform reads its arguments back.
    fn statement(self, target: &Target) -> Answer {
        let checked = |text: Option<String>, field, pattern| {
            required(text, field).and_then(|text| matching(&text, field, pattern).and(Ok(text)))
        };
        let principal = match checked(self.principal, "principal", &PRINCIPAL)? {
            all if all == "*" => json!(all),
            id if is_account_id(&id) => {
                json!({"AWS": format!("arn:aws:iam::{id}:root")})
            }
            arn if arn.starts_with("arn:") => json!({"AWS": arn}),
            service => json!({"Service": service}),
        };
        let mut statement = json!({
            "Sid": checked(self.statement_id, "statementId", &STATEMENT_ID)?,
            "Effect": "Allow",
            "Principal": principal,
            "Action": checked(self.action, "action", &ACTION)?,
            "Resource": target.arn(),
        });
        for (operator, key, value) in [
            ("ArnLike", "AWS:SourceArn", self.source_arn),
            ("StringEquals", "AWS:SourceAccount", self.source_account),
            ("StringEquals", "aws:PrincipalOrgID", self.principal_org_id),
            ("StringEquals", "lambda:EventSourceToken", self.event_source_token),
            ("StringEquals", "lambda:FunctionUrlAuthType", self.function_url_auth_type),
            (
                "Bool",
                "lambda:InvokedViaFunctionUrl",
                self.invoked_via_function_url.map(|it| it.to_string()),
            ),
        ] {
            value
                .into_iter()
                .for_each(|value| statement["Condition"][operator][key] = value.into());
        }
        Ok(statement)
    }
}

fn document(statements: &[Value]) -> String {
    json!({"Version": "2012-10-17", "Id": "default", "Statement": statements}).to_string()
}

fn revision(family: &Family, target: &Target) -> Uuid {
    family
        .aliases
        .get(target.qualifier())
        .map_or(family.latest.revision_id, |alias| alias.revision_id)
}
