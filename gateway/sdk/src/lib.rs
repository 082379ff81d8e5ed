//! Write network functions for byways.

pub mod layout;
