//! The names that callers give to uploads and templates.

use std::fmt;
use std::path::Path;

use quickmatch_snapshotd::Name;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::excerpt;

/// Up to 128 letters, digits, dots, hyphens and underscores, starting with a letter or a digit.
// So it is safe as a file's name and as text in a log, and is never that of a function's template.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "String")]
#[schema(value_type = String)]
pub struct Label(Name);

impl TryFrom<String> for Label {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse().ok().filter(|_| !text.contains(':')).map(Self).ok_or_else(|| {
            format!(
                "a name has 1 to 128 letters, digits, dots, hyphens and underscores, and starts \
                 with a letter or a digit, unlike '{}'",
                excerpt(&text)
            )
        })
    }
}

impl From<Label> for Name {
    fn from(label: Label) -> Self {
        label.0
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
        self.0.as_str().as_ref()
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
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
