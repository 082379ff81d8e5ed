//! The guest's Linux-compatible library OS.
