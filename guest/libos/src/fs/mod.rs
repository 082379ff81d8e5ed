//! The file tree: read-only EROFS images, and writable directories in memory.

mod erofs;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod generated;
mod metadata;
mod node;
#[cfg(test)]
mod tests;
mod tmpfs;
mod tree;
mod watcher;

pub use generated::Generated;
pub use metadata::{Kind, Metadata};
pub use node::Node;
pub use tmpfs::{Body, Device, Inode};
pub use tree::{Entry, Follow, Place, Tree};
pub use watcher::Watcher;

/// A name in a directory, what it names, and the cursor of the next.
type Listed<T> = (alloc::vec::Vec<u8>, T, usize);

/// The longest path, with its terminator, and the longest name in one.
pub const PATH_MAX: usize = 4096;
pub const NAME_MAX: usize = 255;
