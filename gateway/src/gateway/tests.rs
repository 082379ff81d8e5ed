//! A scripted guest, whose only peers are the loopback servers that each test starts.

use std::future::poll_fn;

use quickmatch_abi::flow::WINDOW;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::*;
use crate::Egress;

async fn next(gateway: &mut Gateway) -> News {
    let mut news = None;
    let mut keep = |_, flow: Flow| {
        news = Some(match flow {
            Flow::Connected => News::Connected,
            Flow::Data(bytes) => News::Data(bytes.into()),
            Flow::Credit(bytes) => News::Credit(bytes),
            Flow::Finish => News::Finish,
            Flow::Close(errno) => News::Close(errno),
            Flow::Connect(..) => panic!("the host opened a flow"),
        });
    };
    poll_fn(|cx| gateway.poll_news(cx, &mut keep)).await;
    news.unwrap()
}

/// A gateway whose flow 1 is connected, and that flow's peer.
async fn connected() -> (Gateway, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let rules = vec![address.to_string().parse().unwrap()];
    let mut gateway = Gateway::new(Egress { rules, ..Egress::default() }.policy(None));
    assert_eq!(gateway.receive(1, Flow::Connect(Transport::Tcp, address)), Ok(None));
    assert!(matches!(next(&mut gateway).await, News::Connected));
    (gateway, listener.accept().await.unwrap().0)
}

#[tokio::test]
async fn a_peer_is_read_only_as_far_as_the_guest_has_room() {
    let (mut gateway, mut peer) = connected().await;
    tokio::spawn(async move { peer.write_all(&vec![7; 2 * WINDOW]).await });
    for credit in [WINDOW, 5] {
        let mut received = 0;
        while received < credit {
            let News::Data(bytes) = next(&mut gateway).await else { panic!("not data") };
            received += bytes.len();
        }
        assert_eq!(received, credit);
        gateway.receive(1, Flow::Credit(5)).unwrap();
    }
}

#[tokio::test]
async fn what_a_guest_sent_arrives_although_it_closed_and_then_the_peer_sees_the_end() {
    let (mut gateway, mut peer) = connected().await;
    gateway.receive(1, Flow::Data(b"last words")).unwrap();
    gateway.receive(1, Flow::Close(0)).unwrap();
    let mut heard = Vec::new();
    peer.read_to_end(&mut heard).await.unwrap();
    assert_eq!((&heard[..], gateway.held().count()), (&b"last words"[..], 0));
}

#[tokio::test]
async fn a_connection_that_is_given_up_before_it_is_made_frees_its_socket() {
    // Once its queue is full, a listener leaves connections unanswered.
    let listener = tokio::net::TcpSocket::new_v4().unwrap();
    listener.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let listener = listener.listen(0).unwrap();
    let address = listener.local_addr().unwrap();
    let rules = vec![address.to_string().parse().unwrap()];
    let mut gateway = Gateway::new(Egress { rules, ..Egress::default() }.policy(None));
    for id in 1..=20 {
        gateway.receive(id, Flow::Connect(Transport::Tcp, address)).unwrap();
        tokio::task::yield_now().await;
        gateway.receive(id, Flow::Close(0)).unwrap();
    }
    let seats = &gateway.tasks.as_ref().unwrap().seats;
    let all = tokio::time::timeout(LINGER / 2, seats.acquire_many(2 * MAX_FLOWS as u32));
    assert!(all.await.is_ok());
}

#[tokio::test]
async fn dropping_a_gateway_closes_its_connections() {
    let (gateway, mut peer) = connected().await;
    drop(gateway);
    assert_eq!(peer.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn each_breach_of_the_protocol_is_named() {
    let full = Flow::Data(&[0; MAX_DATA]);
    for (steps, violation) in [
        (&[full, full, Flow::Data(b"x")][..], Violation::Overspent),
        (&[Flow::Data(&[0; MAX_DATA + 1])], Violation::Overspent),
        (&[Flow::Credit(1)], Violation::Overcredited),
        (&[Flow::Finish, Flow::Data(b"x")], Violation::OutOfTurn),
        (&[Flow::Connected], Violation::OutOfTurn),
    ] {
        let (mut gateway, _peer) = connected().await;
        let (last, before) = steps.split_last().unwrap();
        before.iter().for_each(|&step| assert_eq!(gateway.receive(1, step), Ok(None)));
        assert_eq!(gateway.receive(1, *last), Err(violation));
    }
}

#[tokio::test]
async fn a_guest_that_never_reads_cannot_pile_up_flows_or_reuse_an_id() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let connect = Flow::Connect(Transport::Tcp, listener.local_addr().unwrap());
    let (mut gateway, last) = (Gateway::default(), MAX_FLOWS as FlowId);
    (1..=last).for_each(|id| assert_eq!(gateway.receive(id, connect), Ok(None)));
    assert_eq!(gateway.receive(last + 1, connect), Err(Violation::TooMany));
    gateway.receive(last, Flow::Close(0)).unwrap();
    assert_eq!(gateway.failed.len(), MAX_FLOWS - 1);
    assert_eq!(gateway.receive(last, connect), Err(Violation::ReusedId));
}
