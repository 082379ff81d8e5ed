//! From stored code to the files that a template is made of.

use std::fs::{self, File};
use std::io::{self, Write};

use quickmatch_image::{
    CodeError, Entrypoint, FunctionImage, write_code_image, write_function_image,
};
use sha2::{Digest, Sha256};
use tempfile::TempPath;

use super::{Blob, CodeStore};
use crate::backend::Layout;
use crate::error::{ApiError, Kind};
use crate::function::Function;

/// A function's code, in files that last while a template is made of them.
pub struct Code {
    /// Each of the function's blobs in turn.
    pub sources: TempPath,
    pub image: TempPath,
    pub layout: Layout,
    pub contents: FunctionImage,
}

impl CodeStore {
    /// Makes the image of a zip that is no function's.
    pub fn image(&self, domain: &str, zip: &[u8]) -> Result<TempPath, ApiError> {
        let file = self.scratch(domain).map_err(|error| refusal(error.into()))?;
        write_code_image(zip, file.as_file()).map(|()| file.into_temp_path()).map_err(refusal)
    }

    /// Makes a function's image, which is also how its zip is checked.
    pub fn unpack(&self, function: &Function) -> Result<Code, ApiError> {
        let Function { domain, settings, .. } = function;
        let doing = format!("read the code of {}", function.name);
        let failed = |error| ApiError::host(&doing, error);
        let (Some(runtime), Some(handler)) = (settings.runtime, &settings.handler) else {
            return self.container(domain, &function.package.blob).map_err(failed);
        };
        let zips = function.blobs().map(|blob| self.read(domain, blob));
        let zips = zips.collect::<io::Result<Vec<_>>>().map_err(failed)?;
        let (zip, layers) = (&zips[0], Vec::from_iter(zips[1..].iter().map(Vec::as_slice)));
        let write = || {
            let (image, mut sources) = (self.scratch(domain)?, self.scratch(domain)?);
            let entrypoint = Entrypoint { runtime, handler };
            let contents = write_function_image(zip, &layers, entrypoint, image.as_file())?;
            zips.iter().try_for_each(|zip| sources.write_all(zip))?;
            let layout = if layers.is_empty() { Layout::Zip } else { Layout::Layered };
            let (sources, image) = (sources.into_temp_path(), image.into_temp_path());
            Ok(Code { sources, image, layout, contents })
        };
        write().map_err(refusal)
    }

    /// A container is stored as its image.
    fn container(&self, domain: &str, blob: &Blob) -> io::Result<Code> {
        let (path, folder) = (self.path(domain, blob), self.folder(domain)?);
        if Blob::of(&File::open(&path)?)? != *blob {
            return Err(damaged());
        }
        let link = || tempfile::Builder::new().make_in(&folder, |at| fs::hard_link(&path, at));
        let (sources, image) = (link()?.into_temp_path(), link()?.into_temp_path());
        Ok(Code { sources, image, layout: Layout::Container, contents: FunctionImage::default() })
    }

    fn read(&self, domain: &str, blob: &Blob) -> io::Result<Vec<u8>> {
        let bytes = fs::read(self.path(domain, blob))?;
        if Sha256::digest(&bytes)[..] == blob.sha256 { Ok(bytes) } else { Err(damaged()) }
    }
}

fn damaged() -> io::Error {
    io::Error::other("it is damaged; deploy the function again")
}

/// What a caller is told of a zip that made no image.
pub fn refusal(error: CodeError) -> ApiError {
    match error {
        CodeError::Output(cause) => ApiError::host("write a code image", cause),
        CodeError::ZipTooLarge(_) => Kind::RequestEntityTooLarge.because(error),
        _ => ApiError::invalid(error),
    }
}
