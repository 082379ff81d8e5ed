//! A node's store of templates.
//!
//! This crate owns every page of every template: on the disk, in memory and in other tiers. It
//! trusts its own folder only as far as the hashes agree, and no tier, peer or VMM at all. It does
//! not know what a template is of, or how a guest is run.
//!
//! | Module | Does |
//! |---|---|
//! | `store` | Is the one door: creates, loads, moves, counts and verifies |
//! | `blob`, `manifest` | Name a template's files by the hashes of their pages |
//! | `tier` | Is what `disk`, `cxl`, `peer` and `s3` all are |
//! | `sources` | Finds a page in the nearest of those, and checks it |
//! | `memory` | Makes a template into what our VMM attaches, within a budget |
//! | `page_server` | Serves one to Firecracker instead |

mod address;
mod blob;
mod cxl;
mod disk;
#[cfg(test)]
mod fixtures;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod manifest;
mod memory;
mod name;
mod page_server;
mod peer;
mod progress;
mod s3;
mod sources;
mod store;
mod template;
#[cfg(any(test, feature = "fuzz"))]
mod testing;
mod tier;

pub use address::TierAddress;
use blob::{BATCH, Level, MAX_BYTES, Node};
pub use blob::{Blob, Pages};
use cxl::Cxl;
pub use disk::{Clash, Disk, Draft, Listed};
pub use manifest::{Entry, Manifest, Part};
pub use memory::{Loan, Prefault, Region, Regions, Resident, Tether};
pub use name::{BadName, Domain, Name};
pub use page_server::Paging;
pub use peer::{BadGrant, Grant, Key, Peer, Share};
pub use progress::Progress;
use s3::{S3, S3Settings};
pub use store::{Census, Damage, Difference, Material, Settings, Store, TierInfo, Verdict};
pub use template::{Lender, Template};
pub use tier::{Collected, InPlace, Medium, Tier};
