//! Finds the host's Node.js, and adds it to an image with Lambda's client and our wrapper.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use super::root::Root;
use super::{KERNEL_RAND, RuntimeError, at, run};
use crate::LAYERS_ROOT;
use crate::code::node_modules::{GATHERED, layer_folders};

/// The major versions that the wrapper supports.
pub const MAJORS: [u8; 1] = [20];

/// The wrapper's name in `/var/runtime`.
pub const WRAPPER: &str = "bootstrap.cjs";

/// What every thread loads first.
pub const PRELOAD: &str = "random.cjs";

const FILES: [(&str, &[u8]); 5] = [
    (WRAPPER, include_bytes!("../../node/bootstrap.cjs")),
    (PRELOAD, include_bytes!("../../node/random.cjs")),
    ("transport.cjs", include_bytes!("../../node/transport.cjs")),
    ("kernel_rand.node", KERNEL_RAND),
    // Never loaded, but the client must find it before it is given the wrapper's transport.
    ("aws-lambda-ric/dist/rapid-client.node", b""),
];

const CLIENT: &str = "aws-lambda-ric@3.3.0";
const SDK_VERSION: &str = "3.1178.0";

/// The whole SDK is hundreds of packages, so only those that most functions use.
const SDK: [&str; 9] = [
    "client-dynamodb",
    "client-lambda",
    "client-s3",
    "client-secrets-manager",
    "client-sns",
    "client-sqs",
    "client-ssm",
    "lib-dynamodb",
    "s3-request-presigner",
];

/// Changes whenever what we add to the host's Node.js does.
pub fn recipe() -> String {
    format!("{FILES:?}{CLIENT}{SDK_VERSION}{SDK:?}{GATHERED}")
}

/// Lambda's `NODE_PATH`, as far as it concerns layers.
pub fn search_path(major: u8) -> String {
    layer_folders(major).map(|folder| format!("{LAYERS_ROOT}/{folder}")).join(":")
}

/// The first `node` of this version on `PATH`.
pub fn find(major: u8) -> Option<PathBuf> {
    let path = env::var_os("PATH")?;
    env::split_paths(&path).filter(|it| it.is_absolute()).find_map(|folder| probe(major, &folder))
}

/// The `node` of this version that `folder` has or leads to.
pub fn probe(major: u8, folder: &Path) -> Option<PathBuf> {
    let mut node = Command::new(folder.join("node"));
    node.args(["-p", "parseInt(process.versions.node) + ' ' + process.execPath"]);
    run("probe", &mut node).ok()?.trim_end().strip_prefix(&format!("{major} ")).map(PathBuf::from)
}

/// Adds `node` to `root`. The empty folder `runtime` becomes `/var/runtime`.
pub fn install(root: &mut Root, node: &Path, runtime: &Path) -> Result<(), RuntimeError> {
    download(node, runtime)?;
    for (name, content) in FILES {
        fs::write(runtime.join(name), content).map_err(at(name))?;
    }
    root.add("var/runtime", runtime)?;
    // `import` ignores NODE_PATH, but it looks in every folder above the code.
    root.add_symlink("var/node_modules", format!("{LAYERS_ROOT}/{GATHERED}"));
    root.add_symlink("node_modules", "var/runtime/node_modules");
    root.add_file("var/lang/bin/node", node);
    root.add_dependencies(node)
}

/// Fetches the client and the SDK, and runs none of their scripts.
fn download(node: &Path, runtime: &Path) -> Result<(), RuntimeError> {
    let beside = Some(node.with_file_name("npm")).filter(|npm| npm.is_file());
    let npm = || {
        let mut npm = Command::new(beside.as_deref().unwrap_or(Path::new("npm")));
        npm.current_dir(runtime).arg("--prefix").arg(runtime);
        npm.args(["--ignore-scripts", "--prefer-offline", "--no-audit", "--loglevel=error"]);
        npm
    };
    let packages = SDK.map(|name| format!("@aws-sdk/{name}@{SDK_VERSION}"));
    run("install the AWS SDK with npm", npm().args(["install", "--no-save"]).args(packages))?;
    let scope = runtime.join("node_modules/@aws-sdk");
    for package in fs::read_dir(&scope).map_err(at(&scope))?.flatten() {
        // Thousands of files that only TypeScript reads. Not every package has them.
        _ = fs::remove_dir_all(package.path().join("dist-types"));
    }

    // Installing it would bring the tools to compile its transport.
    let archive = run("fetch aws-lambda-ric with npm", npm().args(["pack", CLIENT]))?;
    let archive = runtime.join(archive.trim());
    let mut tar = Command::new("tar");
    tar.current_dir(runtime).arg("-xzf").arg(&archive);
    tar.args(["--transform=s/^package/aws-lambda-ric/", "package/dist", "package/LICENSE"]);
    run("unpack aws-lambda-ric", &mut tar)?;
    fs::remove_file(&archive).map_err(at(&archive))
}
