//! Builds a runtime's image, and records what it was made from.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::root::Root;
use super::{Runtime, RuntimeError, at, java, node, python, system, trust};

/// Raise it when the manifest or the image's layout changes. Any other version is rebuilt.
const FORMAT: u32 = 3;
const MANIFEST: &str = "manifest.json";

/// The folder that becomes `/var/runtime`.
pub const CLIENT: &str = "runtime";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    /// The hash of what we add to the host's files.
    recipe: String,
    /// The image's file name.
    pub image: ImageName,
    pub interpreter: Option<PathBuf>,
    /// The operator's extra certificates.
    pub certificates: String,
    inputs: Vec<Input>,
    pub root: Root,
}

impl Manifest {
    /// `None` if it is absent, damaged or of another version.
    pub fn read(folder: &Path) -> Option<Self> {
        Self::parse(&fs::read(folder.join(MANIFEST)).ok()?)
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok().filter(|it: &Self| it.format == FORMAT)
    }

    pub fn is_current(&self, folder: &Path) -> bool {
        self.recipe == recipe()
            && folder.join(&self.image).is_file()
            && self.inputs.iter().all(|input| Input::of(&input.path).is_ok_and(|now| now == *input))
    }

    /// Fills the new `folder` with all that is published.
    pub fn build(
        runtime: Runtime,
        interpreter: Option<PathBuf>,
        certificates: String,
        folder: &Path,
    ) -> Result<Self, RuntimeError> {
        let (lang, client) = (folder.join("lang"), folder.join(CLIENT));
        for folder in [&lang, &client] {
            fs::create_dir_all(folder).map_err(at(folder))?;
        }
        let (mut root, mut inputs) = (Root::default(), Vec::from_iter(trust::host_bundle()));
        let host_bundle = inputs.first().map(|bundle| trust::read(bundle)).transpose()?;
        let bundle = host_bundle.unwrap_or_default() + &certificates;
        match (runtime, &interpreter) {
            (Runtime::Python(minor), Some(python)) => {
                inputs.extend(python::install(&mut root, minor, python, &lang, &client)?);
            }
            (Runtime::Node(_), Some(node)) => node::install(&mut root, node, &client)?,
            (Runtime::Java(_), Some(java)) => java::install(&mut root, java, &bundle, &client)?,
            _ => {}
        }
        system::install(&mut root)?;
        trust::install(&mut root, &bundle);
        inputs.extend(root.detach(&folder.canonicalize().map_err(at(folder))?));

        let manifest = Self {
            format: FORMAT,
            recipe: recipe(),
            image: write_image(folder, |file| root.write(folder, file))?.0,
            interpreter,
            certificates,
            inputs: inputs.iter().map(|path| Input::of(path)).collect::<Result<_, _>>()?,
            root,
        };
        // Not synced: a manifest that a crash has torn does not parse, and is rebuilt.
        fs::write(folder.join(MANIFEST), serde_json::to_vec(&manifest).map_err(io::Error::from)?)?;
        Ok(manifest)
    }
}

/// The name of an image's file, which cannot lead out of its folder.
#[derive(Debug, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ImageName(String);

impl TryFrom<String> for ImageName {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, &'static str> {
        let is_hex = |hash: &str| hash.bytes().all(|byte| byte.is_ascii_hexdigit());
        let is_right = name.strip_suffix(".erofs").is_some_and(is_hex);
        is_right.then_some(Self(name)).ok_or("an image is named by its hash")
    }
}

impl AsRef<Path> for ImageName {
    fn as_ref(&self) -> &Path {
        self.0.as_ref()
    }
}

/// Has `write` make an image in `folder`, under the hash of its content. Returns that name.
pub fn write_image<T>(
    folder: &Path,
    write: impl FnOnce(&File) -> Result<T, RuntimeError>,
) -> Result<(ImageName, T), RuntimeError> {
    let unnamed = folder.join("image");
    let file = File::create(&unnamed).map_err(at(&unnamed))?;
    let written = write(&file)?;
    file.sync_all()?;
    let hash = blake3::Hasher::new().update_reader(File::open(&unnamed)?)?.finalize();
    let name = ImageName(format!("{}.erofs", &hash.to_hex()[..32]));
    fs::rename(&unnamed, folder.join(&name))?;
    Ok((name, written))
}

/// A host file, and enough about it to notice an upgrade.
#[derive(PartialEq, Serialize, Deserialize)]
struct Input {
    path: PathBuf,
    size: u64,
    mtime: i64,
}

impl Input {
    fn of(path: &Path) -> Result<Self, RuntimeError> {
        let metadata = fs::metadata(path).map_err(at(path))?;
        Ok(Self { path: path.to_owned(), size: metadata.size(), mtime: metadata.mtime() })
    }
}

fn recipe() -> String {
    blake3::hash(
        [system::recipe(), python::recipe(), node::recipe(), java::recipe()].concat().as_bytes(),
    )
    .to_string()
}
