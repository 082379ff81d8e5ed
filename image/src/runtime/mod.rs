//! Lambda's runtimes, as images built from what the host has installed or from a container's.

#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod imported;
mod java;
mod launch;
mod library;
mod manifest;
mod node;
mod python;
mod root;
mod store;
mod system;
mod trust;

use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::str::FromStr;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::ContainerError;
pub use launch::{FunctionSpec, Launch, is_reserved_variable};
pub use root::Addition;
pub(crate) use root::MOUNT_POINTS;
pub use store::{RuntimeImage, RuntimeStore};
pub(crate) use system::name_service;

/// The library that is built from `openssl/kernel_rand.rs`.
const KERNEL_RAND: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernel_rand.so"));

/// The versions that have a name. The host can build only some, and the rest come from images.
const NODE_MAJORS: [u8; 4] = [18, 20, 22, 24];
const JAVA_VERSIONS: [u8; 4] = [11, 17, 21, 25];

/// A runtime, by Lambda's name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Runtime {
    /// `python3.N`, with this minor version.
    Python(u8),
    /// `nodejsN.x`, with this major version.
    Node(u8),
    /// `javaN`.
    Java(u8),
    /// `provided.al2`: the function's own `bootstrap`.
    ProvidedAl2,
    /// `provided.al2023`: the function's own `bootstrap`.
    ProvidedAl2023,
}

impl Runtime {
    /// The runtimes that this host can build. Pythons come first: the distribution's, then the
    /// others from the newest. It runs each interpreter, so it takes a moment.
    pub fn available() -> Vec<Self> {
        let pythons = python::installed().into_iter().map(Self::Python);
        let others = Self::all().filter(|it| !matches!(it, Self::Python(_)) && it.find().is_some());
        pythons.chain(others).chain([Self::ProvidedAl2023, Self::ProvidedAl2]).collect()
    }

    fn all() -> impl Iterator<Item = Self> {
        python::MINORS
            .map(Self::Python)
            .chain(NODE_MAJORS.map(Self::Node))
            .chain(JAVA_VERSIONS.map(Self::Java))
            .chain([Self::ProvidedAl2, Self::ProvidedAl2023])
    }

    /// Whether a function brings its own `bootstrap`.
    pub(crate) fn is_provided(self) -> bool {
        matches!(self, Self::ProvidedAl2 | Self::ProvidedAl2023)
    }

    /// Whether our wrapper does not support it, so that it can only come from a container image.
    fn needs_image(self) -> bool {
        match self {
            Self::Node(major) => !node::MAJORS.contains(&major),
            Self::Java(version) => !java::VERSIONS.contains(&version),
            _ => false,
        }
    }

    /// The host's best interpreter for this runtime.
    fn find(self) -> Option<PathBuf> {
        match self {
            _ if self.needs_image() => None,
            Self::Python(minor) => python::find(minor),
            Self::Node(major) => node::find(major),
            Self::Java(version) => java::find(version),
            Self::ProvidedAl2 | Self::ProvidedAl2023 => None,
        }
    }

    /// The interpreter for this runtime that is in `folder`, or in its `bin`.
    fn find_in(self, folder: &Path) -> Option<PathBuf> {
        [folder.join("bin"), folder.into()].iter().find_map(|folder| match self {
            Self::Python(minor) => python::probe(minor, folder),
            Self::Node(major) => node::probe(major, folder),
            Self::Java(version) => java::probe(version, folder),
            Self::ProvidedAl2 | Self::ProvidedAl2023 => None,
        })
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Python(minor) => write!(f, "python3.{minor}"),
            Self::Node(major) => write!(f, "nodejs{major}.x"),
            Self::Java(version) => write!(f, "java{version}"),
            Self::ProvidedAl2 => f.write_str("provided.al2"),
            Self::ProvidedAl2023 => f.write_str("provided.al2023"),
        }
    }
}

impl FromStr for Runtime {
    type Err = UnknownRuntime;

    fn from_str(name: &str) -> Result<Self, UnknownRuntime> {
        Self::all()
            .find(|runtime| runtime.to_string() == name)
            .ok_or_else(|| UnknownRuntime(name.chars().take(64).collect()))
    }
}

impl TryFrom<String> for Runtime {
    type Error = UnknownRuntime;

    fn try_from(name: String) -> Result<Self, UnknownRuntime> {
        name.parse()
    }
}

impl From<Runtime> for String {
    fn from(runtime: Runtime) -> Self {
        runtime.to_string()
    }
}

/// A name that is not a [`Runtime`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "The runtime {name:?} is not supported: use python3.{oldest} to python3.{newest}, \
     nodejs18.x to nodejs24.x, java11 to java25, provided.al2023 or provided.al2",
    name = .0,
    oldest = python::MINORS.start(),
    newest = python::MINORS.end()
)]
pub struct UnknownRuntime(String);

/// Why there is no image of a runtime.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum RuntimeError {
    #[error(
        "The runtime {runtime} is not installed on this host. {}`quickmatch runtime add {runtime} \
         --image IMAGE`, or use one of: {}",
        match runtime.needs_image() {
            true => "Add it with ".into(),
            false => format!("Install it, add it with `quickmatch runtime add {runtime} --from DIR` or "),
        },
        available.iter().map(Runtime::to_string).collect::<Vec<_>>().join(", ")
    )]
    Missing { runtime: Runtime, available: Vec<Runtime> },
    #[error("There is no interpreter for {runtime} in {} or its bin folder", folder.display())]
    NotIn { runtime: Runtime, folder: PathBuf },
    #[error("{0} can only be added from a container image, with --image")]
    NeedsImage(Runtime),
    #[error(transparent)]
    Container(#[from] ContainerError),
    #[error("The image has no ENTRYPOINT, so it cannot start a handler")]
    NoEntrypoint,
    #[error("{} is damaged, or from a newer Quickmatch. Add the runtime again", path.display())]
    Unreadable { path: PathBuf },
    #[error("Files cannot be added to {0}, which came from a container image")]
    Sealed(Runtime),
    #[error("Could not use the certificates in {}: {cause}", path.display())]
    Certificates { path: PathBuf, cause: io::Error },
    #[error("Could not add {path:?} to an image: {cause}")]
    Place { path: String, cause: &'static str },
    #[error("A Python runtime needs pip, and this host has none. Install python3-pip")]
    NoPip,
    #[error("Could not {task}: {cause}")]
    Tool { task: &'static str, cause: String },
    #[error("Could not build a runtime image: {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("Could not write a runtime image: {0}")]
    Output(#[from] io::Error),
}

/// Blames `path` for an I/O error.
fn at(path: impl AsRef<Path>) -> impl FnOnce(io::Error) -> RuntimeError {
    move |cause| RuntimeError::File { path: path.as_ref().to_owned(), cause }
}

/// Runs one of the host's programs and returns what it printed. `task` continues "Could not ...".
fn run(task: &'static str, command: &mut Command) -> Result<String, RuntimeError> {
    let cause = match command.stdin(Stdio::null()).output() {
        Ok(output) if output.status.success() => {
            return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
        }
        Ok(output) => complaint(&output).unwrap_or_else(|| output.status.to_string()),
        Err(error) => format!("{}: {error}", command.get_program().display()),
    };
    Err(RuntimeError::Tool { task, cause })
}

/// The line in which a failed program most likely says why.
fn complaint(output: &Output) -> Option<String> {
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    // Maven and npm end with advice. Their causes come first.
    let maven = stdout.lines().find(|line| line.starts_with("[ERROR]"));
    let npm = stderr.lines().find(|it| it.starts_with("npm error") && !it.contains(" code "));
    maven.or(npm).or(stderr.trim().lines().next_back()).map(str::to_owned)
}
