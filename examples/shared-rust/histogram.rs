//! A service that counts the bytes of each region that it is sent, and answers with 256 numbers.
//!
//! ```sh
//! cargo build --release -p quickmatch-sdk --example histogram
//! mkdir code && cp target/release/examples/histogram code/bootstrap
//! quickmatch deploy code --name histogram --tag quickmatch:service=7000
//! ```

use std::{io, thread};

use quickmatch_sdk::{Connection, Message};

fn main() -> io::Result<()> {
    for socket in quickmatch_sdk::listen(7000)?.incoming() {
        let connection = Connection::from(socket?);
        thread::spawn(move || serve(&connection).inspect_err(|error| eprintln!("{error}")));
    }
    Ok(())
}

fn serve(connection: &Connection) -> io::Result<()> {
    while let Some(message) = connection.receive()? {
        let bytes: &[u8] = match &message {
            Message::Buffer(buffer) => buffer,
            Message::Region(region) => region,
            Message::Shared(region) => region,
        };
        let mut counts = [0u64; 256];
        bytes.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
        let mut answer = connection.buffer(size_of_val(&counts))?;
        answer.copy_from_slice(counts.map(u64::to_le_bytes).as_flattened());
        connection.send(answer)?;
    }
    Ok(())
}
