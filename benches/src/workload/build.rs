//! From a function's sources to its folder and its zip, which are kept between runs.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use quickmatch_image::Runtime;
use serde::Deserialize;
use tempfile::TempDir;
use walkdir::WalkDir;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::Manifest;
use crate::bench::Bench;
use crate::options::made;

const CODE: &str = "code";
const ZIP: &str = "code.zip";

/// A script that writes a function's data. It is run once, in the function's folder.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preparation {
    script: String,
    /// Python packages that only the script needs.
    #[serde(default)]
    requirements: Vec<String>,
}

/// Gives the folder and the zip.
pub fn build(
    bench: &Bench,
    name: &str,
    source: &Path,
    manifest: &Manifest,
    runtime: Runtime,
) -> Result<(PathBuf, PathBuf)> {
    let mut hash = blake3::Hasher::new_derive_key(&runtime.to_string());
    for (name, path) in files(source)? {
        hash.update(name.as_os_str().as_bytes()).update(blake3::hash(&fs::read(path)?).as_bytes());
    }
    let all = made(bench.cache.join("functions"))?;
    let built = all.join(&hash.finalize().to_hex()[..16]);
    if !built.exists() {
        eprintln!("Building {name}.");
        let draft = TempDir::new_in(all)?;
        let code = draft.path().join(CODE);
        for (name, path) in files(source)? {
            let copy = code.join(name);
            copy.parent().map(fs::create_dir_all).transpose()?;
            fs::copy(path, copy)?;
        }
        if let Some(interpreter) = bench.runtimes.interpreter(runtime)? {
            complete(&code, manifest, runtime, &interpreter)?;
        }
        zip(&code, File::create(draft.path().join(ZIP))?)?;
        fs::rename(draft.path(), &built)?;
    }
    Ok((built.join(CODE), built.join(ZIP)))
}

/// Adds its packages, its data and its bytecode.
fn complete(code: &Path, manifest: &Manifest, runtime: Runtime, interpreter: &Path) -> Result<()> {
    let run = |command: &mut Command| {
        let status = command.current_dir(code).stdin(Stdio::null()).stdout(io::stderr()).status();
        let status = status.with_context(|| format!("cannot run {command:?}"))?;
        ensure!(status.success(), "{command:?} failed");
        Ok(())
    };
    let pip = |target: &Path| {
        let mut pip = Command::new(interpreter);
        pip.args(["-m", "pip", "install", "-qq", "--no-compile", "--target"]).arg(target);
        pip
    };
    let (is_python, tools) = (matches!(runtime, Runtime::Python(_)), TempDir::new()?);
    if is_python && code.join("requirements.txt").exists() {
        run(pip(code).args(["-r", "requirements.txt"]).args(&manifest.pip_flags))?;
    }
    if code.join("package.json").exists() && !code.join("node_modules").exists() {
        run(Command::new("npm").args(["install", "--silent", "--no-audit", "--omit=dev"]))?;
    }
    if let Some(Preparation { script, requirements }) = &manifest.prepare {
        if !requirements.is_empty() {
            run(pip(tools.path()).args(requirements))?;
        }
        let mut prepare = Command::new(interpreter);
        run(prepare
            .arg(script)
            .env("PYTHONPATH", tools.path())
            .env("PYTHONDONTWRITEBYTECODE", "1"))?;
    }
    if is_python {
        // A zip's times are too coarse for bytecode that is checked by them.
        let flags = ["-m", "compileall", "-qf", "--invalidation-mode=unchecked-hash", "."];
        // Packages often hold a file for another Python, which is never imported.
        _ = run(Command::new(interpreter).args(flags)).inspect_err(|error| eprintln!("{error}"));
    }
    Ok(())
}

fn zip(folder: &Path, out: File) -> Result<()> {
    let mut zip = ZipWriter::new(io::BufWriter::new(out));
    for (name, path) in files(folder)? {
        let mode = path.metadata()?.permissions().mode();
        zip.start_file_from_path(name, SimpleFileOptions::default().unix_permissions(mode))?;
        io::copy(&mut File::open(path)?, &mut zip)?;
    }
    Ok(io::Write::flush(&mut zip.finish()?)?)
}

/// The name within `folder` and the path of each file, in order.
fn files(folder: &Path) -> Result<Vec<(PathBuf, PathBuf)>> {
    let mut files = Vec::new();
    for entry in WalkDir::new(folder).follow_links(true).sort_by_file_name() {
        let path = entry?.into_path();
        if path.is_file() {
            files.push((path.strip_prefix(folder)?.into(), path));
        }
    }
    Ok(files)
}
