//! A node's store of templates.

#![allow(dead_code)]

mod blob;
mod cxl;
mod disk;
mod manifest;
mod name;
mod peer;
mod progress;
mod s3;
mod template;
#[cfg(test)]
mod testing;
mod tier;

pub use blob::{BATCH, Blob, Level, MAX_BYTES, Node, Pages};
pub use cxl::Cxl;
pub use disk::{Clash, Disk, Draft, Listed};
pub use manifest::{Entry, Manifest, Part};
pub use name::{BadName, Domain, Name};
pub use peer::{BadGrant, Grant, Peer, Share};
pub use progress::Progress;
pub use s3::{S3, S3Settings};
pub use template::Template;
pub use tier::{Collected, InPlace, Medium, Tier};
