//! A writer of uncompressed EROFS, laid out so that a guest can map every file in place.
//!
//! ```text
//! | superblock, inodes | directories | symlinks and files | zeros, up to a 2 MiB boundary |
//! ```
//!
//! Every inode's data starts on a page and is padded with zeros to a whole one, so equal files in
//! different images are equal pages. The bytes depend on the [`Tree`] alone, not on the order in
//! which it was filled.

mod edit;
mod format;
#[cfg(feature = "fuzz")]
pub mod listing;
mod places;
#[cfg(test)]
mod tests;
mod tree;
mod writer;

pub use tree::{Attributes, MAX_PATH, PathError, Tree, steps};
