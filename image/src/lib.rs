//! The read-only file systems that a guest mounts, and how a function is started on them.
//!
//! This crate owns three kinds of EROFS image. A *code image* is made from a function's zip and
//! layers, and a *container image* from what a registry or an archive holds. Both are hostile, and
//! are never unpacked onto the host. A *runtime image* is made from the host's own installation or
//! from a container image that the operator chose, and is kept in a [`RuntimeStore`].
//!
//! It knows nothing of VMs, templates or accounts. Every call blocks.

mod code;
mod container;
mod erofs;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod runtime;

pub use code::{
    CodeError, Entrypoint, FunctionImage, MAX_UNZIPPED_BYTES, MAX_ZIP_BYTES, build_code_image,
    check_layer, write_code_image, write_function_image,
};
pub use container::{
    Container, ContainerError, Reference, Registries, Registry, Source, write_container_image,
};
pub use erofs::PathError;
pub use runtime::{
    Addition, FunctionSpec, Launch, Runtime, RuntimeError, RuntimeImage, RuntimeStore,
    UnknownRuntime, is_reserved_variable,
};

/// Where a function's code is mounted. It is also the working directory.
pub const TASK_ROOT: &str = "/var/task";

/// Where a function's layers are mounted.
const LAYERS_ROOT: &str = "/opt";

/// The folders of a code image that has layers, and where each is mounted.
pub const LAYERED_FOLDERS: [(&str, &str); 2] = [(code::TASK, TASK_ROOT), (code::OPT, LAYERS_ROOT)];
