//! The process that carries one domain's connections beyond that domain's memory on one node.
//!
//! It holds an end of each connection, as a guest would, and has a task for it on its one thread.
//! It is jailed, opens nothing, and is given all that it uses by the server.
//!
//! | Module | Does |
//! |---|---|
//! | `tunnel` | Carries a connection to another node, in `frame`s that a `cipher` may hide |
//! | `inbound` | Carries a stranger's plain bytes |
//! | `bridge` | Copies to another domain |
//! | `line` | Reads and writes the rings |
//! | `stream`, `uring` | Move spans of shared memory to and from a socket |
//! | `office` | Asks the server for regions, and keeps the counts |

mod bridge;
mod cipher;
mod frame;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod inbound;
mod line;
mod office;
mod stream;
#[cfg(test)]
mod tests;
mod tunnel;
#[expect(unsafe_code)]
mod uring;

use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use quickmatch_abi::shm::connection::Side;
use quickmatch_protocol::Socket;
use tokio::sync::watch;
use tokio::task::coop::consume_budget;
use tokio::task::{LocalSet, spawn_local, yield_now};

use self::line::Line;
use self::office::Office;
use self::stream::Stream;
use self::uring::Uring;
use crate::orders::{Enclosures, OWN, Order};
use crate::seccomp;

/// The argument that keeps a worker from using io_uring.
pub const PLAIN: &str = "--no-io-uring";

/// Once one end of a connection has gone, how long the other has to take what that sent.
const LINGER: Duration = Duration::from_secs(120);

/// The most bytes that one connection moves before the others have a turn.
const STEP: usize = 1 << 20;

/// Runs a worker until `control` is closed.
pub(crate) fn run(control: Socket, is_plain: bool) -> io::Result<()> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
    LocalSet::new().block_on(&runtime, async {
        let office = Office::open(control, if is_plain { None } else { Uring::open().ok() })?;
        seccomp::confine(&[])?;
        // By node. Dropping one resets its tunnels.
        let mut ties = HashMap::new();
        loop {
            match office.next_order().await {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
                // With too many files open, an order loses its own.
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {}
                // One that cannot be obeyed resets its connection.
                order => _ = obey(&office, &mut ties, order?),
            }
        }
    })
}

fn obey(
    office: &Rc<Office>,
    ties: &mut HashMap<String, watch::Sender<()>>,
    (order, mut enclosed): (Order, Enclosures),
) -> io::Result<()> {
    let mut line = |side, lender| Line::new(enclosed.end()?, side, lender, office.clone());
    match order {
        Order::Tunnel { side, peer, keys } => {
            let (line, stream) = (line(side, OWN)?, Stream::new(enclosed.one()?, office.clone())?);
            let mut tie = ties.entry(peer).or_default().subscribe();
            spawn_local(async move {
                tokio::select! {
                    () = tunnel::carry(&line, side, &stream, keys) => {}
                    _ = tie.changed() => {}
                }
            });
        }
        Order::Inbound => {
            let (line, stream) =
                (line(Side::Caller, OWN)?, Stream::new(enclosed.one()?, office.clone())?);
            spawn_local(async move { inbound::carry(&line, &stream).await });
        }
        Order::Bridge(lender) => {
            let lines = [line(Side::Caller, OWN)?, line(Side::Callee, lender)?];
            spawn_local(async move { bridge::carry(&lines).await });
        }
        Order::Region(id) => return office.deliver(id, enclosed.share()),
        Order::Sever(peer) => {
            ties.remove(&peer);
            return Ok(());
        }
    }
    office.count(|it| it.connections += 1);
    Ok(())
}

/// Call it after each step through a message, with how many bytes are `left`.
async fn give_way(left: usize) {
    if left >= STEP { yield_now().await } else { consume_budget().await }
}
