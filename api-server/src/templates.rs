//! What the server knows of a template, beyond the pages that `snapshotd` keeps for it.

pub mod bundle;
mod details;
mod info;

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use quickmatch_snapshotd::{Domain, Name, Store, Template};

pub use self::details::{Details, Origin, SavedFunction, SavedVm};
pub use self::info::{TemplateInfo, import_note};
use crate::error::{ApiError, Kind};
use crate::function::{Function, Version};

/// How the name of a function's template begins. No other has a colon.
const FUNCTION: &str = "function:";

pub fn domain(text: &str) -> io::Result<Domain> {
    text.parse().map_err(io::Error::other)
}

/// The name of a function's template. That of a published version ends in its number.
pub fn name_for(Function { name, version, .. }: &Function) -> io::Result<Name> {
    // A function's name is safe, and at most half as long as a template's.
    let name = match version {
        Version::Latest => [FUNCTION, name].concat(),
        Version::Published(number) => format!("{FUNCTION}{name}:{number}"),
    };
    name.parse().map_err(io::Error::other)
}

/// The reverse.
pub fn function_of(name: &Name) -> Option<&str> {
    name.as_str().strip_prefix(FUNCTION)
}

/// A template that can be used.
pub fn get(store: &Store, domain: &Domain, name: &Name) -> Result<Arc<Template>, ApiError> {
    store
        .disk()
        .find(domain, name)
        .ok_or_else(|| not_found(name))?
        .map_err(|why| unusable(name, why))
}

pub fn not_found(name: &Name) -> ApiError {
    Kind::ResourceNotFound.because(format!("There is no template {name}"))
}

pub fn unusable(name: &Name, why: impl Display) -> ApiError {
    Kind::ResourceConflict.because(format!("The template {name} is unusable: {why}"))
}

/// What a caller is told of the store's error. `doing` completes "Could not ...".
pub fn refusal(doing: impl Display) -> impl Fn(io::Error) -> ApiError {
    move |error| {
        let kind = match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Kind::InsufficientStorage,
            // The host's own errors are not about what the caller named.
            _ if error.raw_os_error().is_some() => Kind::Service,
            ErrorKind::NotFound => Kind::ResourceNotFound,
            ErrorKind::AlreadyExists | ErrorKind::InvalidData | ErrorKind::Unsupported => {
                Kind::ResourceConflict
            }
            ErrorKind::InvalidInput => Kind::InvalidParameterValue,
            ErrorKind::FileTooLarge => Kind::RequestEntityTooLarge,
            ErrorKind::TooManyLinks => Kind::TooManyRequests,
            _ => Kind::Service,
        };
        match kind {
            Kind::Service | Kind::InsufficientStorage => {
                ApiError { kind, ..ApiError::host(&doing.to_string(), error) }
            }
            _ => kind.because(format!("Could not {doing}: {error}")),
        }
    }
}
