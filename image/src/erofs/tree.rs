//! The names and attributes of an image's files, checked as they are added.

use std::collections::BTreeMap;

use super::format::FileType;

/// The most files, directories and symlinks in an image, by default. Each costs at least a page.
const MAX_NODES: usize = 100_000;
const MAX_DEPTH: usize = 64;
/// Linux's `NAME_MAX`.
const MAX_NAME: usize = 255;
/// Linux's `PATH_MAX`, less room for a mount point.
pub const MAX_PATH: usize = 4000;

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
    #[error("is over the limit of {0} files and folders")]
    TooMany(usize),
    #[error("is a duplicate of another")]
    Duplicate,
    #[error("lies behind a symbolic link")]
    ThroughSymlink,
    #[error("lies inside a file")]
    ThroughFile,
    #[error("is a symbolic link whose target is empty, has a NUL or is over {MAX_PATH} bytes")]
    BadTarget,
    #[error("lies behind a loop of symbolic links, or too long a chain")]
    Loop,
    #[error("is a hard link to a folder or to nothing")]
    BadHardLink,
    #[error("must be a folder")]
    NotFolder,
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
    /// Read only of directories, since a file may be in several.
    pub parent: NodeId,
    pub attributes: Attributes,
    pub content: Content<F>,
}

pub(super) enum Content<F> {
    Directory(BTreeMap<Vec<u8>, NodeId>),
    Symlink(Vec<u8>),
    File { size: u64, source: F },
}

impl<F> Content<F> {
    pub fn empty_directory() -> Self {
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
    /// Those that were removed stay, out of the root's reach.
    pub(super) nodes: Vec<Node<F>>,
    pub(super) max_nodes: usize,
}

impl<F> Tree<F> {
    pub fn new() -> Self {
        Self::with_limit(MAX_NODES)
    }

    /// A tree to which this many names can be added, whether or not they stay.
    pub fn with_limit(max_nodes: usize) -> Self {
        let content = Content::empty_directory();
        let root = Node { parent: ROOT, attributes: Attributes::EXECUTABLE, content };
        Self { nodes: vec![root], max_nodes }
    }

    pub fn limit(&self) -> usize {
        self.max_nodes
    }

    /// Adds a directory, or sets the attributes of the one that is there.
    pub fn add_directory(
        &mut self,
        path: impl AsRef<[u8]>,
        attributes: Attributes,
    ) -> Result<(), PathError> {
        self.add(path.as_ref(), attributes, Content::empty_directory()).map(drop)
    }

    pub fn add_symlink(
        &mut self,
        path: impl AsRef<[u8]>,
        target: &[u8],
        mtime: u64,
    ) -> Result<(), PathError> {
        if target.is_empty() || target.len() > MAX_PATH || target.contains(&0) {
            return Err(PathError::BadTarget);
        }
        let attributes = Attributes { permissions: 0o777, mtime, anchor: None };
        self.add(path.as_ref(), attributes, Content::Symlink(target.into())).map(drop)
    }

    pub fn add_file(
        &mut self,
        path: impl AsRef<[u8]>,
        attributes: Attributes,
        size: u64,
        source: F,
    ) -> Result<(), PathError> {
        self.add(path.as_ref(), attributes, Content::File { size, source }).map(drop)
    }

    pub(super) fn add(
        &mut self,
        path: &[u8],
        attributes: Attributes,
        content: Content<F>,
    ) -> Result<NodeId, PathError> {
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
        Ok(id)
    }

    /// The child of `parent` with this name, made as a directory if there is none.
    fn enter(&mut self, parent: NodeId, name: &[u8]) -> Result<NodeId, PathError> {
        let next = self.nodes.len();
        let children = match &mut self.nodes[parent].content {
            Content::Directory(children) => children,
            Content::Symlink(_) => return Err(PathError::ThroughSymlink),
            Content::File { .. } => return Err(PathError::ThroughFile),
        };
        if let Some(&child) = children.get(name) {
            return Ok(child);
        }
        if next > self.max_nodes {
            return Err(PathError::TooMany(self.max_nodes));
        }
        children.insert(name.to_owned(), next);
        let content = Content::empty_directory();
        self.nodes.push(Node { parent, attributes: Attributes::EXECUTABLE, content });
        Ok(next)
    }
}

/// The names in a path, but for those that lead nowhere.
pub fn steps(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

fn split(path: &[u8]) -> Result<Vec<&[u8]>, PathError> {
    let names: Vec<_> = steps(path).collect();
    if path.starts_with(b"/") {
        Err(PathError::Absolute)
    } else if names.contains(&&b".."[..]) {
        Err(PathError::Escapes)
    } else if path.contains(&0) {
        Err(PathError::Nul)
    } else if path.len() > MAX_PATH || names.iter().any(|name| name.len() > MAX_NAME) {
        Err(PathError::TooLong)
    } else if names.len() > MAX_DEPTH {
        Err(PathError::TooDeep)
    } else {
        Ok(names)
    }
}
