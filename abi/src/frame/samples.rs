//! A frame of every kind, as `fixtures/v1` holds them.

use alloc::vec;

use super::*;
use crate::flow::{INBOUND, RESOLVER, Transport};
use crate::shm::sidecar::{Counts, Direction, Handler};
use crate::shm::{Ask, News};

const REFRESH: Refresh = Refresh { entropy: [7; 32], unix_ns: 1 << 60, tsc_khz: 2_600_000 };

pub fn encoded(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode(message, &mut bytes).expect("the message fits");
    bytes
}

fn flows() -> [(FlowId, Flow<'static>); 7] {
    [
        (1, Flow::Connect(Transport::Udp, RESOLVER.into())),
        (INBOUND, Flow::Connect(Transport::Tcp, ([0x2001, 0xdb8, 0, 0, 0, 0, 0, 1], 443).into())),
        (2, Flow::Connected),
        (3, Flow::Data(b"data")),
        (4, Flow::Credit(32_768)),
        (5, Flow::Finish),
        (6, Flow::Close(111)),
    ]
}

pub fn to_guest() -> Vec<ToGuest<'static>> {
    let boot = |gates| Boot {
        refresh: REFRESH,
        mounts: vec![Mount::ROOT, Mount { image: 1, folder: "task", at: "/var/task" }],
        argv: vec!["bootstrap", "-v"],
        env: vec!["TZ=UTC"],
        cwd: "/tmp",
        memory_mib: 128,
        is_function: true,
        service_port: Some(6379),
        gates,
        trace: false,
    };
    let invoke = Invoke {
        refresh: REFRESH,
        request_id: "id",
        deadline_ms: 1 << 40,
        function_arn: "arn",
        trace_id: "Root=1",
        client_context: "{}",
        last: true,
        streams: false,
        payload: b"[1]",
    };
    let handlers = vec![
        Handler::Allow { callers: Some(vec!["orders".into()]), callees: None },
        Handler::RateLimit { on: Direction::Send, per_second: 1000, burst: 10 },
        Handler::RateLimit { on: Direction::Receive, per_second: 2, burst: 1 },
        Handler::Metrics,
        Handler::Log(100),
    ];
    let news = [
        News::Connected(1, 447),
        News::Allocated(2),
        News::Refused(3, 13, "no"),
        News::Offer { refresh: REFRESH, line: Some(4), caller: "orders", port: 7000 },
        News::Sidecar(handlers),
    ];
    let mut all = vec![ToGuest::Invoke(invoke), ToGuest::Hold, ToGuest::Release(REFRESH)];
    all.extend([Gates::Off, Gates::On, Gates::Strict].map(boot).map(ToGuest::Boot));
    all.extend(flows().map(|(id, flow)| ToGuest::Flow(id, flow)));
    all.extend(news.map(ToGuest::Shm));
    all
}

pub fn to_host() -> Vec<ToHost<'static>> {
    let streams = [Stream::Stdout, Stream::Stderr, Stream::Kernel];
    let outcomes = [Outcome::Result, Outcome::Error, Outcome::TooLarge, Outcome::InitError];
    let causes = [
        ExitCause::Status(200),
        ExitCause::Signal(9),
        ExitCause::OutOfMemory,
        ExitCause::NotStarted(2),
        ExitCause::NoKeys,
    ];
    let asks = [
        Ask::Connect { id: 1, function: "cache:live", port: 6379 },
        Ask::Allocate { id: 2, chunks: 1024 },
        Ask::Served(3),
        Ask::Holding,
        Ask::Counts(Counts { messages: [1, 2], bytes: [300, 400], denied: 5, delayed: 6 }),
    ];
    let mut all = vec![ToHost::Ready, ToHost::Begin("text/plain"), ToHost::Chunk(b"chunk")];
    all.extend(streams.map(|stream| ToHost::Output(stream, b"line\n")));
    all.extend(outcomes.map(|outcome| ToHost::Reply { outcome, peak_mib: 300, body: b"{}" }));
    all.extend(causes.map(|cause| ToHost::Exit { cause, peak_mib: 17 }));
    all.extend(flows().map(|(id, flow)| ToHost::Flow(id, flow)));
    all.extend(asks.map(ToHost::Shm));
    all
}
