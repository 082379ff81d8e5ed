//! A guest's dealings with the other functions of its domain.

use std::sync::Arc;

use quickmatch_abi::shm::{Ask, News};
use quickmatch_protocol::Socket;
use rustix::io::Errno;

use super::{Channel, Turn, violation};
use crate::backend::{Ended, Log, Offer};
use crate::shm::{Member, Port};

impl Channel {
    /// Lets the guest reach those, through the ivshmem device of its `vmm`.
    pub(crate) fn with_peers(self, member: Option<&Member>, vmm: &Arc<Socket>) -> Self {
        Self { port: member.map(|it| Port::new(it.clone(), vmm.clone())), ..self }
    }

    /// Whether its initialisation has left it with a connection to one, or with a region.
    pub(crate) fn is_sharing(&self) -> bool {
        self.port.as_ref().is_some_and(Port::is_holding)
    }

    /// Has the next [`Self::serve`] pass a connection to a guest that is ready, or serving others.
    pub(crate) fn offer(&mut self, offer: Offer) {
        self.port.iter_mut().zip([offer]).for_each(|(port, offer)| port.offer(offer));
    }

    /// Waits until the guest has closed all that it was offered, and is ready again. Dropping the
    /// future loses nothing.
    pub(crate) async fn serve(&mut self, log: &mut Log) -> Result<(), Ended> {
        match self.next_turn(log).await? {
            Turn::Served => Ok(()),
            _ => Err(violation("the guest replied with no invocation")),
        }
    }
}

/// Takes one step from a guest that may have no port.
pub(super) fn receive(
    port: Option<&mut Port>,
    outbox: &mut super::Outbox,
    ask: Ask,
) -> Result<Option<Turn>, Ended> {
    match (port, ask) {
        (Some(port), _) => Ok(port.receive(ask).map_err(violation)?.then_some(Turn::Served)),
        (None, Ask::Connect { id, .. } | Ask::Allocate { id, .. }) if outbox.has_room() => {
            let errno = Errno::NETUNREACH.raw_os_error() as u16;
            let refusal = News::Refused(id, errno, "only a server's functions share memory");
            outbox.push_shm(refusal);
            Ok(None)
        }
        (None, Ask::Connect { .. } | Ask::Allocate { .. }) => {
            Err(violation("the guest asked without reading"))
        }
        (None, _) => Ok(None),
    }
}
