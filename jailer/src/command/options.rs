//! The command line.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use clap::value_parser;
use rustix::process::Resource;

use crate::hierarchy::Version;

const MAX_ID: usize = 64;

/// The kernel takes the largest id to mean "leave it as it is", which here would be root.
const IDS: std::ops::Range<i64> = 0..u32::MAX as i64;

/// Runs a VMM in a jail at BASE/NAME/ID/root, where NAME is the name of its file
#[derive(clap::Parser)]
#[command(name = "quickmatch-jailer", version)]
pub struct Options {
    /// The jail's name: up to 64 letters, digits and hyphens
    #[arg(long, value_parser = id)]
    pub id: String,
    /// The statically linked program to copy into the jail and run
    #[arg(long, value_name = "PATH")]
    pub exec_file: PathBuf,
    /// The user to run it as
    #[arg(long, value_parser = value_parser!(u32).range(IDS))]
    pub uid: u32,
    /// The group to run it as
    #[arg(long, value_parser = value_parser!(u32).range(IDS))]
    pub gid: u32,
    /// The folder in which jails are made
    #[arg(long, value_name = "BASE", default_value = "/srv/jailer")]
    pub chroot_base_dir: PathBuf,
    /// A network namespace to join
    #[arg(long, value_name = "PATH")]
    pub netns: Option<PathBuf>,
    /// Run it in the background, in a new session, with /dev/null for its standard streams
    #[arg(long)]
    pub daemonize: bool,
    /// Run it in the background, as the first process of a new pid namespace
    #[arg(long)]
    pub new_pid_ns: bool,
    /// Put it in the cgroup PARENT/ID, with this setting; repeat it for more
    #[arg(long, value_name = "FILE=VALUE", value_parser = setting)]
    pub cgroup: Vec<Setting>,
    /// The kind of hierarchy for that cgroup
    #[arg(long, value_name = "1|2", default_value = "1", value_parser = version)]
    pub cgroup_version: Version,
    /// Its parent, from the hierarchy's root. With version 2 and no --cgroup, one to join if it
    /// exists [default: NAME]
    #[arg(long, value_name = "PARENT", value_parser = parent)]
    pub parent_cgroup: Option<PathBuf>,
    /// Limit fsize, in bytes, or no-file, which is otherwise 2048; repeat it for both
    #[arg(long, value_name = "RESOURCE=VALUE", value_parser = resource_limit)]
    pub resource_limit: Vec<(Resource, u64)>,
    /// For the program
    #[arg(last = true)]
    pub arguments: Vec<OsString>,
}

/// A value for one of a cgroup's files.
#[derive(Clone)]
pub struct Setting {
    pub controller: String,
    pub file: String,
    pub value: String,
}

fn id(text: &str) -> Result<String, String> {
    if let Some(stray) = text.chars().find(|&it| !it.is_ascii_alphanumeric() && it != '-') {
        return Err(format!("{stray:?} is not a letter, a digit or a hyphen"));
    }
    let fits = (1..=MAX_ID).contains(&text.len());
    fits.then(|| text.to_owned()).ok_or(format!("an id has from 1 to {MAX_ID} characters"))
}

fn setting(text: &str) -> Result<Setting, &'static str> {
    let parts = text.split_once('=').filter(|(_, value)| !value.is_empty());
    let (file, value) = parts.ok_or("expected FILE=VALUE, such as cpu.shares=10")?;
    match file.split_once('.') {
        Some((controller, _)) if !controller.is_empty() && !file.contains('/') => {
            Ok(Setting { controller: controller.into(), file: file.into(), value: value.into() })
        }
        _ => Err("expected a controller's file, such as cpu.shares"),
    }
}

fn version(text: &str) -> Result<Version, &'static str> {
    match text {
        "1" => Ok(Version::V1),
        "2" => Ok(Version::V2),
        _ => Err("expected 1 or 2"),
    }
}

fn parent(text: &str) -> Result<PathBuf, &'static str> {
    let descends = Path::new(text).components().all(|it| matches!(it, Component::Normal(_)));
    descends.then(|| text.into()).ok_or("expected a relative path, without . or ..")
}

fn resource_limit(text: &str) -> Result<(Resource, u64), String> {
    let (resource, value) = match text.split_once('=') {
        Some(("fsize", value)) => (Resource::Fsize, value),
        Some(("no-file", value)) => (Resource::Nofile, value),
        _ => return Err("expected fsize=BYTES or no-file=COUNT".into()),
    };
    Ok((resource, value.parse().map_err(|_| format!("{value:?} is not a whole number"))?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_accepted_name_leads_out_of_its_folder(text in r"(\.|\.\.|/|a|-|=){0,6}") {
            let file = setting(&text).ok().map(|it| it.file);
            let names = [id(&text).ok().map(PathBuf::from), file.map(PathBuf::from)];
            for name in names.into_iter().chain([parent(&text).ok()]).flatten() {
                let path = Path::new("/base").join(name);
                prop_assert!(path.starts_with("/base") && path.iter().all(|it| it != ".."));
            }
        }
    }
}
