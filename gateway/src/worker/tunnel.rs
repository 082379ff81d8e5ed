//! A connection whose other end is on another node.
//!
//! It has a TCP connection to itself, and each worker moves a message only once there is room for it.
//! So a slow reader holds up its own sender, and nobody else.

use std::io::{self, ErrorKind};
use std::rc::Rc;

use quickmatch_abi::shm::connection::{DEAF, Side};
use tokio::time::sleep;

use super::LINGER;
use super::cipher::Cipher;
use super::frame::{HEAD, Head};
use super::line::{Line, Parcel};
use super::stream::Stream;
use crate::orders::Keys;
use crate::span::Spans;

/// Its end resets the guest's connection, unless the peer had finished.
pub async fn carry(line: &Rc<Line>, side: Side, stream: &Stream, keys: Option<Keys>) {
    let out_of_time = async {
        tokio::select! {
            () = line.gone() => {}
            () = stream.failed() => {}
        }
        sleep(LINGER).await;
    };
    tokio::select! {
        biased;
        () = converse(line, side, stream, keys) => {}
        () = out_of_time => {}
    }
}

async fn converse(line: &Rc<Line>, side: Side, stream: &Stream, keys: Option<Keys>) {
    // The node that dialled speaks first, to say that its server has stopped reading the socket.
    let mut greeting = [0];
    let greeted = match side {
        Side::Callee => stream.write(&mut greeting.as_mut_slice().into(), false).await,
        Side::Caller => stream.read(&mut greeting.as_mut_slice().into()).await,
    };
    if greeted.is_err() {
        return;
    }
    let up = async {
        _ = upload(line, stream, keys.map(|it| Cipher::new(it.sending))).await;
        line.announce(DEAF);
        stream.finish();
    };
    let down = async {
        let Err(error) = download(line, stream, keys.map(|it| Cipher::new(it.receiving))).await;
        if error.kind() == ErrorKind::BrokenPipe {
            stream.drain().await;
        }
    };
    tokio::select! {
        biased;
        () = down => {}
        () = async { up.await; sleep(LINGER).await } => {}
    }
}

async fn upload(line: &Rc<Line>, stream: &Stream, mut cipher: Option<Cipher>) -> io::Result<()> {
    while let Some(batch) = line.collect().await? {
        let (mut head, bytes) = (batch.head.encode(), batch.head.bytes());
        let mut spans = Spans::from(&mut head[..]);
        match &mut cipher {
            None => stream.send(line, spans, &batch.parcels).await?,
            Some(cipher) => {
                spans.extend(batch.parcels.iter().flat_map(|it| it.spans()));
                cipher.write(stream, &mut spans).await?;
                line.office.count(|it| {
                    it.copied += bytes;
                    it.copied_to_send += bytes;
                });
            }
        }
        line.office.count(|it| it.sent += bytes);
        line.release(batch).await;
    }
    Ok(())
}

async fn download(
    line: &Line,
    stream: &Stream,
    mut cipher: Option<Cipher>,
) -> io::Result<std::convert::Infallible> {
    loop {
        let mut head = [0; HEAD];
        match &mut cipher {
            None => stream.read(&mut head.as_mut_slice().into()).await?,
            Some(cipher) => cipher.read(stream, &mut head.as_mut_slice().into()).await?,
        }
        let head = Head::decode(&head)?;
        let fill = async |parcels: &[Parcel]| match &mut cipher {
            None => stream.receive(line, parcels).await,
            Some(cipher) => {
                cipher.read(stream, &mut parcels.iter().flat_map(Parcel::spans).collect()).await
            }
        };
        line.deliver(&head, fill).await?;
        line.office.count(|it| {
            it.received += head.bytes();
            it.copied += if cipher.is_some() { head.bytes() } else { 0 };
        });
    }
}
