//! What a flow's task has to tell the guest.

use std::io;
use std::net::Ipv4Addr;

use quickmatch_abi::flow::{Flow, FlowId, Transport};
use rustix::io::Errno;
use tokio::sync::mpsc;

/// A [`Flow`] from the host that owns its bytes.
#[derive(Debug)]
pub enum News {
    /// To this port of the guest's.
    Connect(u16),
    Connected,
    Data(Box<[u8]>),
    Credit(u32),
    Finish,
    Close(u16),
}

impl News {
    pub fn failure(error: &io::Error) -> Self {
        Self::Close(Errno::from_io_error(error).unwrap_or(Errno::IO).raw_os_error() as u16)
    }

    pub fn as_flow(&self) -> Flow<'_> {
        match self {
            Self::Connect(port) => {
                Flow::Connect(Transport::Tcp, (Ipv4Addr::UNSPECIFIED, *port).into())
            }
            Self::Connected => Flow::Connected,
            Self::Data(bytes) => Flow::Data(bytes),
            Self::Credit(bytes) => Flow::Credit(*bytes),
            Self::Finish => Flow::Finish,
            Self::Close(errno) => Flow::Close(*errno),
        }
    }
}

/// One flow's way into its gateway's queue.
pub struct Reporter {
    pub id: FlowId,
    pub queue: mpsc::Sender<(FlowId, News)>,
}

impl Reporter {
    /// Waits for room. News for a gateway that has gone is dropped.
    pub async fn tell(&self, news: News) {
        _ = self.queue.send((self.id, news)).await;
    }
}
