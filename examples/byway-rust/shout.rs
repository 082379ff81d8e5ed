//! A network function that answers the datagram `ping` itself, and puts others in capitals.
//!
//! ```sh
//! RUSTFLAGS='-C target-feature=+crt-static' cargo build --release \
//!     --target x86_64-unknown-linux-gnu -p quickmatch-byway --example shout
//! quickmatch vm upload shout target/x86_64-unknown-linux-gnu/release/examples/shout
//! quickmatch byway add shout --port 10.0.0.5:30080 \
//!     --rights rx-net,xform-vm,filter-vm,tx-net --upload -- shout
//! ```

use quickmatch_byway::{Byway, Direction, Error, Protocol, Verdict};

fn main() -> Result<(), Error> {
    Byway::open()?.run(|packet, outbox| {
        if packet.direction() != Direction::ToVm || packet.protocol() != Protocol::Udp {
            return Ok(Verdict::Pass);
        }
        if packet.payload() != b"ping" {
            packet.payload_mut()?.make_ascii_uppercase();
            return Ok(Verdict::Pass);
        }
        match outbox.send_udp(Direction::ToNet, packet.destination(), packet.source(), b"pong") {
            Ok(()) | Err(Error::Full) => Ok(Verdict::Drop),
            Err(error) => Err(error),
        }
    })
}
