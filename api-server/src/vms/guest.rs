//! What the server does for a guest while it runs.

use std::future::pending;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::time::Duration;

use quickmatch_abi::VSOCK_PORT;
use quickmatch_abi::frame::Stream;
use quickmatch_gateway::Link;
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{sleep, timeout};

use super::console::Screen;
use super::vsock::Vsock;
use crate::backend::Ended;
use crate::channel::{Channel, Loose};

/// How long a unikernel has to listen on its port, or to hold.
const PATIENCE: Duration = Duration::from_secs(30);

const REDIAL: Duration = Duration::from_millis(1);

pub enum Guest {
    /// It has a network card, until its VMM closes that.
    Linux(Option<Box<Link>>),
    /// Its output and its flows come on a channel.
    Unikernel(Box<Channel>),
}

impl Guest {
    /// Serves it until its channel ends. Dropping the future loses nothing.
    pub async fn serve(&mut self, screen: &Screen) -> Ended {
        match self {
            Self::Linux(card) => {
                if let Some(link) = card {
                    link.run(|denial| screen.print(format!("quickmatch: {denial}\n").as_bytes()))
                        .await;
                    *card = None;
                }
                // It is for the VMM to say how it ended.
                pending().await
            }
            Self::Unikernel(channel) => channel.follow(output(screen)).await,
        }
    }

    pub fn admit(&mut self, stream: TcpStream, port: u16) {
        match self {
            Self::Linux(Some(link)) => link.admit(stream, port),
            Self::Linux(None) => {}
            Self::Unikernel(channel) => channel.admit(stream, port),
        }
    }

    pub fn lend_card(&mut self) -> io::Result<[OwnedFd; 2]> {
        let Self::Linux(Some(link)) = self else { return Err(ErrorKind::NotFound.into()) };
        link.lend()
    }

    /// Readies it to be paused. Linux can be at any moment.
    pub async fn hold(&mut self, screen: &Screen) -> Result<(), Ended> {
        let Self::Unikernel(channel) = self else { return Ok(()) };
        let held = timeout(PATIENCE, channel.hold(output(screen))).await;
        held.map_err(|_| Ended::Lost(late("stop its program")))?
    }

    /// Lets it go on, once its VMM has. It gets a new channel, just as its clones do.
    pub async fn release(&mut self, vsock: &Vsock) -> io::Result<()> {
        match self {
            Self::Linux(_) => Ok(()),
            Self::Unikernel(channel) => channel.release(dial_channel(vsock).await?),
        }
    }

    pub fn loose(&self) -> Loose {
        match self {
            Self::Linux(card) => {
                Loose { flows: card.iter().flat_map(|link| link.held()).collect(), input_owed: 0 }
            }
            Self::Unikernel(channel) => channel.loose(),
        }
    }
}

/// Connects to a unikernel, which may be still starting.
pub async fn dial_channel(vsock: &Vsock) -> io::Result<UnixStream> {
    let dial = async {
        loop {
            match vsock.dial(VSOCK_PORT).await? {
                Some(stream) => return Ok(stream),
                None => sleep(REDIAL).await,
            }
        }
    };
    timeout(PATIENCE, dial).await.map_err(|_| late("listen for its channel"))?
}

fn output(screen: &Screen) -> impl FnMut(Stream, &[u8]) -> io::Result<()> {
    |_, bytes| {
        screen.print(bytes);
        Ok(())
    }
}

fn late(to: &str) -> io::Error {
    io::Error::new(ErrorKind::TimedOut, format!("the guest did not {to} in time"))
}
