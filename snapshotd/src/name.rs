//! The names of templates and of domains. Each is safe in a path, in a URL and in a log.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const MAX_LEN: usize = 128;

/// Up to 128 letters, digits, dots, hyphens, underscores and colons, starting with a letter or a
/// digit.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

/// A tenant, by the name of its account.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Domain(pub Name);

/// Text that is not a [`Name`].
#[derive(Debug, thiserror::Error)]
#[error(
    "a name has 1 to {MAX_LEN} letters, digits, dots, hyphens, underscores and colons, and starts \
     with a letter or a digit, unlike {0:?}"
)]
pub struct BadName(String);

impl Name {
    /// Its text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Domain {
    /// What stands for the public pool where a domain's name would. No name can be this.
    pub const PUBLIC: &str = "_public";

    /// Its text.
    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }
}

impl TryFrom<String> for Name {
    type Error = BadName;

    fn try_from(mut text: String) -> Result<Self, BadName> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-:".contains(&byte);
        let starts_well = text.starts_with(|first: char| first.is_ascii_alphanumeric());
        if starts_well && text.len() <= MAX_LEN && text.bytes().all(is_allowed) {
            return Ok(Self(text));
        }
        text.truncate(text.floor_char_boundary(2 * MAX_LEN));
        Err(BadName(text))
    }
}

impl FromStr for Name {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        text.to_owned().try_into()
    }
}

impl FromStr for Domain {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        text.parse().map(Self)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_name_is_one_file_inside_its_folder(text in "[a./:_\\x00\\n-]{0,4}") {
            if let Ok(name) = text.parse::<Name>() {
                let path = Path::new("/folder").join(name.as_str());
                prop_assert_eq!(path.parent(), Some(Path::new("/folder")));
                prop_assert_eq!(path.file_name(), Some(text.as_ref()));
                prop_assert!(!text.contains(char::is_control) && !text.starts_with('_'));
            }
        }
    }
}
