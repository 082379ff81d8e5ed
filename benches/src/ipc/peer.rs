//! Both ends of `ipc`. Each reads a stamp from every page of each message, and checks it.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use quickmatch_sdk::{Connection, Message, Region};

use crate::figures::{micros, percentile};

const PAGE: usize = 4096;

/// What a connection is for. It says so first, with the size of its messages.
const BYTES: u64 = 0;
const POLLED: u64 = 1;
const BLOCKING: u64 = 2;

pub fn main(arguments: &[String]) -> Result<()> {
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["echo", host, port] => {
            for socket in TcpListener::bind((host, port.parse()?))?.incoming() {
                // The first to connect only wants to know that it can.
                _ = echo(socket?);
            }
            Ok(())
        }
        ["echo", size] => {
            echo_bytes(standard(io::stdin())?, standard(io::stdout())?, size.parse()?)
        }
        [system, size, milliseconds, host, port] => {
            let length = Duration::from_millis(milliseconds.parse()?);
            Ok(writeln!(
                io::stdout(),
                "{}",
                ping(system, size.parse()?, length, host, port.parse()?)?
            )?)
        }
        _ => bail!("this is for the ipc benchmark to run"),
    }
}

fn standard(stream: impl std::os::fd::AsFd) -> io::Result<std::fs::File> {
    stream.as_fd().try_clone_to_owned().map(Into::into)
}

/// Where each page has its stamp. They fall in different sets of the cache.
fn places(len: usize) -> impl Iterator<Item = usize> {
    (0..len / PAGE).map(|page| page * PAGE + page % 64 * 64).chain((len < PAGE).then_some(0))
}

fn stamp(message: &mut [u8]) {
    places(message.len()).for_each(|at| message[at + 1] = (at / PAGE) as u8 | 1);
}

/// Checks a message that is on its `hop`, and readies it for the next.
fn pass(message: &mut [u8], size: usize, hop: &mut u8) -> Result<()> {
    let is_right =
        message.len() == size && places(size).all(|at| message[at + 1] == (at / PAGE) as u8 | 1);
    ensure!(is_right && message[0] == *hop, "a message arrived wrong");
    (message[0], *hop) = (hop.wrapping_add(1), hop.wrapping_add(2));
    Ok(())
}

fn echo(mut socket: TcpStream) -> Result<()> {
    let mut words = [[0; 8]; 2];
    socket.read_exact(words.as_flattened_mut())?;
    socket.set_nodelay(true)?;
    let [kind, size] = words.map(u64::from_le_bytes);
    if kind == BYTES {
        return echo_bytes(&socket, &socket, size as usize);
    }
    let (connection, mut hop) = (Connection::from(socket), 0);
    if kind == BLOCKING {
        connection.set_polling(Duration::ZERO)?;
    }
    loop {
        match connection.receive()? {
            Some(Message::Buffer(mut buffer)) => {
                pass(&mut buffer, size as usize, &mut hop)?;
                connection.send(buffer).map_err(io::Error::from)?;
            }
            Some(Message::Region(mut region)) => {
                pass(&mut region, size as usize, &mut hop)?;
                connection.send_region(region).map_err(io::Error::from)?;
            }
            _ => return Ok(()),
        }
    }
}

fn echo_bytes(mut from: impl Read, mut to: impl Write, size: usize) -> Result<()> {
    let (mut message, mut hop) = (vec![0; size], 0);
    while from.read_exact(&mut message).is_ok() {
        pass(&mut message, size, &mut hop)?;
        to.write_all(&message)?;
    }
    Ok(())
}

/// The median round trip, in microseconds.
fn ping(system: &str, size: usize, length: Duration, host: &str, port: u16) -> Result<f64> {
    let greet = |mut socket: &TcpStream, kind: u64| {
        socket.set_nodelay(true)?;
        socket.write_all([kind, size as u64].map(u64::to_le_bytes).as_flattened())
    };
    if system == "pipe" {
        let mut echo = Command::new(std::env::current_exe()?);
        echo.args(["peer", "--", "echo", &size.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut echo = echo.spawn()?;
        let (from, to) = echo.stdout.take().zip(echo.stdin.take()).context("it has no pipes")?;
        return ping_bytes(from, to, size, length)
            .and_then(|median| Ok(echo.wait().map(|_| median)?));
    }
    if let "tcp" | "socket" = system {
        let host =
            if system == "tcp" { host.into() } else { format!("{host}.quickmatch.internal") };
        let socket = TcpStream::connect((host, port))?;
        greet(&socket, BYTES)?;
        return ping_bytes(&socket, &socket, size, length);
    }
    let (connection, mut hop) = (quickmatch_sdk::connect(host, port)?, 1);
    greet(connection.socket(), if system == "shm-blocking" { BLOCKING } else { POLLED })?;
    if system == "shm-blocking" {
        connection.set_polling(Duration::ZERO)?;
    }
    if system == "region" {
        let mut held = Some(Region::new(size)?);
        held.iter_mut().for_each(|region| stamp(region));
        return time(length, || {
            connection.send_region(held.take().context("it is lost")?).map_err(io::Error::from)?;
            let Some(Message::Region(region)) = connection.receive()? else {
                bail!("no region came")
            };
            pass(held.insert(region), size, &mut hop)
        });
    }
    time(length, || {
        let mut buffer = connection.buffer(size)?;
        stamp(&mut buffer);
        buffer[0] = hop.wrapping_sub(1);
        connection.send(buffer).map_err(io::Error::from)?;
        let Some(Message::Buffer(mut buffer)) = connection.receive()? else {
            bail!("no buffer came")
        };
        pass(&mut buffer, size, &mut hop)
    })
}

fn ping_bytes(
    mut from: impl Read,
    mut to: impl Write,
    size: usize,
    length: Duration,
) -> Result<f64> {
    let (mut message, mut hop) = (vec![0; size], 1);
    stamp(&mut message);
    time(length, || {
        to.write_all(&message)?;
        from.read_exact(&mut message)?;
        pass(&mut message, size, &mut hop)
    })
}

/// Makes trips for `length`, and at least ten.
fn time(length: Duration, mut trip: impl FnMut() -> Result<()>) -> Result<f64> {
    let (mut samples, began) = (Vec::with_capacity(1 << 18), Instant::now());
    let mut last = began;
    while samples.len() < 10 || last - began < length {
        trip()?;
        let now = Instant::now();
        samples.push(micros(now - std::mem::replace(&mut last, now)));
    }
    Ok(percentile(samples, 50))
}
