//! The front end over real HTTP, in orders of events that a real guest cannot be made to keep.
//! The repository's `tests/` run the same server on real VMs.

mod cluster;
mod etcd;
mod fixtures;
mod functions;
mod invocations;
mod nodes;
mod puppet;
mod rig;
