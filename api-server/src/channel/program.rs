//! A conversation with a program that is not a function, which may be held, saved and cloned.

use std::io;

use quickmatch_abi::frame::{Boot, Stream, ToGuest};
use quickmatch_gateway::Held;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncRead;
use tokio::net::{TcpStream, UnixStream};

use super::{Channel, Turn, refresh, violation};
use crate::backend::Ended;

/// The host's ends that a saved guest leaves loose, and that each of its clones must tie off.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Loose {
    pub flows: Vec<Held>,
    /// The bytes of standard input that it has yet to credit.
    pub input_owed: u32,
}

impl Channel {
    /// Tells a new guest what to run. `input` is the program's standard input.
    pub(crate) fn launch(
        &mut self,
        boot: Boot<'_>,
        input: impl AsyncRead + Send + Unpin + 'static,
    ) -> io::Result<()> {
        self.outbox.push(&ToGuest::Boot(boot))?;
        self.gateway.feed(input, 0)
    }

    /// The same for the clone of a held guest, which goes on with its own entropy and the time.
    pub(crate) fn adopt(
        &mut self,
        loose: &Loose,
        input: impl AsyncRead + Send + Unpin + 'static,
    ) -> io::Result<()> {
        self.sever(&loose.flows);
        self.outbox.push(&ToGuest::Release(refresh()?))?;
        self.gateway.feed(input, loose.input_owed)
    }

    /// Carries `stream` to the program's `port`.
    pub(crate) fn admit(&mut self, stream: TcpStream, port: u16) {
        self.gateway.admit(stream, port);
    }

    /// Serves the guest to its end. Dropping the future loses nothing.
    pub(crate) async fn follow(
        &mut self,
        output: impl FnMut(Stream, &[u8]) -> io::Result<()>,
    ) -> Ended {
        self.converse(output).await.err().unwrap_or_else(acted_as_function)
    }

    /// Stops the program at a point where no frame is on its way, so that the stream can be cut.
    pub(crate) async fn hold(
        &mut self,
        output: impl FnMut(Stream, &[u8]) -> io::Result<()>,
    ) -> Result<(), Ended> {
        self.holding = true;
        self.outbox.push(&ToGuest::Hold).map_err(Ended::Lost)?;
        match self.converse(output).await? {
            Turn::Ready => Ok(()),
            _ => Err(acted_as_function()),
        }
    }

    /// Lets a held program go on, over a new `stream`. Its flows are as they were.
    pub(crate) fn release(&mut self, stream: UnixStream) -> io::Result<()> {
        *self = Self { gateway: std::mem::take(&mut self.gateway), ..Self::new(stream) };
        self.outbox.push(&ToGuest::Release(refresh()?)).map(drop)
    }

    pub(crate) fn loose(&self) -> Loose {
        Loose { flows: self.held(), input_owed: self.gateway.input_owed() }
    }
}

fn acted_as_function() -> Ended {
    violation("the guest acted as a function")
}
