//! Checks and stacks an image's layers, and adds what a guest needs.

use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Instant;

use super::archive::{Archive, Contents};
use super::digest::{Digest, Hashed};
use super::manifest::{Configuration, Document, Store};
use super::registry::Repository;
use super::stream::{Allowance, decompressed};
use super::untar::Files;
use super::{Container, ContainerError, PATIENCE, Source};
use crate::erofs::{Attributes, PathError};
use crate::runtime::{MOUNT_POINTS, name_service};
use crate::{LAYERS_ROOT, TASK_ROOT};

/// A root file system that has yet to be written.
pub struct Flattened {
    pub container: Container,
    files: Files,
}

/// A layer as it is stored, and the digest of those bytes if the image gives one.
type Layer<'a> = Result<(Box<dyn Read + 'a>, Option<&'a Digest>), ContainerError>;

impl Flattened {
    pub fn of(source: Source, scratch: &Path) -> Result<Self, ContainerError> {
        let deadline = Instant::now() + PATIENCE;
        let stack = Stack { files: Files::new(scratch, deadline)?, deadline };
        let mut root = match source {
            Source::Registry { reference, registries } => {
                let repository = Repository::new(reference.parse()?, registries, deadline)?;
                let (digest, document) = repository.named()?;
                stack.follow(&digest, document, &repository)?
            }
            Source::Archive(file) => {
                let archive = Archive::read(file, scratch, deadline)?;
                match archive.contents()? {
                    Contents::Layout(digest, document) => {
                        stack.follow(&digest, document, &archive)?
                    }
                    Contents::Saved(digest, configuration, paths) => {
                        let layers = paths.iter().map(|path| Ok((archive.open(path)?, None)));
                        stack.build(&digest, configuration, layers)?
                    }
                }
            }
        };
        root.furnish()?;
        Ok(root)
    }

    /// Whether `path` leads to a file.
    pub fn has(&self, path: &str) -> bool {
        self.files.open(path).is_some()
    }

    pub fn write(self, out: impl Write) -> Result<Container, ContainerError> {
        let Files { tree, spool, .. } = &self.files;
        let written = tree.write(out, |span, out| io::copy(&mut spool.read(*span), out).map(drop));
        written.map(|()| self.container).map_err(ContainerError::Output)
    }

    /// Adds what Docker would when it starts a container.
    fn furnish(&mut self) -> Result<(), ContainerError> {
        let tree = &mut self.files.tree;
        for path in MOUNT_POINTS {
            tree.remove(path);
        }
        let others = [TASK_ROOT, LAYERS_ROOT, &self.container.working_directory];
        for path in MOUNT_POINTS.into_iter().chain(others) {
            let made = tree.resolve(path).and_then(|place| match tree.contains(&place) {
                true if tree.is_directory(&place) => Ok(()),
                true => Err(PathError::NotFolder),
                false => tree.add_directory(place, Attributes::EXECUTABLE),
            });
            made.map_err(|cause| ContainerError::path(path.as_bytes(), cause))?;
        }
        name_service().iter().try_for_each(|(path, text)| self.files.put_text(path, text))
    }
}

struct Stack {
    files: Files,
    deadline: Instant,
}

impl Stack {
    fn follow(
        self,
        digest: &Digest,
        document: Document,
        store: &dyn Store,
    ) -> Result<Flattened, ContainerError> {
        let (configuration, layers) = document.image(store)?;
        let layers = layers.iter().map(|layer| -> Layer {
            Ok((Box::new(store.blob(&layer.digest)?.take(layer.size)), Some(&layer.digest)))
        });
        self.build(digest, configuration, layers)
    }

    /// Each of `layers` is fetched only when its turn comes.
    fn build<'a>(
        mut self,
        digest: &Digest,
        configuration: Configuration,
        layers: impl ExactSizeIterator<Item = Layer<'a>>,
    ) -> Result<Flattened, ContainerError> {
        let (container, tar_digests) = configuration.check(digest, layers.len())?;
        let [stored_bytes, tar_bytes] = [self.deadline; 2].map(Allowance::of_image);
        for ((layer, tar_digest), number) in layers.zip(tar_digests).zip(1..) {
            let ((stored, stored_digest), part) = (layer?, format!("layer {number}"));
            let failed = ContainerError::reading(&part);
            let mut stored = Hashed::new(stored_bytes.meter(stored));
            let mut tar = Hashed::new(tar_bytes.meter(decompressed(&mut stored).map_err(&failed)?));
            let added =
                self.files.add(&mut tar, &part).and_then(|()| tar.finish().map_err(&failed));
            // If the bytes are not the right ones, that is why they made no sense.
            if let (Some(digest), Ok(_) | Err(ContainerError::Unreadable { .. })) =
                (stored_digest, &added)
            {
                digest.check(&stored.finish().map_err(&failed)?, &part)?;
            }
            tar_digest.check(&added?, &part)?;
        }
        Ok(Flattened { container, files: self.files })
    }
}
