//! The names of uploads and templates.

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::excerpt;

const MAX_LEN: usize = 128;

/// Up to 128 letters, digits, dots, hyphens and underscores, starting with a letter or a digit.
// So it is safe as a file's name, and as text in a log.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "String")]
pub struct Label(String);

impl TryFrom<String> for Label {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        let starts_well = text.starts_with(|first: char| first.is_ascii_alphanumeric());
        if starts_well && text.len() <= MAX_LEN && text.bytes().all(is_allowed) {
            return Ok(Self(text));
        }
        Err(format!(
            "a name has 1 to {MAX_LEN} letters, digits, dots, hyphens and underscores, and starts \
             with a letter or a digit, unlike '{}'",
            excerpt(&text)
        ))
    }
}

impl Label {
    /// The name of a file that we stored, unless it is some other file.
    pub fn of_file(path: &Path) -> Option<Self> {
        path.file_name()?.to_str()?.to_owned().try_into().ok()
    }
}

impl AsRef<Path> for Label {
    fn as_ref(&self) -> &Path {
        self.0.as_ref()
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_label_names_one_file_inside_its_folder(text in "[a./\\x00\\n-]{0,4}") {
            if let Ok(label) = Label::try_from(text.clone()) {
                let path = Path::new("/folder").join(&label);
                prop_assert_eq!(path.parent(), Some(Path::new("/folder")));
                prop_assert_eq!(Label::of_file(&path), Some(label));
                prop_assert!(!text.contains(char::is_control));
            }
        }
    }
}
