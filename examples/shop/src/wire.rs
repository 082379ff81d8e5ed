//! A connection, which sends all that has been queued for it as one message.

use std::cell::RefCell;
use std::io;

use quickmatch_sdk::{Connection, Message};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::Notify;

/// The size of the SDK's buffers, and the most that may be left unparsed.
const MAX_MESSAGE: usize = 64 << 10;

pub struct Wire {
    socket: TcpStream,
    /// The same socket, if it is in shared memory.
    shared: Option<Connection>,
    outbox: RefCell<Vec<u8>>,
    has_mail: Notify,
}

impl Wire {
    pub fn new(socket: std::net::TcpStream, is_shared: bool) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        let shared = is_shared.then(|| socket.try_clone().map(Connection::from)).transpose()?;
        Ok(Self {
            socket: TcpStream::from_std(socket)?,
            shared,
            outbox: RefCell::default(),
            has_mail: Notify::new(),
        })
    }

    pub fn queue(&self, text: std::fmt::Arguments) {
        let mut outbox = self.outbox.borrow_mut();
        outbox.is_empty().then(|| self.has_mail.notify_one());
        _ = io::Write::write_fmt(&mut *outbox, text);
    }

    /// The bytes that wait for those being sent.
    pub fn backlog(&self) -> usize {
        self.outbox.borrow().len()
    }

    /// Sends and receives until either fails. `parse` is given what has come, and says how much of
    /// that it has used.
    pub async fn run(&self, parse: impl FnMut(&[u8]) -> io::Result<usize>) -> io::Result<()> {
        tokio::try_join!(self.receive(parse), self.send()).map(drop)
    }

    async fn send(&self) -> io::Result<()> {
        let mut mail = Vec::new();
        loop {
            self.has_mail.notified().await;
            mail.clear();
            mail = self.outbox.replace(mail);
            let mut rest = &mail[..];
            while !rest.is_empty() {
                let some = &rest[..rest.len().min(MAX_MESSAGE)];
                let write = || match &self.shared {
                    None => self.socket.try_write(some),
                    Some(connection) => {
                        let mut buffer = connection.buffer(some.len())?;
                        buffer.copy_from_slice(some);
                        Ok(connection.send(buffer).map(|()| some.len())?)
                    }
                };
                rest = &rest[self.socket.async_io(Interest::WRITABLE, write).await?..];
            }
        }
    }

    async fn receive(&self, mut parse: impl FnMut(&[u8]) -> io::Result<usize>) -> io::Result<()> {
        let (mut left, mut room) =
            (Vec::new(), vec![0; if self.shared.is_some() { 0 } else { 16 << 10 }]);
        // What comes whole is parsed where it lies.
        let mut take = |bytes: &[u8]| {
            if left.is_empty() {
                left.extend(&bytes[parse(bytes)?..]);
            } else {
                left.extend(bytes);
                left.drain(..parse(&left)?);
            }
            (!bytes.is_empty() && left.len() <= MAX_MESSAGE)
                .then_some(())
                .ok_or(io::ErrorKind::UnexpectedEof.into())
        };
        loop {
            let read = || match &self.shared {
                None => self.socket.try_read(&mut room).and_then(|len| take(&room[..len])),
                Some(connection) => match connection.receive()? {
                    Some(Message::Buffer(buffer)) => take(&buffer),
                    _ => take(&[]),
                },
            };
            self.socket.async_io(Interest::READABLE, read).await?;
        }
    }
}
