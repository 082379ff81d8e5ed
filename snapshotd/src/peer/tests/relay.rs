//! A network between a client and a server, which can watch and spoil what passes.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

/// Where a byte is in its connection: one of these is its offset.
pub struct Place {
    pub sent: Option<usize>,
    pub answered: Option<usize>,
}

/// What becomes of a byte.
#[derive(Clone, Copy)]
pub enum Fate {
    Pass,
    Flip(u8),
    Delay(Duration),
    /// The connection ends before it.
    Cut,
    /// It and all after it vanish.
    Lose,
}

#[derive(Default)]
struct Log {
    connections: usize,
    /// From clients, and from the server.
    bytes: [Vec<u8>; 2],
}

pub struct Relay {
    pub address: SocketAddr,
    listener: Arc<TcpListener>,
    log: Arc<Mutex<Log>>,
}

impl Relay {
    pub fn plain(server: SocketAddr) -> Self {
        Self::new(server, |_| Fate::Pass)
    }

    pub fn new(server: SocketAddr, judge: impl Fn(Place) -> Fate + Copy + Send + 'static) -> Self {
        let listener = Arc::new(TcpListener::bind("127.0.0.1:0").unwrap());
        let (address, log) = (listener.local_addr().unwrap(), Arc::<Mutex<Log>>::default());
        let relay = Self { address, listener: listener.clone(), log: log.clone() };
        thread::spawn(move || {
            while let Ok((client, _)) = listener.accept() {
                log.lock().connections += 1;
                let ends = Arc::new([client, TcpStream::connect(server).unwrap()]);
                for from in 0..2 {
                    let (ends, log) = (ends.clone(), log.clone());
                    thread::spawn(move || {
                        let _ = carry(&ends, from, &log, judge);
                        ends[1 - from].shutdown(Shutdown::Write)
                    });
                }
            }
        });
        relay
    }

    pub fn connections(&self) -> usize {
        self.log.lock().connections
    }

    pub fn sent(&self) -> Vec<u8> {
        self.log.lock().bytes[0].clone()
    }

    pub fn answered(&self) -> Vec<u8> {
        self.log.lock().bytes[1].clone()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both).unwrap();
    }
}

fn carry(
    ends: &[TcpStream; 2],
    from: usize,
    log: &Mutex<Log>,
    judge: impl Fn(Place) -> Fate,
) -> io::Result<()> {
    let (mut source, mut sink) = (&ends[from], &ends[1 - from]);
    let (mut buffer, mut offsets) = ([0; 16_384], 0..);
    sink.set_nodelay(true)?;
    while let len @ 1.. = source.read(&mut buffer)? {
        log.lock().bytes[from].extend(&buffer[..len]);
        let mut passed = Vec::new();
        for (mut byte, at) in buffer[..len].iter().copied().zip(&mut offsets) {
            let (sent, answered) = ((from == 0).then_some(at), (from == 1).then_some(at));
            match judge(Place { sent, answered }) {
                Fate::Pass => {}
                Fate::Flip(bit) => byte ^= 1 << bit,
                Fate::Delay(time) => {
                    sink.write_all(&std::mem::take(&mut passed))?;
                    thread::sleep(time);
                }
                Fate::Cut => return sink.write_all(&passed),
                Fate::Lose => return io::copy(&mut source, &mut io::sink()).map(drop),
            }
            passed.push(byte);
        }
        sink.write_all(&passed)?;
    }
    Ok(())
}
