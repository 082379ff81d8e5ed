//! A function's zip, from a folder or a file.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use quickmatch_image::{MAX_UNZIPPED_BYTES, MAX_ZIP_BYTES};
use walkdir::{DirEntry, WalkDir};
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

/// Names that are never a function's code.
const LEFT_OUT: [&str; 5] = [".DS_Store", ".git", ".hg", ".svn", "__pycache__"];

/// Files that mark their folder as a cache, a virtual environment, or a server's data and secrets.
const MARKERS: [&str; 3] = ["CACHEDIR.TAG", "pyvenv.cfg", "metadata.redb"];

/// The zip at `path`, or one made of the folder there.
pub fn load(path: &Path, progress: &ProgressBar) -> Result<Vec<u8>> {
    let zip = if path.is_dir() { pack(path, progress) } else { read(path) };
    let zip = zip.with_context(|| format!("cannot deploy {}", path.display()))?;
    ensure!(zip.len() as u64 <= MAX_ZIP_BYTES, "a zip must be at most {MAX_ZIP_BYTES} bytes");
    Ok(zip)
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut zip = Vec::new();
    File::open(path)?.take(MAX_ZIP_BYTES + 1).read_to_end(&mut zip)?;
    Ok(zip)
}

/// The same files always give the same zip. Links are followed, as `zip -r` follows them.
fn pack(folder: &Path, progress: &ProgressBar) -> Result<Vec<u8>> {
    let walk = WalkDir::new(folder).min_depth(1).follow_links(true).sort_by_file_name();
    let (mut entries, mut total) = (Vec::new(), 0u64);
    for entry in walk.into_iter().filter_entry(is_code) {
        let entry = entry?;
        let metadata = entry.metadata()?;
        total = total.saturating_add(metadata.len());
        ensure!(total <= MAX_UNZIPPED_BYTES, "it holds more than {MAX_UNZIPPED_BYTES} bytes");
        entries.push((entry.into_path(), metadata));
    }
    ensure!(!entries.is_empty(), "it is empty");

    super::stage(progress, "Packing", Some(total));
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (path, metadata) in entries {
        let name = path.strip_prefix(folder)?.to_str();
        let name = name.with_context(|| format!("the name {} is not UTF-8", path.display()))?;
        // A function's user must be able to read what only its author could here.
        let mode = if metadata.permissions().mode() & 0o111 == 0 { 0o644 } else { 0o755 };
        let options = SimpleFileOptions::DEFAULT.unix_permissions(mode);
        if metadata.is_dir() {
            zip.add_directory(name, options)?;
        } else {
            zip.start_file(name, options.compression_method(zip::CompressionMethod::Deflated))?;
            let file = File::open(&path).with_context(|| format!("cannot read {name}"))?;
            io::copy(&mut progress.wrap_read(file), &mut zip)?;
        }
    }
    Ok(zip.finish()?.into_inner())
}

fn is_code(entry: &DirEntry) -> bool {
    let is_marked = || MARKERS.iter().any(|marker| entry.path().join(marker).exists());
    let kind = entry.file_type();
    !LEFT_OUT.iter().any(|name| entry.file_name() == *name)
        && (kind.is_file() || kind.is_dir() && !is_marked())
}

#[cfg(test)]
pub mod tests {
    use std::fs;

    use zip::ZipArchive;

    use super::*;

    pub fn zip_of(files: &[(&str, &str)]) -> Vec<u8> {
        let folder = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        load(folder.path(), &ProgressBar::hidden()).unwrap()
    }

    #[test]
    fn history_caches_and_a_servers_secrets_stay_out() {
        let code = [("app.py", "1"), ("lib/é.py", "2")];
        let rest = [".git/HEAD", "lib/__pycache__/a.pyc", "env/pyvenv.cfg", "data/metadata.redb"];
        assert_eq!(zip_of(&[&code[..], &rest.map(|name| (name, ""))].concat()), zip_of(&code));
    }

    #[test]
    fn a_private_executable_becomes_one_that_the_function_can_run() {
        let folder = tempfile::tempdir().unwrap();
        let file = File::create(folder.path().join("bootstrap")).unwrap();
        file.set_permissions(fs::Permissions::from_mode(0o700)).unwrap();
        let zip = load(folder.path(), &ProgressBar::hidden()).unwrap();
        let mut zip = ZipArchive::new(Cursor::new(zip)).unwrap();
        assert_eq!(zip.by_name("bootstrap").unwrap().unix_mode().unwrap() & 0o777, 0o755);
    }

    #[test]
    fn a_loop_of_links_is_an_error() {
        let folder = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(".", folder.path().join("again")).unwrap();
        let error = load(folder.path(), &ProgressBar::hidden()).unwrap_err();
        assert!(format!("{error:#}").contains("loop"), "{error:#}");
    }
}
