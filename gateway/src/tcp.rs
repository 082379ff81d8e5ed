//! One TCP flow, under credit in both directions.

use std::io;
use std::mem::take;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use quickmatch_abi::flow::{MAX_DATA, WINDOW};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Notify;

use crate::news::{News, Reporter};
use crate::{Service, Violation};

/// Credit goes back in pieces of at least this size, so that a short exchange needs none.
const CREDIT_STEP: usize = WINDOW / 4;

/// What a gateway and a flow's task share.
#[derive(Debug)]
pub struct Pipe {
    state: Mutex<State>,
    to_write: Notify,
    to_read: Notify,
}

#[derive(Debug)]
struct State {
    /// From the guest, for the peer. The guest's credit bounds it.
    unsent: Vec<u8>,
    guests_credit: usize,
    hosts_credit: usize,
    /// The guest will send no more.
    finished: bool,
    /// Nor will it read.
    closed: bool,
}

impl Pipe {
    pub fn new() -> Self {
        Self::owed(0)
    }

    /// A pipe whose guest already has `bytes` that it has not credited.
    pub fn owed(bytes: u32) -> Self {
        let state = State {
            unsent: Vec::new(),
            guests_credit: WINDOW,
            hosts_credit: WINDOW.saturating_sub(bytes as usize),
            finished: false,
            closed: false,
        };
        Self { state: Mutex::new(state), to_write: Notify::new(), to_read: Notify::new() }
    }

    /// Takes the guest's data.
    pub fn push(&self, bytes: &[u8]) -> Result<(), Violation> {
        let mut state = self.state.lock();
        if state.finished {
            return Err(Violation::OutOfTurn);
        }
        let left = state.guests_credit.checked_sub(bytes.len());
        state.guests_credit = left.ok_or(Violation::Overspent)?;
        state.unsent.extend_from_slice(bytes);
        self.to_write.notify_one();
        Ok(())
    }

    /// Takes the guest's credit.
    pub fn credit_host(&self, bytes: u32) -> Result<(), Violation> {
        let mut state = self.state.lock();
        if bytes as usize > WINDOW - state.hosts_credit {
            return Err(Violation::Overcredited);
        }
        state.hosts_credit += bytes as usize;
        self.to_read.notify_one();
        Ok(())
    }

    /// Notes credit that is on its way to the guest.
    pub fn credit_guest(&self, bytes: u32) {
        self.state.lock().guests_credit += bytes as usize;
    }

    pub fn finish(&self) {
        self.state.lock().finished = true;
        self.to_write.notify_one();
    }

    pub fn close(&self) {
        self.state.lock().closed = true;
        self.finish();
        self.to_read.notify_one();
    }

    /// Connects to `peer`, and carries bytes until both directions have ended.
    pub async fn carry(&self, peer: SocketAddr, reporter: &Reporter) -> io::Result<()> {
        let stream = tokio::select! {
            stream = TcpStream::connect(peer) => stream?,
            () = self.abandoned() => return Ok(()),
        };
        self.carry_on(stream, News::Connected, reporter).await
    }

    /// The same on a `stream` that is connected already. The guest hears of it by `opening`.
    pub async fn carry_on(
        &self,
        mut stream: TcpStream,
        opening: News,
        reporter: &Reporter,
    ) -> io::Result<()> {
        // The program has already chosen how to group its bytes.
        stream.set_nodelay(true)?;
        reporter.tell(opening).await;
        self.exchange(stream.split(), reporter).await
    }

    /// The same, with the host's own `service` as the peer.
    pub async fn visit(&self, service: Arc<dyn Service>, reporter: &Reporter) -> io::Result<()> {
        let (ours, theirs) = tokio::io::duplex(MAX_DATA);
        reporter.tell(News::Connected).await;
        tokio::join!(self.exchange(tokio::io::split(ours), reporter), service.serve(theirs)).0
    }

    async fn exchange(
        &self,
        (reader, writer): (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
        reporter: &Reporter,
    ) -> io::Result<()> {
        let mut download = std::pin::pin!(self.download(reader, reporter));
        let mut upload = std::pin::pin!(self.upload(writer, reporter));
        tokio::select! {
            downloaded = &mut download => {
                downloaded?;
                upload.await
            }
            uploaded = &mut upload => {
                // A peer that stopped listening may have said why, and the guest must hear that.
                download.await?;
                uploaded
            }
        }
    }

    /// Waits until the guest has closed the flow with nothing to deliver. Connections that a
    /// program gave up on would otherwise use up its gateway's sockets.
    async fn abandoned(&self) {
        while !matches!(&*self.state.lock(), State { closed: true, unsent, .. } if unsent.is_empty())
        {
            self.to_read.notified().await;
        }
    }

    /// Passes what `source` gives to the guest, as far as the guest has room.
    pub async fn download(
        &self,
        mut source: impl AsyncRead + Unpin,
        reporter: &Reporter,
    ) -> io::Result<()> {
        let mut buffer = Vec::with_capacity(MAX_DATA);
        loop {
            let room = match &*self.state.lock() {
                State { closed: true, .. } => return Ok(()),
                state => state.hosts_credit.min(MAX_DATA),
            };
            buffer.clear();
            let mut source = (&mut source).take(room as u64);
            let len = tokio::select! {
                len = source.read_buf(&mut buffer), if room > 0 => len?,
                () = self.to_read.notified() => continue,
            };
            if len == 0 {
                reporter.tell(News::Finish).await;
                return Ok(());
            }
            self.state.lock().hosts_credit -= len;
            reporter.tell(News::Data(buffer[..].into())).await;
        }
    }

    async fn upload(
        &self,
        mut sink: impl AsyncWrite + Unpin,
        reporter: &Reporter,
    ) -> io::Result<()> {
        let mut owed = 0;
        loop {
            let (bytes, finished) = {
                let mut state = self.state.lock();
                (take(&mut state.unsent), state.finished)
            };
            sink.write_all(&bytes).await?;
            if finished {
                return sink.shutdown().await;
            }
            owed += bytes.len();
            drop(bytes);
            if owed >= CREDIT_STEP {
                reporter.tell(News::Credit(take(&mut owed) as u32)).await;
            }
            self.to_write.notified().await;
        }
    }
}
