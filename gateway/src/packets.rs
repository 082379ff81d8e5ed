//! The packet path: an interface's frames, taken by AF_XDP and given to services through byways.
//!
//! It is one jailed process with one thread, which sees every account's packets and runs none of
//! their code. The server's hold on it is in `host`.
//!
//! ```text
//! wire ◀─▶ route ◀─▶ byway: a station for each function ◀─▶ stack ◀─▶ a function's connection
//!                                                        ╰─▶ card  ◀─▶ a Linux guest
//! ```
//!
//! | Module | Does |
//! |---|---|
//! | `path` | Takes orders, and moves packets from each part to the next |
//! | `wire`, `xsk`, `ether` | Send and receive frames, and answer for the path's addresses |
//! | `packet` | Decides what is a packet. Nothing else gets further |
//! | `route` | Knows whose a port is, and the way back to its clients |
//! | `byway`, `station`, `tray` | Hold a network function to its `terms` |
//! | `cell` | Turns a jailed process into a network function |
//! | `stack` | Ends TCP, and carries its bytes to and from shared memory |
//! | `card` | Readdresses packets for a guest that has a stack of its own |
//! | `desk`, `slice` | Sleep, wake promptly, and report to the server |

mod byway;
mod card;
#[expect(unsafe_code)]
pub(crate) mod cell;
mod desk;
mod ether;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod host;
mod orders;
mod packet;
pub(crate) mod path;
mod route;
#[expect(unsafe_code)]
mod slice;
mod stack;
mod station;
mod terms;
#[expect(unsafe_code)]
mod tray;
mod wire;
#[expect(unsafe_code)]
mod xsk;

pub use self::host::{Chain, Event, Function, Interface, Path, Standing};
pub use self::orders::{Id, Service, Tally};
pub use self::terms::Terms;

/// The argument that makes `quickmatch-gateway` the packet path.
pub const PATH: &str = "--packets";

/// The one that makes it a network function, whose name and arguments follow.
pub const FUNCTION: &str = "--function";

/// Strangers choose the keys, so each table has a seed of its own.
type Table<K, V> = foldhash::HashMap<K, V>;
