//! Finding out that the far end of a connection has gone without a word.

use std::io;
use std::time::Duration;

use rustix::net::sockopt;
use tokio::net::TcpStream;

const PROBES: u32 = 3;

/// Has an idle `socket` fail once its peer has been silent for a few times `patience`.
pub fn watch(socket: &TcpStream, patience: Duration) -> io::Result<()> {
    let interval = patience.max(Duration::from_secs(1));
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, interval)?;
    sockopt::set_tcp_keepintvl(socket, interval)?;
    sockopt::set_tcp_keepcnt(socket, PROBES)?;
    socket.set_nodelay(true)
}

/// The same for one that has sent something, or with `None` no longer. Linux then also gives up on
/// a peer that is alive and does not read.
pub fn watch_writes(socket: &TcpStream, patience: Option<Duration>) -> io::Result<()> {
    let limit = patience.unwrap_or_default() * (PROBES + 1);
    Ok(sockopt::set_tcp_user_timeout(socket, limit.as_millis() as u32)?)
}
