//! A connection that has come to a published port, from a client that knows only TCP.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use quickmatch_abi::shm::connection::{ACCEPTED, FINISHED};
use rustix::net::sockopt::set_socket_linger;
use tokio::io::Interest;
use tokio::task::coop::consume_budget;
use tokio::time::{sleep, timeout};

use super::LINGER;
use super::line::{Line, Parcel};
use super::stream::Stream;
use crate::span::Spans;

/// How long a client may go on sending to a guest that has closed.
const PARTING: Duration = Duration::from_secs(10);

pub async fn carry(line: &Rc<Line>, stream: &Stream) {
    // However else this ends, even by the worker's death, the client must not take it for the end.
    _ = set_socket_linger(&stream.socket, Some(Duration::ZERO));
    let Ok(_place) = line.office.strangers.try_acquire() else { return };
    let down = async {
        match download(line, stream).await {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => {}
            _ => stream.failed().await,
        }
    };
    let has_finished = tokio::select! {
        biased;
        () = down => false,
        sent = upload(line, stream) => sent.unwrap_or(false),
        () = async { line.gone().await; sleep(LINGER).await } => false,
    };
    if has_finished {
        _ = set_socket_linger(&stream.socket, None);
        _ = timeout(PARTING, stream.drain()).await;
    }
}

/// Says, once the guest has gone, whether it had finished.
async fn upload(line: &Rc<Line>, stream: &Stream) -> io::Result<bool> {
    let mut has_finished = false;
    while let Some(batch) = line.collect().await? {
        stream.send(line, Spans::default(), &batch.parcels).await?;
        line.office.count(|it| it.sent += batch.head.bytes());
        // A guest with no listener finishes too.
        has_finished = !batch.head.state & (ACCEPTED | FINISHED) == 0;
        has_finished.then(|| stream.finish());
        line.release(batch).await;
    }
    Ok(has_finished)
}

async fn download(line: &Line, stream: &Stream) -> io::Result<()> {
    let (socket, fill) = (&stream.socket, |parcel: &Parcel| {
        let receive = || Spans::from_iter(parcel.spans()).receive(stream.socket.as_fd());
        stream.socket.try_io(Interest::READABLE, receive)
    });
    loop {
        socket.readable().await?;
        match line.deliver_some(fill).await {
            Ok(0) => break,
            Ok(len) => line.office.count(|it| it.received += len as u64),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        consume_budget().await;
    }
    line.announce(FINISHED);
    Ok(())
}
