//! What the holder of a key may do.

use std::path::PathBuf;
use std::str::FromStr;

use crate::{BadName, Domain};

/// A key and its rights, written `FILE[,domain=NAME]...[,read-only]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    pub(super) key: PathBuf,
    /// With none, it is for all.
    domains: Vec<Domain>,
    pub(super) may_write: bool,
}

/// Text that is not a [`Grant`].
#[derive(Debug, thiserror::Error)]
pub enum BadGrant {
    /// It has no file, or a word that means nothing.
    #[error("a grant is KEY_FILE[,domain=NAME]...[,read-only], which leaves no place for {0:?}")]
    Word(String),
    /// One of its domains has no proper name.
    #[error(transparent)]
    Domain(#[from] BadName),
}

impl Grant {
    /// The right to read every domain.
    pub fn to_read(key: PathBuf) -> Self {
        Self { key, domains: Vec::new(), may_write: false }
    }

    pub(super) fn covers(&self, domain: &Domain) -> bool {
        self.covers_all() || self.domains.contains(domain)
    }

    pub(super) fn covers_all(&self) -> bool {
        self.domains.is_empty()
    }
}

impl FromStr for Grant {
    type Err = BadGrant;

    fn from_str(text: &str) -> Result<Self, BadGrant> {
        let mut words = text.split(',');
        let key = words.next().filter(|file| !file.is_empty());
        let key = key.ok_or_else(|| BadGrant::Word(text.into()))?.into();
        let mut grant = Self { key, domains: Vec::new(), may_write: true };
        for word in words {
            match word.split_once('=') {
                Some(("domain", name)) => grant.domains.push(name.parse()?),
                None if word == "read-only" => grant.may_write = false,
                _ => return Err(BadGrant::Word(word.into())),
            }
        }
        Ok(grant)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slip_of_the_pen_is_an_error_and_never_a_wider_grant() {
        for text in ["", ",read-only", "k,", "k,readonly", "k,read-only=no", "k,domains=a"] {
            assert!(matches!(text.parse::<Grant>(), Err(BadGrant::Word(_))), "{text}");
        }
        for text in ["k,domain=", "k,domain=_public", "k,domain=a b"] {
            assert!(matches!(text.parse::<Grant>(), Err(BadGrant::Domain(_))), "{text}");
        }
    }
}
