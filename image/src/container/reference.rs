//! An image's name, as Docker reads it.

use std::str::FromStr;

use super::ContainerError;
use super::digest::Digest;
use super::registries::{DOCKER_HUB, base_url};

const MAX_NAME: usize = 255;
const MAX_TAG: usize = 128;

/// `[HOST[:PORT]/]NAME[:TAG][@DIGEST]`. The defaults are Docker Hub and `latest`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    host: String,
    pub(super) repository: String,
    pub(super) tag: String,
    pub(super) digest: Option<Digest>,
}

impl Reference {
    /// Its registry, with the port if it gives one.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The reference that names `digest` in the same repository.
    pub fn pinned(&self, digest: &str) -> String {
        format!("{}/{}@{digest}", self.host, self.repository)
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        if text.contains("://") {
            return Err("it starts with the registry's host, and no scheme");
        }
        let (text, digest) = match text.split_once('@') {
            Some((text, digest)) => (text, Some(Digest::try_from(digest.to_owned())?)),
            None => (text, None),
        };
        let tagged = text.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
        let (name, tag) = tagged.unwrap_or((text, "latest"));
        let is_host = |first: &str| first == "localhost" || first.contains(['.', ':']);
        let (host, path) =
            name.split_once('/').filter(|it| is_host(it.0)).unwrap_or((DOCKER_HUB, name));

        let is_plain = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit();
        let is_step = |step: &str| {
            step.starts_with(is_plain) && step.chars().all(|it| is_plain(it) || "._-".contains(it))
        };
        let library = if host == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
        let repository = format!("{library}{path}");
        // With its defaults, or it could not be read again once it is pinned.
        if host.len() + 1 + repository.len() > MAX_NAME || !path.split('/').all(is_step) {
            return Err("a name has up to 255 lower-case letters, digits and separators");
        }
        let in_tag = |it: char| it.is_ascii_alphanumeric() || "._-".contains(it);
        if !(1..=MAX_TAG).contains(&tag.len())
            || tag.starts_with(['.', '-'])
            || !tag.chars().all(in_tag)
        {
            return Err("a tag has 1 to 128 letters, digits, dots, hyphens and underscores");
        }
        base_url(host, false)?;
        Ok(Self { host: host.into(), repository, tag: tag.into(), digest })
    }
}

impl FromStr for Reference {
    type Err = ContainerError;

    fn from_str(text: &str) -> Result<Self, ContainerError> {
        Self::parse(text).map_err(|cause| ContainerError::Reference {
            reference: text.chars().take(200).collect(),
            cause,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_are_dockers() {
        let digest = Digest::of(b"").to_string();
        for (text, name, tag) in [
            ("debian", "docker.io/library/debian", "latest"),
            ("team/app:V1.2", "docker.io/team/app", "V1.2"),
            ("localhost/app", "localhost/app", "latest"),
            ("[::1]:5000/a/b_c", "[::1]:5000/a/b_c", "latest"),
            (&format!("example.com:5000/app:1@{digest}"), "example.com:5000/app", "1"),
        ] {
            let reference: Reference = text.parse().unwrap();
            assert_eq!((reference.pinned("D"), &*reference.tag), (format!("{name}@D"), tag));
        }
    }

    #[test]
    fn nothing_in_a_reference_can_change_the_shape_of_a_url() {
        for text in [
            "",
            "App",
            "a.b/../c",
            "a.b//c",
            "a.b/c?d",
            "a.b/c:..",
            "a.b/c:",
            "a.b/c:d#e",
            "a.b#/c",
            "Z\u{fffd}:1/c",
            "a.b\\d/c",
            "user:secret@a.b/c",
            "a.b:x/c",
            "a.b/c@sha256:../x",
            "https://a.b/c",
            &"a".repeat(256 - "docker.io/library/".len()),
        ] {
            assert!(text.parse::<Reference>().is_err(), "{text}");
        }
    }
}
