//! Finds the host's CPython, and adds it to an image with Lambda's client and our wrapper.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use super::root::Root;
use super::{KERNEL_RAND, Runtime, RuntimeError, at, run, trust};

/// The versions that awslambdaric supports.
pub const MINORS: RangeInclusive<u8> = 10..=15;

/// The compiled wrapper's name in `/var/runtime`.
pub const WRAPPER_PYC: &str = "bootstrap.pyc";

const WRAPPER: &str = include_str!("../../python/bootstrap.py");
const SDK: &str = include_str!("../../../guest/sdk/python/quickmatch.py");
const STAGE: &str = include_str!("../../python/stage.py");
/// Lambda's client and the AWS SDK, with all that they need.
const PACKAGES: [&str; 10] = [
    "awslambdaric==4.2.3",
    "boto3==1.45.8",
    "botocore==1.45.8",
    "jmespath==1.1.0",
    "python-dateutil==2.9.0.post0",
    "s3transfer==0.19.5",
    "simplejson==4.3.0",
    "six==1.17.0",
    "snapshot-restore-py==1.0.0",
    "urllib3==2.8.1",
];

/// Distributions build their Python with profile-guided optimisation, and pyenv does not.
const DISTRIBUTION: &str = "/usr/bin";

/// Prints the real interpreter behind a shim or a virtual environment, after its kind.
const PROBE: &str = "import os, sys; print(sys.implementation.cache_tag + sys.abiflags, \
                     os.path.realpath(sys._base_executable))";

/// Changes whenever what we add to the host's Python does.
pub fn recipe() -> String {
    format!("{WRAPPER}{SDK}{STAGE}{PACKAGES:?}{KERNEL_RAND:?}")
}

/// The minor versions that the host has, best first.
pub fn installed() -> Vec<u8> {
    let mut found: Vec<_> = MINORS.rev().filter_map(|minor| Some((minor, find(minor)?))).collect();
    found.sort_by_key(|(_, interpreter)| !interpreter.starts_with(DISTRIBUTION));
    found.into_iter().map(|(minor, _)| minor).collect()
}

/// The host's best interpreter of this version.
pub fn find(minor: u8) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = [DISTRIBUTION.into()].into_iter().chain(env::split_paths(&path));
    let folders = folders.chain(pyenv_folders());
    folders.filter(|folder| folder.is_absolute()).find_map(|folder| probe(minor, &folder))
}

/// The interpreter of this version that `folder` has or leads to.
pub fn probe(minor: u8, folder: &Path) -> Option<PathBuf> {
    let candidate = folder.join(Runtime::Python(minor).to_string());
    let answer = run("probe", Command::new(candidate).args(["-I", "-S", "-c", PROBE])).ok()?;
    answer.trim_end().strip_prefix(&format!("cpython-3{minor} ")).map(PathBuf::from)
}

/// pyenv's shims run only the selected version, so the others are looked for directly.
fn pyenv_folders() -> Vec<PathBuf> {
    let root = env::var_os("PYENV_ROOT").map(PathBuf::from);
    let root = root.or_else(|| Some(env::home_dir()?.join(".pyenv")));
    let versions = root.and_then(|root| fs::read_dir(root.join("versions")).ok());
    let mut folders: Vec<_> =
        versions.into_iter().flatten().flatten().map(|entry| entry.path().join("bin")).collect();
    // Newest first: of two patch numbers, the longer is the greater.
    folders.sort_by(|a, b| (b.as_os_str().len(), b).cmp(&(a.as_os_str().len(), a)));
    folders
}

/// Adds `interpreter` to `root`. The empty folders `lang` and `runtime` become `/var/lang` and
/// `/var/runtime`. Returns the host's files that they were made from.
pub fn install(
    root: &mut Root,
    minor: u8,
    interpreter: &Path,
    lang: &Path,
    runtime: &Path,
) -> Result<Vec<PathBuf>, RuntimeError> {
    install_client(minor, interpreter, runtime)?;
    let wrapper = runtime.join(WRAPPER_PYC).with_extension("py");
    fs::write(&wrapper, WRAPPER).map_err(at(&wrapper))?;
    fs::write(runtime.join("quickmatch.py"), SDK).map_err(at(runtime))?;
    fs::write(runtime.join("kernel_rand.so"), KERNEL_RAND).map_err(at(runtime))?;

    let mut stage = Command::new(interpreter);
    // A fixed hash seed orders the sets in compiled code, so that a rebuild gives the same pages.
    stage.env_clear().env("PYTHONHASHSEED", "0").env("PYTHONUTF8", "1").current_dir(lang);
    stage.args(["-S", "-B", "-c", STAGE]).arg(lang).arg(runtime);
    let copied = run("compile Python's standard library", &mut stage)?;
    let mut originals = vec![interpreter.to_owned()];
    originals.extend(copied.lines().map(PathBuf::from));

    let name = Runtime::Python(minor).to_string();
    root.add_file(&format!("var/lang/bin/{name}"), interpreter);
    root.add_symlink("var/lang/bin/python3", &name);
    root.add_symlink("var/lang/bin/python", &name);
    root.add_symlink("usr/bin/python3", "/var/lang/bin/python3");
    root.add("var/lang", lang)?;
    let client = root.add("var/runtime", runtime)?;
    root.add_symlink("var/runtime/botocore/cacert.pem", trust::BUNDLE);

    // The originals, because an extension may find its libraries relative to itself.
    root.add_dependencies(interpreter)?;
    for file in originals.iter().chain(&client) {
        if file.extension().is_some_and(|extension| extension == "so") {
            root.add_dependencies(file)?;
        }
    }
    Ok(originals)
}

/// Installs wheels for `python3.{minor}` with any pip, whichever Python that pip belongs to.
fn install_client(minor: u8, interpreter: &Path, target: &Path) -> Result<(), RuntimeError> {
    let pip = |python: &Path| {
        let mut command = Command::new(python);
        // `-m` imports from the working directory, so make it one that holds nothing.
        command.args(["-m", "pip"]).current_dir(target);
        command
    };
    let python = [interpreter, Path::new("python3"), Path::new("/usr/bin/python3")]
        .into_iter()
        .find(|python| run("find pip", pip(python).arg("--version")).is_ok())
        .ok_or(RuntimeError::NoPip)?;

    let mut install = pip(python);
    install.args(["install", "--quiet", "--disable-pip-version-check", "--no-input", "--no-user"]);
    install.args(["--no-deps", "--no-compile", "--only-binary=:all:", "--implementation=cp"]);
    install.arg(format!("--python-version=3.{minor}")).arg("--target").arg(target).args(PACKAGES);
    run("install awslambdaric and boto3 with pip", &mut install).map(drop)
}
