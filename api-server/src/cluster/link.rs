//! Conversations between two nodes, and the pool of those that are at rest.
//!
//! A message is two lengths, a head in JSON and a body. One node asks and the other answers.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::{TlsConnector, TlsStream};

use super::{Ask, Cluster, Member, Members};
use crate::error::{ApiError, Kind};
use crate::keepalive;

/// The most bytes in a head, or in a body.
const MAX_PART: u32 = 64 << 20;

/// A body of up to this size goes in one write with its head.
const SHORT: usize = 16 << 10;

/// How many conversations with one node are kept at rest.
const MAX_RESTING: usize = 64;

/// How often a node that has failed to answer is tried again.
const PROBE_EVERY: Duration = Duration::from_millis(250);

pub struct Conversation(pub TlsStream<TcpStream>);

pub struct Dialer {
    connector: TlsConnector,
    members: Arc<Members>,
    patience: Duration,
    /// By node.
    resting: Mutex<HashMap<String, Vec<Conversation>>>,
}

/// A conversation that this node began. It goes back to the pool unless something is unfinished.
pub struct Line {
    pub peer: Arc<Member>,
    /// It is taken only as the line ends.
    conversation: Option<Conversation>,
    dialer: Arc<Dialer>,
    is_at_rest: bool,
}

/// What a node has answered, and the line on which it has just done so.
pub struct Answer<T> {
    pub value: T,
    pub body: Bytes,
    pub line: Line,
}

impl Conversation {
    pub async fn send(&mut self, head: &impl Serialize, body: &[u8]) -> io::Result<()> {
        send(&mut self.0, head, body).await
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<(T, Bytes)> {
        receive(&mut self.0).await
    }

    /// See [`keepalive::watch_writes`].
    pub fn watch_writes(&self, patience: Option<Duration>) -> io::Result<()> {
        keepalive::watch_writes(self.0.get_ref().0, patience)
    }

    /// The bare socket. The peer must be sending nothing.
    pub fn into_socket(self) -> io::Result<std::net::TcpStream> {
        let socket = match self.0 {
            TlsStream::Client(stream) => stream.into_inner().0,
            TlsStream::Server(stream) => stream.into_inner().0,
        };
        socket.into_std()
    }
}

pub async fn send(
    stream: &mut (impl AsyncWrite + Unpin),
    head: &impl Serialize,
    body: &[u8],
) -> io::Result<()> {
    let (head, (first, rest)) = (serde_json::to_vec(head)?, body.split_at(body.len().min(SHORT)));
    let lengths = [head.len(), body.len()].map(|it| (it as u32).to_le_bytes());
    stream.write_all(&[lengths.as_flattened(), &head, first].concat()).await?;
    stream.write_all(rest).await?;
    stream.flush().await
}

pub async fn receive<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<(T, Bytes)> {
    let mut parts =
        [(stream.read_u32_le().await?, Vec::new()), (stream.read_u32_le().await?, Vec::new())];
    for (len, part) in &mut parts {
        if *len > MAX_PART || stream.take((*len).into()).read_to_end(part).await? < *len as usize {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "a message has the wrong length",
            ));
        }
    }
    let [(_, head), (_, body)] = parts;
    Ok((serde_json::from_slice(&head)?, body.into()))
}

impl Cluster {
    /// Asks for what takes no time, and does no harm if it is asked twice. A node that does not
    /// answer gives [`Kind::ServiceUnavailable`], and is avoided until it does.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        peer: &Arc<Member>,
        ask: &Ask,
    ) -> Result<Answer<T>, ApiError> {
        self.ask_with(peer, ask, &[]).await
    }

    pub async fn ask_with<T: DeserializeOwned>(
        &self,
        peer: &Arc<Member>,
        ask: &Ask,
        body: &[u8],
    ) -> Result<Answer<T>, ApiError> {
        self.dialer.ask(peer, ask, body).await.unwrap_or_else(|error| {
            if self.members.suspects.lock().insert(peer.name.clone()) {
                tracing::warn!("The node {} does not answer: {error}", peer.name);
                tokio::spawn(self.dialer.clone().probe(peer.name.clone()));
            }
            Err(Kind::ServiceUnavailable
                .because(format!("The node {} does not answer: {error}", peer.name)))
        })
    }

    /// A line to a node that has just been heard from.
    pub async fn line(&self, peer: &Arc<Member>) -> Result<Line, ApiError> {
        Ok(self.ask::<()>(peer, &Ask::Ping).await?.line)
    }
}

impl Dialer {
    pub fn new(connector: TlsConnector, members: Arc<Members>, patience: Duration) -> Arc<Self> {
        Arc::new(Self { connector, members, patience, resting: Mutex::default() })
    }

    async fn ask<T: DeserializeOwned>(
        self: &Arc<Self>,
        peer: &Arc<Member>,
        ask: &Ask,
        body: &[u8],
    ) -> io::Result<Result<Answer<T>, ApiError>> {
        let on = |conversation| async {
            let (peer, dialer) = (peer.clone(), self.clone());
            let mut line =
                Line { peer, conversation: Some(conversation), dialer, is_at_rest: false };
            line.conversation().send(ask, body).await?;
            let (outcome, body) = line.conversation().receive::<Result<T, ApiError>>().await?;
            line.is_at_rest = true;
            io::Result::Ok(outcome.map(|value| Answer { value, body, line }))
        };
        let exchange = async {
            let resting = self.resting.lock().get_mut(&peer.name).and_then(Vec::pop);
            // The node may have started again since this was last used.
            if let Some(resting) = resting
                && let Ok(answer) = on(resting).await
            {
                return Ok(answer);
            }
            on(Box::pin(self.dial(peer)).await?).await
        };
        let outcome = timeout(self.patience, exchange)
            .await
            .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        outcome.inspect_err(|_| _ = self.resting.lock().remove(&peer.name))
    }

    async fn dial(&self, peer: &Member) -> io::Result<Conversation> {
        let socket = TcpStream::connect(peer.address).await?;
        keepalive::watch(&socket, self.patience)?;
        keepalive::watch_writes(&socket, Some(self.patience))?;
        Ok(Conversation(self.connector.connect(peer.address.ip().into(), socket).await?.into()))
    }

    /// Clears a node of suspicion, once it answers or is no longer listed.
    async fn probe(self: Arc<Self>, name: String) {
        while let Some(peer) = self.members.get(&name)
            && self.members.is_suspect(&peer)
            && self.ask::<()>(&peer, &Ask::Ping, &[]).await.is_err()
        {
            sleep(PROBE_EVERY).await;
        }
        self.members.suspects.lock().remove(&name);
    }
}

impl Line {
    /// Asks, once, for what may take up to `limit`.
    pub async fn exchange<T: DeserializeOwned>(
        &mut self,
        ask: &Ask,
        limit: Duration,
    ) -> Result<(T, Bytes), ApiError> {
        self.send(ask, &[]).await?;
        let answer = self.receive(limit).await;
        self.is_at_rest = answer.is_ok();
        answer?
    }

    pub async fn send(&mut self, ask: &Ask, body: &[u8]) -> Result<(), ApiError> {
        self.is_at_rest = false;
        self.conversation().send(ask, body).await.map_err(|error| self.lost(error))
    }

    /// The outer error is the loss of the node, and the inner one its refusal.
    pub async fn receive<T: DeserializeOwned>(
        &mut self,
        limit: Duration,
    ) -> Result<Result<(T, Bytes), ApiError>, ApiError> {
        let answer = timeout(limit, self.conversation().receive::<Result<T, ApiError>>()).await;
        let (outcome, body) =
            answer.unwrap_or_else(|late| Err(late.into())).map_err(|it| self.lost(it))?;
        Ok(outcome.map(|value| (value, body)))
    }

    /// Says that the last answer has come.
    pub fn rest(mut self) {
        self.is_at_rest = true;
    }

    /// Has the peer keep what it took for the last request, until this is dropped or released.
    pub fn hold(mut self) -> Self {
        self.is_at_rest = false;
        self
    }

    /// Returns once the peer has let that go.
    pub async fn release(mut self) {
        _ = self.exchange::<()>(&Ask::Ping, self.dialer.patience).await;
    }

    /// Takes it over for some other protocol, whose reader may take its time.
    pub fn into_conversation(mut self) -> Conversation {
        _ = self.conversation().watch_writes(None);
        self.conversation.take().expect("a line has its conversation until it ends")
    }

    fn conversation(&mut self) -> &mut Conversation {
        self.conversation.as_mut().expect("a line has its conversation until it ends")
    }

    fn lost(&self, error: io::Error) -> ApiError {
        Kind::ServiceUnavailable.because(format!(
            "The node {} was lost while it had the request, which it may have carried out: {error}",
            self.peer.name
        ))
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        if let Some(conversation) = self.conversation.take().filter(|_| self.is_at_rest) {
            let mut resting = self.dialer.resting.lock();
            let own = resting.entry(self.peer.name.clone()).or_default();
            own.extend((own.len() < MAX_RESTING).then_some(conversation));
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_a_whole_message_is_read(head in prop_oneof![0..8u32, any::<u32>()], body in prop_oneof![0..8u32, any::<u32>()]) {
            let bytes = [&head.to_le_bytes()[..], &body.to_le_bytes(), br#""Ping"abc"#].concat();
            let read = receive::<Ask>(&mut &bytes[..]).now_or_never().unwrap();
            prop_assert_eq!(read.ok().map(|it| it.1.len() as u32), (head == 6 && body <= 3).then_some(body));
        }
    }
}
