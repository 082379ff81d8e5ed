//! The read-only file systems that a guest mounts, and how a function is started on them.
//!
//! This crate owns two kinds of EROFS image. A *code image* is made from a function's zip, which
//! is hostile and is never unpacked onto the host. A *runtime image* is made from the host's own
//! installation, which is trusted, and is kept in a [`RuntimeStore`].
//!
//! It knows nothing of VMs, templates or HTTP. Every call blocks.

mod code;
mod erofs;
mod runtime;

pub use code::{CodeError, MAX_UNZIPPED_BYTES, MAX_ZIP_BYTES, build_code_image, write_code_image};
pub use erofs::PathError;
pub use runtime::{
    Addition, FunctionSpec, Launch, Runtime, RuntimeError, RuntimeImage, RuntimeStore, SEARCH_PATH,
    UnknownRuntime, is_reserved_variable,
};

/// Where a function's code is mounted. It is also the working directory.
pub const TASK_ROOT: &str = "/var/task";

/// Where the runtime image and the code image are mounted, in that order.
pub const MOUNTS: [&str; 2] = ["/", TASK_ROOT];
