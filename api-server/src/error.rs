//! Why a request is refused, in Lambda's terms.

use std::fmt::Display;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The exceptions that Lambda's clients know, and two of our own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    InvalidParameterValue,
    InvalidRequestContent,
    Validation,
    CodeStorageExceeded,
    PolicyLengthExceeded,
    MissingAuthenticationToken,
    IncompleteSignature,
    UnrecognizedClient,
    InvalidSignature,
    AccessDenied,
    ResourceNotFound,
    ProvisionedConcurrencyConfigNotFound,
    UnknownOperation,
    RequestTimeout,
    ResourceConflict,
    PreconditionFailed,
    RequestTooLarge,
    RequestEntityTooLarge,
    TooManyRequests,
    Service,
    ServiceUnavailable,
    InsufficientStorage,
}

impl Kind {
    /// The HTTP status, and the value of `x-amzn-ErrorType`.
    pub fn wire(self) -> (u16, &'static str) {
        match self {
            Self::InvalidParameterValue => (400, "InvalidParameterValueException"),
            Self::InvalidRequestContent => (400, "InvalidRequestContentException"),
            Self::Validation => (400, "ValidationException"),
            Self::CodeStorageExceeded => (400, "CodeStorageExceededException"),
            Self::PolicyLengthExceeded => (400, "PolicyLengthExceededException"),
            Self::MissingAuthenticationToken => (403, "MissingAuthenticationTokenException"),
            Self::IncompleteSignature => (403, "IncompleteSignatureException"),
            Self::UnrecognizedClient => (403, "UnrecognizedClientException"),
            Self::InvalidSignature => (403, "InvalidSignatureException"),
            Self::AccessDenied => (403, "AccessDeniedException"),
            Self::ResourceNotFound => (404, "ResourceNotFoundException"),
            Self::ProvisionedConcurrencyConfigNotFound => {
                (404, "ProvisionedConcurrencyConfigNotFoundException")
            }
            Self::UnknownOperation => (404, "UnknownOperationException"),
            Self::RequestTimeout => (408, "RequestTimeoutException"),
            Self::ResourceConflict => (409, "ResourceConflictException"),
            Self::PreconditionFailed => (412, "PreconditionFailedException"),
            Self::RequestTooLarge => (413, "RequestTooLargeException"),
            Self::RequestEntityTooLarge => (413, "RequestEntityTooLargeException"),
            Self::TooManyRequests => (429, "TooManyRequestsException"),
            Self::Service => (500, "ServiceException"),
            Self::ServiceUnavailable => (503, "ServiceUnavailableException"),
            Self::InsufficientStorage => (507, "InsufficientStorageException"),
        }
    }

    /// An error of this kind.
    pub fn because(self, message: impl Display) -> ApiError {
        ApiError { kind: self, message: message.to_string(), details: Map::new() }
    }
}

/// A refusal. A function's own failure is not one: that is a reply with status 200.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ApiError {
    pub kind: Kind,
    pub message: String,
    /// Further members of the body.
    pub details: Map<String, Value>,
}

impl ApiError {
    /// Something that Lambda has and Quickmatch does not.
    pub fn unsupported(what: impl Display) -> Self {
        Kind::InvalidParameterValue.because(format!("{what} is not supported by Quickmatch"))
    }

    /// A value that is well formed, and will not do.
    pub fn invalid(why: impl Display) -> Self {
        Kind::InvalidParameterValue.because(why)
    }

    /// A value that breaks a constraint of Lambda's service model.
    pub fn constraint(value: impl Display, field: &str, must: impl Display) -> Self {
        Kind::Validation.because(format!(
            "1 validation error detected: Value '{}' at '{field}' failed to satisfy constraint: \
             Member must {must}",
            excerpt(&value.to_string())
        ))
    }

    /// The host's fault, which the operator is told of too.
    pub fn host(doing: &str, cause: impl Display) -> Self {
        let error = Kind::Service.because(format!("Could not {doing}: {cause}"));
        tracing::error!("{}", error.message.escape_debug());
        error
    }

    /// Whether what was asked for may have happened all the same.
    pub fn is_in_doubt(&self) -> bool {
        matches!(self.kind, Kind::Service | Kind::ServiceUnavailable)
    }

    /// Adds a member to the body.
    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.details.insert(name.to_owned(), value.into());
        self
    }
}

/// As much of a caller's text as is worth quoting back.
pub fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(256)]
}
