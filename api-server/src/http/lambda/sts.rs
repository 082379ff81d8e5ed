//! STS's GetCallerIdentity, with which tools learn their account. It speaks XML.

use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};

use crate::error::{ApiError, Kind};
use crate::http::Shared;
use crate::http::gatekeeper::Admitted;

const NAMESPACE: &str = "https://sts.amazonaws.com/doc/2011-06-15/";

pub async fn call(
    State(node): Shared,
    Extension(Admitted { id, domain, body, .. }): Extension<Admitted>,
) -> Response {
    let is_wanted =
        form_urlencoded::parse(&body).any(|it| it == ("Action".into(), "GetCallerIdentity".into()));
    let name = match node.tenants.living(&domain) {
        Ok(tenant) if is_wanted => tenant.account.name.clone(),
        Ok(_) => return refuse(ApiError::unsupported("Any action but STS's GetCallerIdentity")),
        Err(error) => return refuse(error),
    };
    xml(
        200,
        format!(
            "<GetCallerIdentityResponse xmlns=\"{NAMESPACE}\"><GetCallerIdentityResult>\
         <Arn>arn:aws:iam::{domain}:user/{name}</Arn><UserId>{domain}</UserId>\
         <Account>{domain}</Account></GetCallerIdentityResult>\
         <ResponseMetadata><RequestId>{id}</RequestId></ResponseMetadata>\
         </GetCallerIdentityResponse>"
        ),
    )
}

pub fn refuse(ApiError { kind, message, .. }: ApiError) -> Response {
    let (status, name) = kind.wire();
    let code = match kind {
        Kind::UnrecognizedClient => "InvalidClientTokenId",
        Kind::InvalidSignature => "SignatureDoesNotMatch",
        _ => name.trim_end_matches("Exception"),
    };
    let message = message.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    xml(
        status,
        format!(
            "<ErrorResponse xmlns=\"{NAMESPACE}\"><Error><Type>Sender</Type><Code>{code}</Code>\
         <Message>{message}</Message></Error></ErrorResponse>"
        ),
    )
}

fn xml(status: u16, body: String) -> Response {
    (StatusCode::from_u16(status).unwrap_or_default(), [(CONTENT_TYPE, "text/xml")], body)
        .into_response()
}
