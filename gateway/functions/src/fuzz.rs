//! Entry points for fuzzing: each function's arguments, and what clients send to it.

pub use crate::cipher::fuzz::*;
pub use crate::firewall::fuzz::*;
pub use crate::scanner::fuzz::*;
