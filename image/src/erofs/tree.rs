//! The names and attributes of an image's files, checked as they are added.

use std::collections::BTreeMap;

use super::format::FileType;

/// The most files, directories and symlinks in one image. Each costs at least a page.
const MAX_NODES: usize = 100_000;
const MAX_DEPTH: usize = 64;
/// Linux's `NAME_MAX`.
const MAX_NAME: usize = 255;
/// Linux's `PATH_MAX`, less room for a mount point.
const MAX_PATH: usize = 4000;

/// Why a path cannot be part of an image. Each message continues "the entry ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum PathError {
    #[error("has an absolute path")]
    Absolute,
    #[error("escapes its folder through `..`")]
    Escapes,
    #[error("has a NUL in its name")]
    Nul,
    #[error("has a name over {MAX_NAME} bytes or a path over {MAX_PATH} bytes")]
    TooLong,
    #[error("is nested more than {MAX_DEPTH} deep")]
    TooDeep,
    #[error("is over the limit of {MAX_NODES} files and folders")]
    TooMany,
    #[error("is a duplicate of another")]
    Duplicate,
    #[error("lies behind a symbolic link")]
    ThroughSymlink,
    #[error("lies inside a file")]
    ThroughFile,
    #[error("is a symbolic link whose target is empty, has a NUL or is over {MAX_PATH} bytes")]
    BadTarget,
}

/// What a file has beside its type and size. The owner is always root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attributes {
    pub permissions: u16,
    /// Seconds since the Unix epoch.
    pub mtime: u64,
    /// The offset in it, a whole number of blocks, at which a huge page of the image is to begin.
    /// For a file that fills one, the default is its start.
    pub anchor: Option<u64>,
}

impl Attributes {
    pub const READABLE: Self = Self { permissions: 0o644, mtime: 0, anchor: None };
    pub const EXECUTABLE: Self = Self { permissions: 0o755, mtime: 0, anchor: None };
}

pub(super) type NodeId = usize;
pub(super) const ROOT: NodeId = 0;

pub(super) struct Node<F> {
    pub parent: NodeId,
    pub attributes: Attributes,
    pub content: Content<F>,
}

pub(super) enum Content<F> {
    Directory(BTreeMap<String, NodeId>),
    Symlink(Vec<u8>),
    File { size: u64, source: F },
}

impl<F> Content<F> {
    fn empty_directory() -> Self {
        Self::Directory(BTreeMap::new())
    }

    pub fn file_type(&self) -> FileType {
        match self {
            Self::Directory(_) => FileType::Directory,
            Self::Symlink(_) => FileType::Symlink,
            Self::File { .. } => FileType::File,
        }
    }
}

/// An image without its files' bytes: an `F` says where each will come from.
///
/// Paths are relative, with `/` between names. Missing parents are made.
pub struct Tree<F> {
    pub(super) nodes: Vec<Node<F>>,
}

impl<F> Tree<F> {
    pub fn new() -> Self {
        let content = Content::empty_directory();
        Self { nodes: vec![Node { parent: ROOT, attributes: Attributes::EXECUTABLE, content }] }
    }

    /// Adds a directory, or sets the attributes of the one that is there.
    pub fn add_directory(&mut self, path: &str, attributes: Attributes) -> Result<(), PathError> {
        self.add(path, attributes, Content::empty_directory())
    }

    pub fn add_symlink(&mut self, path: &str, target: &[u8], mtime: u64) -> Result<(), PathError> {
        if target.is_empty() || target.len() > MAX_PATH || target.contains(&0) {
            return Err(PathError::BadTarget);
        }
        self.add(
            path,
            Attributes { permissions: 0o777, mtime, anchor: None },
            Content::Symlink(target.into()),
        )
    }

    pub fn add_file(
        &mut self,
        path: &str,
        attributes: Attributes,
        size: u64,
        source: F,
    ) -> Result<(), PathError> {
        self.add(path, attributes, Content::File { size, source })
    }

    fn add(
        &mut self,
        path: &str,
        attributes: Attributes,
        content: Content<F>,
    ) -> Result<(), PathError> {
        let known = self.nodes.len();
        let id =
            split(path)?.into_iter().try_fold(ROOT, |parent, name| self.enter(parent, name))?;
        let node = &mut self.nodes[id];
        match (&node.content, &content) {
            _ if id >= known => node.content = content,
            (Content::Directory(_), Content::Directory(_)) => {}
            _ => return Err(PathError::Duplicate),
        }
        node.attributes = attributes;
        Ok(())
    }

    /// The child of `parent` with this name, made as a directory if there is none.
    fn enter(&mut self, parent: NodeId, name: &str) -> Result<NodeId, PathError> {
        let next = self.nodes.len();
        let children = match &mut self.nodes[parent].content {
            Content::Directory(children) => children,
            Content::Symlink(_) => return Err(PathError::ThroughSymlink),
            Content::File { .. } => return Err(PathError::ThroughFile),
        };
        if let Some(&child) = children.get(name) {
            return Ok(child);
        }
        if next > MAX_NODES {
            return Err(PathError::TooMany);
        }
        children.insert(name.to_owned(), next);
        let content = Content::empty_directory();
        self.nodes.push(Node { parent, attributes: Attributes::EXECUTABLE, content });
        Ok(next)
    }
}

fn split(path: &str) -> Result<Vec<&str>, PathError> {
    let names: Vec<_> = path.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    if path.starts_with('/') {
        Err(PathError::Absolute)
    } else if names.contains(&"..") {
        Err(PathError::Escapes)
    } else if path.contains('\0') {
        Err(PathError::Nul)
    } else if path.len() > MAX_PATH || names.iter().any(|name| name.len() > MAX_NAME) {
        Err(PathError::TooLong)
    } else if names.len() > MAX_DEPTH {
        Err(PathError::TooDeep)
    } else {
        Ok(names)
    }
}
