use quickmatch_abi::frame::MAX_PAYLOAD;

use super::http::{Event, Malformed, Parser};
use super::*;
use crate::Errno;
use crate::fuzz::with_kernel;
use crate::simulator::invocation;

/// What a runtime sends, after a byte that says how it is cut and whether the caller takes a stream.
pub fn runtime_api(bytes: &[u8]) -> Option<()> {
    // Over a MiB, how a head is cut decides whether it is too long.
    let (&how, wire) = bytes[..bytes.len().min(1 << 20)].split_first()?;
    // Each piece has the head parsed again, so they must be few.
    let cut = usize::from(how >> 1).max(wire.len() / 256) + 1;
    let whole = parse(wire, usize::MAX);
    assert_eq!(whole, parse(wire, cut));
    let carried = whole.iter().map(|event| match event {
        Ok(Event::Request(request)) => request.body.as_ref().map_or(0, Vec::len),
        _ => 0,
    });
    assert!(carried.sum::<usize>() <= wire.len());
    serve(wire, cut, how & 1 == 1)
}

fn parse(wire: &[u8], cut: usize) -> Vec<Result<Event, Malformed>> {
    let (mut parser, mut events) = (Parser::default(), Vec::new());
    for piece in wire.chunks(cut) {
        parser.input.extend(piece);
        while let Some(event) = parser.next().transpose() {
            events.push(event);
            if events.last() == Some(&Err(Malformed)) {
                return events;
            }
        }
    }
    events
}

/// Whatever the runtime says, the host hears of its one invocation in order, and of one end.
fn serve(wire: &[u8], cut: usize, streams: bool) -> Option<()> {
    with_kernel(|machine, kernel| {
        let mut api = RuntimeApi::new(kernel).unwrap();
        let socket = Socket::new(&kernel.network, Family::Inet, Style::Stream);
        socket.connect(Address::Inet(RUNTIME_API.parse().unwrap())).unwrap();
        let mut invoke = Some(Invoke { streams, ..invocation() });
        let mut answers = Vec::new();
        for mut piece in wire.chunks(cut) {
            _ = socket.write(&mut piece);
            api.serve();
            invoke.take_if(|_| api.is_idle()).inspect(|invoke| api.begin(invoke));
            api.serve();
            assert!(matches!(socket.read(&mut answers), Ok(()) | Err(Errno::EAGAIN)));
        }
        assert!(answers.is_empty() || answers.starts_with(b"HTTP/1.1 "));

        let (mut has_begun, mut is_running) = (false, invoke.is_none());
        machine.with_sent(|sent| {
            for message in sent {
                match *message {
                    ToHost::Reply { outcome: Outcome::InitError, .. } => {}
                    _ if !is_running => panic!("{message:?} is of no invocation"),
                    ToHost::Begin(_) if streams && !has_begun => has_begun = true,
                    ToHost::Chunk(bytes) => assert!(has_begun && !bytes.is_empty()),
                    ToHost::Reply { body, .. } if body.len() <= MAX_PAYLOAD => is_running = false,
                    _ => panic!("{message:?} is out of turn"),
                }
            }
            sent.iter().any(|it| matches!(it, ToHost::Reply { .. })).then_some(())
        })
    })
}

/// A result, a stream that fails, and a failed restore.
pub fn runtime_api_samples() -> Vec<Vec<u8>> {
    let get = |path| format!("GET {PREFIX}{path}/next HTTP/1.1\r\nHost: a\r\n\r\n");
    let post = |path, rest| format!("POST {PREFIX}{path} HTTP/1.1\r\n{rest}");
    let chunks = "Transfer-Encoding: chunked\r\nExpect: 100-continue\r\nContent-Type: a/b\r\n\
        Lambda-Runtime-Function-Response-Mode: streaming\r\n\r\n3\r\none\r\n2;x\r\nab\r\n0\r\n\
        Lambda-Runtime-Function-Error-Type: E\r\nLambda-Runtime-Function-Error-Body: e30=\r\n\r\n";
    let (next, result) = (get("invocation"), "invocation/id/response");
    [
        format!("\x10{next}{}{next}", post(result, "Content-Length: 2\r\n\r\n{}")),
        format!("\x05{next}{}", post(result, chunks)),
        format!("\x40{}{}", get("restore"), post("restore/error", "Connection: close\r\n\r\n")),
    ]
    .map(Vec::from)
    .into()
}
