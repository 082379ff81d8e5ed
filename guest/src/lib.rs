//! The guest kernel, built and embedded.
//!
//! Its source is in two parts beside this crate: `libos`, the operating system as a safe
//! library, and `kernel`, the machine layer that it runs on.

/// The kernel, as an ELF file for Linux's 64-bit boot protocol.
pub static KERNEL: &[u8] = include_bytes!(env!("QUICKMATCH_KERNEL"));
