//! Passes buffers and regions between Quickmatch functions, with no copy.
//!
//! A [`Connection`] is a TCP socket that can also carry [`Message`]s. `docs/shared-memory.md` has
//! the rules and the limits. Outside a Quickmatch guest, its calls fail with `ENOSYS`.

#[expect(unsafe_code)]
mod gate;
#[expect(unsafe_code)]
mod memory;

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;
use std::{error, fmt};

pub use memory::{Buffer, Message, Region, SharedRegion};

const INVOKER_PORT: u16 = 9001;

/// A connection to another function of the same account.
#[derive(Debug)]
pub struct Connection(TcpStream);

/// Why a message was not sent, and the message.
pub struct Unsent<T>(pub io::Error, pub T);

/// Why an invocation gave no result.
#[derive(Debug)]
#[non_exhaustive]
pub enum InvokeError {
    /// The function failed. This is Lambda's JSON object, with `errorType` and `errorMessage`.
    Function(Vec<u8>),
    /// It did not run, for this reason.
    Refused(String),
    /// The call itself failed.
    Io(io::Error),
}

/// Listens for other functions. Give what it accepts to [`Connection::from`].
pub fn listen(port: u16) -> io::Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))
}

/// `function` may end in a colon and a version or an alias. An instance is started if need be.
pub fn connect(function: &str, port: u16) -> io::Result<Connection> {
    TcpStream::connect((gate::address(function)?, port)).map(Connection)
}

/// Invokes a function with an event in JSON, and gives its result.
pub fn invoke(function: &str, event: &[u8]) -> Result<Vec<u8>, InvokeError> {
    let (Connection(mut socket), mut how, mut body) =
        (connect(function, INVOKER_PORT)?, [0], Vec::new());
    socket.write_all(event)?;
    socket.shutdown(Shutdown::Write)?;
    socket.read_exact(&mut how)?;
    socket.read_to_end(&mut body)?;
    match how {
        [0] => Ok(body),
        [1] => Err(InvokeError::Function(body)),
        _ => Err(InvokeError::Refused(String::from_utf8_lossy(&body).into())),
    }
}

impl Connection {
    /// The socket, for plain bytes, timeouts and non-blocking use.
    pub fn socket(&self) -> &TcpStream {
        &self.0
    }

    /// Sets how long the instance polls before it sleeps. It is 100 µs at first, and at most 10 ms.
    pub fn set_polling(&self, length: Duration) -> io::Result<()> {
        gate::set_busy_poll(self.as_fd(), length.as_micros().try_into().unwrap_or(i32::MAX))
    }

    /// The name of the function at the other end.
    pub fn peer(&self) -> io::Result<String> {
        gate::peer(self.as_fd())
    }
}

impl From<TcpStream> for Connection {
    fn from(socket: TcpStream) -> Self {
        Self(socket)
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T> From<Unsent<T>> for io::Error {
    fn from(unsent: Unsent<T>) -> Self {
        unsent.0
    }
}

impl<T> fmt::Debug for Unsent<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl From<io::Error> for InvokeError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl fmt::Display for InvokeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Function(error) => {
                write!(f, "the function failed: {}", String::from_utf8_lossy(error))
            }
            Self::Refused(why) => f.write_str(why),
            Self::Io(error) => error.fmt(f),
        }
    }
}

impl error::Error for InvokeError {}
