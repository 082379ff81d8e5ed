//! The guest kernel, built and embedded.
