//! Read-only file-system images of runtimes and function code.
