//! The ways in which a caller may name a function.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::LATEST;
use crate::account::REGION;
use crate::error::{ApiError, Kind, excerpt};

const MAX_NAME: usize = 64;
const MAX_QUALIFIER: usize = 128;

/// One of a function's versions. They sort as Lambda lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Version {
    Latest,
    Published(u32),
}

/// Text that is not a [`Version`].
#[derive(Debug, thiserror::Error)]
#[error("a version is $LATEST or a number")]
pub struct NoVersion;

impl FromStr for Version {
    type Err = NoVersion;

    fn from_str(text: &str) -> Result<Self, NoVersion> {
        match text.as_bytes() {
            _ if text == LATEST => Ok(Self::Latest),
            // Each has one spelling, since qualifiers are compared as text.
            [b'1'..=b'9', ..] => text.parse().map(Self::Published).or(Err(NoVersion)),
            _ => Err(NoVersion),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Latest => f.write_str(LATEST),
            Self::Published(number) => number.fmt(f),
        }
    }
}

impl TryFrom<String> for Version {
    type Error = NoVersion;

    fn try_from(text: String) -> Result<Self, NoVersion> {
        text.parse()
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

/// A well-formed name in the caller's own domain. The function need not exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target<'a> {
    pub domain: &'a str,
    pub name: &'a str,
    pub qualifier: Option<&'a str>,
}

impl<'a> Target<'a> {
    /// Reads a name, a partial ARN or an ARN, any of which may end in a qualifier. `qualifier` is
    /// the one that the request gives apart from it.
    pub fn parse(
        domain: &'a str,
        text: &'a str,
        qualifier: Option<&'a str>,
    ) -> Result<Self, ApiError> {
        let malformed = || {
            let must = "be a name of 1 to 64 letters, digits, hyphens and underscores, or its ARN";
            ApiError::constraint(text, "functionName", must)
        };
        let parts: Vec<&str> = text.splitn(9, ':').collect();
        let (region, account, rest) = match parts[..] {
            ["arn", "aws", "lambda", region, account, "function", ref rest @ ..] => {
                (region, account, rest)
            }
            [account, "function", ref rest @ ..] if !rest.is_empty() => (REGION, account, rest),
            ref rest => (REGION, domain, rest),
        };
        let (name, suffix) = match *rest {
            [name] => (name, None),
            [name, suffix] => (name, Some(suffix)),
            _ => return Err(malformed()),
        };
        if !is_word(name, MAX_NAME) {
            return Err(malformed());
        }
        if suffix.zip(qualifier).is_some_and(|(suffix, qualifier)| suffix != qualifier) {
            return Err(ApiError::invalid(
                "The derived qualifier from the function name does not match the specified \
                 qualifier.",
            ));
        }
        let qualifier = qualifier.or(suffix);
        if let Some(bad) = qualifier.filter(|&it| it != LATEST && !is_word(it, MAX_QUALIFIER)) {
            return Err(ApiError::constraint(
                bad,
                "qualifier",
                "be $LATEST, a version or an alias",
            ));
        }
        if account != domain {
            return Err(Kind::AccessDenied.because(format!(
                "Account {domain} is not authorized to access the functions of account {}",
                excerpt(account)
            )));
        }
        if region != REGION {
            return Err(Kind::ResourceNotFound.because(format!(
                "Functions from '{}' are not reachable in this region ('{REGION}')",
                excerpt(region)
            )));
        }
        Ok(Self { domain, name, qualifier })
    }

    /// As [`Self::parse`], where only a whole function will do.
    pub fn unqualified(domain: &'a str, text: &'a str) -> Result<Self, ApiError> {
        match Self::parse(domain, text, None)? {
            target @ Self { qualifier: None, .. } => Ok(target),
            _ => Err(ApiError::constraint(text, "functionName", "not have a qualifier")),
        }
    }

    /// The same function, under another qualifier.
    pub fn at<'b>(&self, qualifier: &'b str) -> Target<'b>
    where
        'a: 'b,
    {
        Target { qualifier: Some(qualifier), ..*self }
    }

    /// The qualifier that is meant.
    pub fn qualifier(&self) -> &'a str {
        self.qualifier.unwrap_or(LATEST)
    }

    /// The ARN, qualified if the caller's name was.
    pub fn arn(&self) -> String {
        super::arn(self.domain, "function", self.name, self.qualifier)
    }

    /// The error for when there is no such function.
    pub fn not_found(&self) -> ApiError {
        Kind::ResourceNotFound.because(format!("Function not found: {}", self.arn()))
    }
}

/// Whether `text` is 1 to `max` letters, digits, hyphens and underscores.
pub fn is_word(text: &str, max: usize) -> bool {
    (1..=max).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const DOMAIN: &str = "000000000000";

    #[test]
    fn each_bad_name_gets_lambdas_error() {
        let long = "f".repeat(MAX_NAME + 1);
        for (text, qualifier, kind) in [
            ("", None, Kind::Validation),
            ("../f", None, Kind::Validation),
            (&long, None, Kind::Validation),
            ("f:1:2", None, Kind::Validation),
            ("f", Some("a/b"), Kind::Validation),
            ("f:1", Some("2"), Kind::InvalidParameterValue),
            ("111111111111:function:f", None, Kind::AccessDenied),
            ("arn:aws:lambda:eu-west-1:000000000000:function:f", None, Kind::ResourceNotFound),
        ] {
            assert_eq!(Target::parse(DOMAIN, text, qualifier).unwrap_err().kind, kind, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_spelling_names_the_same_function(
            name in "[a-zA-Z0-9_-]{1,64}|function|arn",
            qualifier in prop::option::of("\\$LATEST|[a-z0-9]{1,9}"),
        ) {
            let target = Target { domain: DOMAIN, name: &name, qualifier: qualifier.as_deref() };
            let arn = target.arn();
            for skipped_parts in [0, 4, 6] {
                let text = arn.splitn(skipped_parts + 1, ':').last().unwrap();
                prop_assert_eq!(Target::parse(DOMAIN, text, None).unwrap(), target);
            }
        }

        #[test]
        fn a_version_has_one_spelling(text in "[+0-9]{0,11}|\\$LATEST") {
            prop_assert!(text.parse::<Version>().ok().is_none_or(|it| it.to_string() == text));
        }

        #[test]
        fn no_name_reaches_outside_its_domain(text in "(f|function|0{12}|1{12}|[:/.]){0,6}") {
            if let Ok(target) = Target::parse(DOMAIN, &text, None) {
                prop_assert_eq!(target.domain, DOMAIN);
                prop_assert!(![target.name, target.qualifier()].concat().contains(['/', '.']));
            }
        }
    }
}
