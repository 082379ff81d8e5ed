//! Files on their way through a Unix socket.

use alloc::rc::Rc;
use alloc::vec::Vec;

use super::{Family, Network, Socket};
use crate::file::OpenFile;
use crate::{Errno, Result};

/// The most of those that are Unix sockets themselves. Each may hold the next, and closing the
/// first then closes them all by recursion, on the kernel's one stack.
const MAX_SOCKETS: usize = 128;

pub type Rights = Vec<Right>;

#[derive(Clone)]
pub struct Right {
    pub open: Rc<OpenFile>,
    _place: Option<Rc<()>>,
}

impl Right {
    pub fn new(open: Rc<OpenFile>, network: &Network) -> Result<Self> {
        let can_nest = open.kind::<Socket>().is_some_and(|socket| socket.family == Family::Unix);
        if can_nest && Rc::strong_count(&network.passing) > MAX_SOCKETS {
            return Err(Errno::ETOOMANYREFS);
        }
        Ok(Self { open, _place: can_nest.then(|| network.passing.clone()) })
    }
}
