use proptest::prelude::*;
use quickmatch_abi::frame::MAX_PAYLOAD;

use super::http::{Event, Parser};
use super::*;
use crate::Errno;
use crate::simulator::{Simulator, invocation, seeded};

struct Guest {
    machine: &'static Simulator,
    kernel: Rc<Kernel>,
    api: RuntimeApi,
    streams: bool,
}

impl Guest {
    fn new() -> Self {
        let machine = Simulator::new();
        let kernel = machine.boot();
        let api = RuntimeApi::new(&kernel).unwrap();
        Self { machine, kernel, api, streams: false }
    }

    fn connect(&self) -> Socket {
        let socket = Socket::new(&self.kernel.network, Family::Inet, Style::Stream);
        socket.connect(Address::Inet(RUNTIME_API.parse().unwrap())).unwrap();
        socket
    }

    /// Sends a request, and returns whatever has been answered.
    fn call(&mut self, socket: &Socket, method: &str, path: &str, body: &[u8]) -> String {
        let len = body.len();
        let head = format!(
            "{method} /2018-06-01/runtime/{path} HTTP/1.1\r\ncontent-length: {len}\r\n\r\n"
        );
        let request = [head.as_bytes(), body].concat();
        let mut rest = &request[..];
        while socket.write(&mut rest) == Err(Errno::EAGAIN) {
            self.api.serve();
        }
        self.answer(socket)
    }

    fn answer(&mut self, socket: &Socket) -> String {
        self.api.serve();
        let mut answer = Vec::new();
        let _ = socket.read(&mut answer);
        String::from_utf8(answer).unwrap()
    }

    fn invoke(&mut self, client_context: &str, last: bool) {
        self.api.begin(&Invoke { client_context, last, streams: self.streams, ..invocation() });
    }

    /// A guest whose runtime has just been handed an invocation, and the runtime's socket.
    fn invoked(last: bool) -> (Self, Socket) {
        Self::new().handed(last)
    }

    fn handed(mut self, last: bool) -> (Self, Socket) {
        let socket = self.connect();
        self.call(&socket, "GET", "invocation/next", b"");
        self.invoke("", last);
        self.answer(&socket);
        (self, socket)
    }

    fn replies(&self) -> Vec<(Outcome, Vec<u8>)> {
        let reply = |message: &ToHost| match *message {
            ToHost::Reply { outcome, body, .. } => (outcome, body.to_vec()),
            _ => panic!("{message:?} is not a reply"),
        };
        self.machine.with_sent(|messages| messages.iter().map(reply).collect())
    }
}

#[test]
fn next_waits_for_an_invocation_and_a_callers_text_stays_in_its_header() {
    let mut guest = Guest::new();
    let socket = guest.connect();
    assert_eq!(guest.call(&socket, "GET", "invocation/next", b""), "");
    assert!(guest.api.is_ready());
    guest.invoke("{\r\nEvil: 1}", false);
    assert_eq!(
        guest.answer(&socket),
        "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 3\r\n\
         Lambda-Runtime-Aws-Request-Id: id\r\nLambda-Runtime-Deadline-Ms: 5\r\n\
         Lambda-Runtime-Invoked-Function-Arn: arn\r\n\
         Lambda-Runtime-Client-Context: {  Evil: 1}\r\n\r\n[1]"
    );
}

#[test]
fn an_invocation_outlasts_the_restore_call_and_a_new_connection() {
    let mut guest = Guest::new();
    let first = guest.connect();
    assert_eq!(guest.call(&first, "GET", "restore/next", b""), "");
    assert!(guest.api.is_ready());
    guest.invoke("", false);
    assert!(guest.answer(&first).ends_with("Content-Length: 0\r\n\r\n"));
    let second = guest.connect();
    assert!(guest.call(&second, "GET", "invocation/next", b"").ends_with("[1]"));
}

#[test]
fn only_the_running_invocation_can_be_answered_and_only_once() {
    let (mut guest, socket) = Guest::invoked(false);
    let mut status = |method, path| guest.call(&socket, method, path, b"x")[9..12].to_owned();
    assert_eq!(status("POST", "invocation/other/response"), "400");
    assert_eq!(status("GET", "invocation/next"), "403");
    assert_eq!(status("POST", "extension/register"), "404");
    assert_eq!(status("POST", "invocation/id/error"), "202");
    assert_eq!(status("POST", "invocation/id/response"), "400");
    assert_eq!(guest.replies(), [(Outcome::Error, b"x".to_vec())]);
    assert!(!guest.api.is_idle());
}

#[test]
fn a_result_may_be_exactly_as_large_as_lambda_allows() {
    for (len, status, outcome, kept) in [
        (MAX_PAYLOAD, "202", Outcome::Result, MAX_PAYLOAD),
        (MAX_PAYLOAD + 1, "413", Outcome::TooLarge, 0),
    ] {
        let (mut guest, socket) = Guest::invoked(false);
        let answer = guest.call(&socket, "POST", "invocation/id/response", &vec![7; len]);
        assert_eq!(&answer[9..12], status);
        assert!(guest.replies() == [(outcome, vec![7; kept])]);
    }
}

#[test]
fn a_guest_that_will_be_rewound_stops_at_its_answer() {
    let (mut guest, socket) = Guest::invoked(true);
    guest.call(&socket, "POST", "invocation/id/response", b"");
    assert!(guest.api.is_idle() && !guest.api.is_ready());
}

const STREAM: &str = "POST /2018-06-01/runtime/invocation/id/response HTTP/1.1\r\n\
    transfer-encoding: chunked\r\ncontent-type: text/plain\r\n\r\n3\r\none\r\n";
const FAILURE: &str = "0\r\nLambda-Runtime-Function-Error-Type: Oops\r\n\
    Lambda-Runtime-Function-Error-Body: e30=\r\n\r\n";

#[test]
fn a_stream_is_passed_on_before_it_ends() {
    let (mut guest, socket) = Guest { streams: true, ..Guest::new() }.handed(false);
    socket.write(&mut STREAM.as_bytes()).unwrap();
    assert_eq!(guest.answer(&socket), "");
    let first = [ToHost::Begin("text/plain"), ToHost::Chunk(b"one")];
    guest.machine.with_sent(|sent| assert_eq!(sent, first));
    socket.write(&mut ["3\r\ntwo\r\n", FAILURE].concat().as_bytes()).unwrap();
    assert!(guest.answer(&socket).starts_with("HTTP/1.1 202"));
    guest.machine.with_sent(|sent| {
        use ToHost::{Chunk, Reply};
        let ends =
            matches!(sent, [.., Chunk(b"two"), Reply { outcome: Outcome::Error, body: b"{}", .. }]);
        assert!(ends, "{sent:?}");
    });
}

#[test]
fn a_failure_in_the_trailers_takes_the_place_of_a_whole_result() {
    let (mut guest, socket) = Guest::invoked(false);
    socket.write(&mut [STREAM, FAILURE].concat().as_bytes()).unwrap();
    guest.answer(&socket);
    assert_eq!(guest.replies(), [(Outcome::Error, b"{}".to_vec())]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_chunked_body_is_the_same_however_it_is_cut(
        chunks in prop::collection::vec(prop::collection::vec(any::<u8>(), 1..300), 0..5),
        cut in 1..40usize,
    ) {
        let mut wire = b"POST /p HTTP/1.1\r\nTransfer-Encoding: Chunked\r\n".to_vec();
        wire.extend(b"Expect: 100-continue\r\n\r\n");
        for chunk in &chunks {
            wire.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
        }
        wire.extend(b"0\r\nA-Trailer: 1\r\n\r\n");
        let (mut parser, mut events) = (Parser::default(), Vec::new());
        for piece in wire.chunks(cut) {
            parser.input.extend(piece);
            events.extend(std::iter::from_fn(|| parser.next().unwrap()));
        }
        let body = Some(chunks.concat());
        let request = Request { is_post: true, path: "/p".into(), body, ..Request::default() };
        prop_assert_eq!(events, [Event::Continue, Event::Request(request)]);
    }

    #[test]
    fn garbage_gets_400_and_a_closed_connection(garbage in "[\\x00-\\x08][\\x00-\\xff]{0,40}") {
        let mut guest = Guest::new();
        let socket = guest.connect();
        socket.write(&mut garbage.as_bytes()).unwrap();
        prop_assert!(guest.answer(&socket).starts_with("HTTP/1.1 400"));
        prop_assert_eq!(socket.read(&mut Vec::new()), Ok(()));
    }
}
