use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use proptest::prelude::*;
use quickmatch_abi::frame::MAX_FRAME;
use tokio::io::AsyncWriteExt;

use super::*;

const REPLY: ToHost = ToHost::Reply { outcome: Outcome::Result, peak_mib: 1, body: b"result" };

fn frames(messages: &[ToHost]) -> Vec<u8> {
    let mut bytes = Vec::new();
    messages.iter().for_each(|message| frame::encode(message, &mut bytes).unwrap());
    bytes
}

/// Invokes a guest that does `act` once the request has been written.
async fn invoke(act: impl FnOnce(UnixStream)) -> Result<Reply, Ended> {
    let (mut channel, guest) = Channel::pair().unwrap();
    let mut log = Log::default();
    tokio::join!(biased; channel.invoke(&Invocation::SAMPLE, &mut log), async { act(guest) }).0
}

fn take_request(guest: &mut UnixStream) -> frame::Refresh {
    let mut bytes = [0; 512];
    let count = guest.read(&mut bytes).unwrap();
    let Ok(Some((ToGuest::Invoke(invoke), _))) = frame::decode(&bytes[..count]) else {
        panic!("not an invocation")
    };
    invoke.refresh
}

#[tokio::test]
async fn a_death_is_undelivered_only_if_the_request_was_unread() {
    assert!(matches!(invoke(drop).await, Err(Ended::Undelivered(_))));
    assert!(matches!(invoke(|mut it| _ = take_request(&mut it)).await, Err(Ended::Lost(_))));
}

#[tokio::test]
async fn every_request_carries_new_entropy_and_the_time() {
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    let (before, mut seen) = (now(), Vec::new());
    for _ in 0..2 {
        _ = invoke(|mut guest| seen.push(take_request(&mut guest))).await;
    }
    assert_ne!(seen[0].entropy, seen[1].entropy);
    assert!([before, seen[0].unix_ns, seen[1].unix_ns, now()].is_sorted());
}

#[tokio::test]
async fn a_guest_that_breaks_the_protocol_is_lost() {
    let too_long = (MAX_FRAME as u32 + 1).to_le_bytes().to_vec();
    for bytes in [frames(&[ToHost::Ready]), too_long, vec![1, 0, 0, 0, 0xff]] {
        let ended = invoke(|mut guest| guest.write_all(&bytes).unwrap()).await;
        assert!(matches!(ended, Err(Ended::Lost(it)) if it.kind() == io::ErrorKind::InvalidData));
    }
}

#[tokio::test]
async fn an_exit_is_heard_although_the_socket_has_closed_behind_it() {
    let exit = frames(&[ToHost::Exit { cause: ExitCause::OutOfMemory, peak_mib: 128 }]);
    let ended = invoke(|mut guest| guest.write_all(&exit).unwrap()).await;
    assert!(matches!(ended, Err(Ended::Exit { cause: ExitCause::OutOfMemory, peak_mib: 128 })));
}

#[tokio::test]
async fn a_request_that_was_read_is_never_undelivered_for_news_left_unread() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let connect = Flow::Connect(Transport::Tcp, listener.local_addr().unwrap());
    let (ours, mut guest) = tokio::net::UnixStream::pair().unwrap();
    let (mut channel, mut log) = (Channel::new(ours), Log::default());
    let (ended, ()) = tokio::join!(channel.invoke(&Invocation::SAMPLE, &mut log), async move {
        assert_ne!(guest.read(&mut [0; 512]).await.unwrap(), 0);
        guest.write_all(&frames(&[ToHost::Flow(1, connect)])).await.unwrap();
        guest.read_exact(&mut [0]).await.unwrap();
    });
    assert!(matches!(ended, Err(Ended::Lost(it)) if it.kind() == io::ErrorKind::ConnectionReset));
}

#[tokio::test]
async fn a_guest_may_write_much_before_it_reads_a_large_request() {
    let payload = vec![b'0'; 4 << 20];
    let invocation = Invocation { payload: &payload, ..Invocation::SAMPLE };
    let (ours, mut guest) = tokio::net::UnixStream::pair().unwrap();
    let (mut channel, mut log) = (Channel::new(ours), Log::default());
    let (reply, ()) = tokio::join!(channel.invoke(&invocation, &mut log), async {
        guest.write_all(&frames(&[ToHost::Output(Stream::Stdout, &payload)])).await.unwrap();
        let len = guest.read_u32_le().await.unwrap();
        guest.read_exact(&mut vec![0; len as usize]).await.unwrap();
        guest.write_all(&frames(&[REPLY])).await.unwrap();
    });
    assert_eq!(reply.unwrap().body, "result");
}

#[tokio::test]
async fn a_stream_begins_once_and_only_if_it_was_asked_for() {
    let (begin, chunk) = (ToHost::Begin("text/plain"), ToHost::Chunk(b"x"));
    for (is_asked_for, sent, passed_on, is_sound) in [
        (true, vec![begin.clone(), chunk.clone(), chunk.clone(), REPLY], 3, true),
        (true, vec![chunk.clone(), REPLY], 0, false),
        (true, vec![begin.clone(), begin.clone(), REPLY], 1, false),
        (true, vec![begin.clone(), ToHost::Chunk(b""), REPLY], 1, false),
        (false, vec![begin, chunk, REPLY], 0, false),
    ] {
        let ((ours, mut guest), (sink, pieces)) =
            (tokio::net::UnixStream::pair().unwrap(), tokio::sync::mpsc::channel(9));
        guest.write_all(&frames(&sent)).await.unwrap();
        let invocation = Invocation { sink: is_asked_for.then_some(&sink), ..Invocation::SAMPLE };
        let reply = Channel::new(ours).invoke(&invocation, &mut Log::default()).await;
        assert_eq!((pieces.len(), reply.is_ok()), (passed_on, is_sound), "{sent:?}");
    }
}

async fn converse_in_pieces(outputs: Vec<Vec<u8>>, piece: usize) {
    let mut messages: Vec<_> =
        outputs.iter().map(|it| ToHost::Output(Stream::Stdout, it)).collect();
    messages.insert(messages.len() / 2, REPLY);
    messages.push(ToHost::Ready);
    let (ours, mut guest) = tokio::net::UnixStream::pair().unwrap();
    let (mut channel, mut log) = (Channel::new(ours), Log::default());
    let host = async {
        assert_eq!(channel.invoke(&Invocation::SAMPLE, &mut log).await.unwrap().body, "result");
        channel.ready(&mut log).await.unwrap();
    };
    tokio::join!(host, async {
        for piece in frames(&messages).chunks(piece) {
            guest.write_all(piece).await.unwrap();
            tokio::task::yield_now().await;
        }
    });
    assert_eq!(log.tail(), outputs.concat());
    assert!(channel.is_open());
    drop(guest);
    assert!(!channel.is_open());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

    #[test]
    fn a_conversation_is_the_same_however_its_bytes_arrive(
        outputs in prop::collection::vec(any::<Vec<u8>>(), 0..6),
        piece in 1..200usize,
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(converse_in_pieces(outputs, piece));
    }
}
