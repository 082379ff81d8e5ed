//! A function's zip and layers, turned into a code image without touching the host's file system.

mod entrypoint;
pub(crate) mod node_modules;
mod unzip;

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use tempfile::NamedTempFile;

use crate::Runtime;
use crate::erofs::{PathError, Tree};
pub use entrypoint::Entrypoint;
use unzip::{Archive, Entry, Listing};

/// The largest zip, in bytes. It is Lambda's limit.
pub const MAX_ZIP_BYTES: u64 = 52_428_800;

/// The most that a function's zip and layers may inflate to together, in bytes. It is Lambda's limit.
pub const MAX_UNZIPPED_BYTES: u64 = 262_144_000;

/// The folders of an image with layers.
pub(crate) const TASK: &str = "task";
pub(crate) const OPT: &str = "opt";

/// Why a zip did not become an image. All but [`CodeError::Output`] are the zip's fault.
///
/// Entries' names are cut short and escaped, so the messages are fit to show.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum CodeError {
    #[error("Zipped size must be at most {MAX_ZIP_BYTES} bytes, and this zip has {0}")]
    ZipTooLarge(u64),
    #[error("Unzipped size must be smaller than {MAX_UNZIPPED_BYTES} bytes")]
    UnzippedTooLarge,
    #[error("Could not unzip uploaded file: {0}")]
    NotAZip(String),
    #[error("Uploaded file must be a non-empty zip")]
    Empty,
    #[error("The zip has duplicate entries: two have the same name")]
    DuplicateNames,
    #[error("The zip's entries overlap, as a zip bomb's do")]
    Overlapping,
    #[error("The zip's entry {name:?} {cause}")]
    Path { name: String, cause: PathError },
    #[error("The zip's entry {name:?} is encrypted")]
    Encrypted { name: String },
    #[error("The zip's entry {name:?} uses a compression method other than deflate")]
    Compression { name: String },
    #[error("The zip's entry {name:?} is damaged: {cause}")]
    Damaged { name: String, cause: String },
    #[error(
        "Function code combined with layers exceeds the maximum allowed size of \
         {MAX_UNZIPPED_BYTES} bytes. The actual size is {0} bytes."
    )]
    LayersTooLarge(u64),
    #[error("Function code combined with layers {0}")]
    Combined(PathError),
    #[error("Layer {number}: {cause}")]
    Layer { number: usize, cause: Box<CodeError> },
    #[error("Lambda extensions are not supported, and the layer has {name:?}")]
    Extension { name: String },
    #[error(
        "Everything in the zip is inside the folder {folder:?}, so {file:?} is not at the top, \
         where the runtime looks for it. Zip the folder's contents, not the folder"
    )]
    TopFolder { folder: String, file: String },
    #[error(
        "The #! line of bootstrap ends in CRLF, as Windows writes it, so it names no program. \
         Save the file with LF line ends"
    )]
    BootstrapCrlf,
    #[error("A byte-order mark hides the #! line of bootstrap. Save the file without one")]
    BootstrapByteOrderMark,
    #[error("Could not write the code image: {0}")]
    Output(#[from] io::Error),
}

/// Makes `path` the image of `zip`, atomically and durably. An error leaves nothing behind.
pub fn build_code_image(zip: &[u8], path: &Path) -> Result<(), CodeError> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path);
    let partial = NamedTempFile::new_in(folder)?;
    write_code_image(zip, partial.as_file())?;
    partial.as_file().sync_all()?;
    partial.persist(&path).map_err(io::Error::from)?;
    Ok(File::open(folder)?.sync_all()?)
}

/// Streams the image of `zip` to `out`. The same zip always gives the same bytes.
pub fn write_code_image(zip: &[u8], out: impl Write) -> Result<(), CodeError> {
    Package::of(unzip::list(zip, 0)?).write(out)
}

/// What a runtime must know of a function's code to start it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FunctionImage {
    /// A layer has a `bootstrap`, and the function's own zip has none.
    pub bootstrap_in_layer: bool,
}

/// Streams a function's image to `out`, unless it is packaged so that it could never start.
///
/// With no `layers` the zip is the image's root. With some, the root has `task`, which is the
/// zip, and `opt`, in which a later layer's file takes the place of an earlier one's.
pub fn write_function_image(
    zip: &[u8],
    layers: &[&[u8]],
    entrypoint: Entrypoint,
    out: impl Write,
) -> Result<FunctionImage, CodeError> {
    let code = unzip::list(zip, 0)?;
    let mut package =
        if layers.is_empty() { Package::of(code) } else { Package::layered(code, layers)? };
    if let (Runtime::Node(major), true) = (entrypoint.runtime, package.is_layered()) {
        node_modules::gather(&mut package.tree, major).map_err(CodeError::Combined)?;
    }
    let image = entrypoint.prepare(&mut package)?;
    package.write(out).map(|()| image)
}

/// Checks that `zip` can be a layer, down to each file's CRC.
pub fn check_layer(zip: &[u8]) -> Result<(), CodeError> {
    Package::of(list_layer(zip, 0)?).write(io::sink())
}

fn list_layer(zip: &[u8], number: usize) -> Result<Listing<'_>, CodeError> {
    let layer = unzip::list(zip, number)?;
    let extension = layer.tree.names("extensions").find(|name| !is_litter(name));
    match extension.map(|name| format!("extensions/{}", String::from_utf8_lossy(name))) {
        Some(name) => Err(CodeError::Extension { name }),
        None => Ok(layer),
    }
}

/// Whether this is one of the names that macOS adds to a zip.
fn is_litter(name: &[u8]) -> bool {
    matches!(name, b"__MACOSX" | b".DS_Store")
}

/// The files of an image, and the zips that they come from.
struct Package<'a> {
    tree: Tree<Entry>,
    archives: Vec<Archive<'a>>,
}

impl<'a> Package<'a> {
    fn of(zip: Listing<'a>) -> Self {
        Self { tree: zip.tree, archives: vec![zip.archive] }
    }

    fn layered(code: Listing<'a>, layers: &[&'a [u8]]) -> Result<Self, CodeError> {
        let (mut tree, mut archives, mut unzipped) =
            (Tree::new(), vec![code.archive], code.unzipped);
        tree.graft(TASK, code.tree).map_err(CodeError::Combined)?;
        for (zip, number) in layers.iter().zip(1..) {
            let layer = list_layer(zip, number).map_err(|error| error.of_zip(number))?;
            tree.graft(OPT, layer.tree).map_err(CodeError::Combined)?;
            archives.push(layer.archive);
            unzipped += layer.unzipped;
        }
        if unzipped > MAX_UNZIPPED_BYTES {
            return Err(CodeError::LayersTooLarge(unzipped));
        }
        Ok(Self { tree, archives })
    }

    fn is_layered(&self) -> bool {
        self.archives.len() > 1
    }

    fn write(mut self, out: impl Write) -> Result<(), CodeError> {
        let mut buffer = vec![0; 64 << 10];
        self.tree.write(out, |entry, out| {
            let inflated = entry.inflate(&mut self.archives[entry.zip], &mut buffer, out);
            inflated.map_err(|error| error.of_zip(entry.zip))
        })
    }
}

impl CodeError {
    /// Says which layer is at fault, if one is.
    fn of_zip(self, number: usize) -> Self {
        match self {
            Self::Output(_) => self,
            _ if number == 0 => self,
            _ => Self::Layer { number, cause: Box::new(self) },
        }
    }
}
