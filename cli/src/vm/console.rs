//! Streams to and from a VM: its console, and its vsock ports.

use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::json;
use ureq::http::Method;

use crate::client::Client;
use crate::terminal;

const CONSOLE: &str = "/v1/vms/{name}/console";

/// The most input that the server takes at once.
const PIECE: usize = 64 * 1024;

/// How long a VM may go without reading its input.
const PATIENCE: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Options {
    id: String,
    /// Go on until the VM ends
    #[arg(long, short)]
    follow: bool,
    /// Follow, and meanwhile type standard input on the console
    #[arg(long, short)]
    input: bool,
    /// Skip this many of the VM's first bytes
    #[arg(long, value_name = "BYTES", default_value_t = 0)]
    offset: u64,
}

pub fn show(client: &Client, options: Options, json: bool) -> Result<ExitCode> {
    let Options { id, follow, input, offset } = options;
    let route = format!("{CONSOLE}?offset={offset}&follow={}", follow || input);
    let mut output = client.stream(client.request(Method::GET, &route, &id), ())?.into_body();
    if input {
        let client = client.clone();
        // A read of standard input may never return, so nobody waits for this.
        thread::spawn(move || {
            if let Err(error) = send(&client, &id, io::stdin()) {
                _ = terminal::print_log(format!("quickmatch: {error:#}").as_bytes());
            }
        });
    }
    if json && !(follow || input) {
        print(&output.read_to_vec()?, json)?;
        return Ok(ExitCode::SUCCESS);
    }
    finish(relay(output.into_reader(), |text| print(text, json)))
}

/// Types all of `input`, and says how many bytes that was.
pub fn send(client: &Client, id: &str, mut input: impl Read) -> Result<u64> {
    let (mut piece, mut sent) = (vec![0; PIECE], 0);
    while let len @ 1.. = input.read(&mut piece)? {
        let began = Instant::now();
        while let Err(refusal) =
            client.send(client.request(Method::POST, CONSOLE, id), &piece[..len])?
        {
            if refusal.status != 429 || began.elapsed() > PATIENCE {
                bail!(refusal);
            }
            thread::sleep(RETRY);
        }
        sent += len as u64;
    }
    Ok(sent)
}

/// What the guest sends passes as it is, unless that would be to a terminal.
pub fn connect(client: &Client, id: &str, port: u32, json: bool) -> Result<ExitCode> {
    let request = client.request(Method::GET, &format!("/v1/vms/{{name}}/vsock/{port}"), id);
    let mut stream = client.upgrade(request.body(())?.uri(), "vsock")?;
    let mut sink = stream.get_ref().try_clone()?;
    // The end of the input is not passed on: it would close both directions, and lose the answer.
    thread::spawn(move || io::copy(&mut io::stdin(), &mut sink));
    if json || io::stdout().is_terminal() {
        return finish(relay(stream, |text| print(text, json)));
    }
    let mut piece = vec![0; PIECE];
    let mut pass_on = || {
        while let len @ 1.. = stream.read(&mut piece)? {
            io::stdout().write_all(&piece[..len]).and_then(|()| io::stdout().flush())?;
        }
        Ok(())
    };
    finish(pass_on())
}

fn finish(outcome: io::Result<()>) -> Result<ExitCode> {
    match outcome {
        // As in `quickmatch vm console --follow ID | head`.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
        outcome => outcome.context("the stream broke off")?,
    }
    Ok(ExitCode::SUCCESS)
}

fn print(text: &[u8], json: bool) -> io::Result<()> {
    if json {
        return terminal::print_json(&json!({"output": String::from_utf8_lossy(text)}));
    }
    // A serial port ends each line so, and escaping that would spoil them all.
    let lines = text.split_inclusive(|&byte| byte == b'\n');
    let lines = lines.map(|line| match line.strip_suffix(b"\r\n") {
        Some(line) => terminal::escape(line) + "\n",
        None => terminal::escape(line),
    });
    io::stdout().write_all(String::from_iter(lines).as_bytes())?;
    io::stdout().flush()
}

/// Gives `show` what `source` sends as it comes, but never half of a character or of a line's end.
fn relay(mut source: impl Read, mut show: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let (mut piece, mut text) = (vec![0; PIECE], Vec::new());
    loop {
        let len = source.read(&mut piece)?;
        text.extend_from_slice(&piece[..len]);
        let held = match text.utf8_chunks().last() {
            _ if len == 0 => 0,
            Some(_) if text.ends_with(b"\r") => 1,
            last => last.map_or(0, |chunk| chunk.invalid().len()),
        };
        if held < text.len() {
            show(text.drain(..text.len() - held).as_slice())?;
        }
        if len == 0 {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_piece_ends_inside_a_character_or_a_lines_end(text in "(a|é|🔥|\r\n){0,8}", cut: prop::sample::Index) {
            let (first, second) = text.as_bytes().split_at(cut.index(text.len() + 1));
            let mut pieces = Vec::new();
            relay(first.chain(second), |piece| {
                pieces.push(String::from_utf8(piece.into()).unwrap());
                Ok(())
            }).unwrap();
            prop_assert!(pieces.iter().all(|piece| !piece.ends_with('\r')));
            prop_assert_eq!(pieces.concat(), text);
        }
    }
}
