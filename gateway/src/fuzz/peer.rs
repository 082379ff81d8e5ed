//! Policies under which a guest reaches no socket.

use std::future::pending;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::pin::Pin;
use std::sync::Arc;

use tokio::io::{AsyncWriteExt, DuplexStream, copy, sink, split};

use crate::{Egress, Policy, Service, SharedEgress};

pub const PEER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 1), 80);

/// Its low bits say whether it finishes and whether it reads, and the others how much it sends.
#[derive(Debug)]
struct Peer(u8);

impl Service for Peer {
    fn serve(self: Arc<Self>, stream: DuplexStream) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(async move {
            let (mut reader, mut writer) = split(stream);
            let bytes = Vec::from_iter((0..=u8::MAX).cycle().take(usize::from(self.0 >> 2).pow(3)));
            if writer.write_all(&bytes).await.is_ok() && self.0 & 1 != 0 {
                _ = writer.shutdown().await;
            }
            if self.0 & 2 != 0 { _ = copy(&mut reader, &mut sink()).await } else { pending().await }
        })
    }
}

/// Everything is closed.
pub fn sealed() -> Policy {
    let egress = SharedEgress::default();
    egress.set(Egress { is_sealed: true, ..Egress::default() });
    egress.policy(None)
}

/// The same, but the host itself answers at [`PEER`], with bytes that count up from zero.
pub fn with_peer(ways: u8) -> Policy {
    sealed().with_service(PEER, Arc::new(Peer(ways)))
}
