//! Workers on threads of their own, filtered as they are in a jail. Lines stand in for guests.

use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};

use futures_util::FutureExt;
use parking_lot::Mutex;
use quickmatch_abi::shm::connection::{ACCEPTED, BUFFER_SIZE, DEAF, FINISHED};
use quickmatch_ivshmem_device::{End, Monitor};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use super::frame::{Head, Kind, Label};
use super::line::{MAX_BYTES, Parcel};
use super::*;
use crate::span::Spans;
use crate::{Counts, Job, Keys, Process, Supervisor};

type Message = (Kind, Vec<u8>);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Uring,
    Plain,
    Sealed,
    Bridge,
}

const WAYS: [Way; 4] = [Way::Uring, Way::Plain, Way::Sealed, Way::Bridge];

/// The size of every region, whatever it holds.
const REGION_CHUNKS: u16 = 2;

struct Thread;

impl Process for Thread {
    fn pid(&self) -> u32 {
        0
    }
}

/// One domain on one node.
struct Domain {
    monitor: Arc<Monitor>,
    worker: Supervisor,
    control: Arc<Mutex<Option<OwnedFd>>>,
    /// Where its guests get their regions.
    office: (Rc<Office>, Supervisor),
}

impl Domain {
    async fn new(way: Way) -> Self {
        let (monitor, control) =
            (Arc::new(Monitor::new(64 << 20).unwrap()), Arc::<Mutex<_>>::default());
        let kept = control.clone();
        let worker = Supervisor::start(monitor.clone(), move |control| {
            *kept.lock() = Some(control.try_clone()?);
            std::thread::spawn(move || run(control.into(), way == Way::Plain));
            Ok(Box::new(Thread))
        });
        let (sender, sockets) = mpsc::channel();
        let lender = Supervisor::start(monitor.clone(), move |control| {
            _ = sender.send(control);
            Ok(Box::new(Thread))
        });
        let office =
            Office::open(eventually(|| sockets.try_recv().ok()).await.into(), None).unwrap();
        let own = office.clone();
        spawn_local(async move {
            while let Ok(order) = own.next_order().await {
                obey(&own, &mut HashMap::new(), order).unwrap();
            }
        });
        Self { monitor, worker, control, office: (office, lender) }
    }

    /// A guest's end of a new connection, and the other end.
    fn connect(&self, side: Side) -> (Rc<Line>, End) {
        let [own, other] = self.monitor.connect().unwrap();
        (Line::new(own.into_parts(), side, OWN, self.office.0.clone()).unwrap(), other)
    }

    /// A guest's end of a connection from a stranger, and the stranger's.
    async fn admit(&self) -> (Rc<Line>, tokio::net::TcpStream) {
        let ((guest, end), [socket, client]) = (self.connect(Side::Callee), sockets());
        self.worker.give(Job::Inbound(end, socket)).await;
        (guest, tokio::net::TcpStream::from_std(client).unwrap())
    }

    async fn counted(&self, is_all: impl Fn(&Counts) -> bool) -> Counts {
        eventually(|| Some(self.worker.status().counts).filter(&is_all)).await
    }
}

struct Rig([Domain; 2], Way);

impl Rig {
    async fn new(way: Way) -> Self {
        Self([Domain::new(way).await, Domain::new(way).await], way)
    }

    /// A caller and its callee.
    async fn connect(&self) -> [Rc<Line>; 2] {
        let Self([near, far], way) = self;
        let ((caller, a), (callee, b)) = (near.connect(Side::Caller), far.connect(Side::Callee));
        if *way == Way::Bridge {
            far.worker.give(Job::Bridge(b, a, near.monitor.clone())).await;
            return [caller, callee];
        }
        let [x, y] = sockets();
        for (domain, end, side, socket, [sending, receiving]) in
            [(near, a, Side::Callee, x, [1, 2]), (far, b, Side::Caller, y, [2, 1])]
        {
            let keys = (*way == Way::Sealed)
                .then_some(Keys { sending: [sending; 32], receiving: [receiving; 32] });
            domain.worker.give(Job::Tunnel { end, side, socket, peer: "peer".into(), keys }).await;
        }
        [caller, callee]
    }
}

fn sockets() -> [TcpStream; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let both =
        [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0];
    both.iter().for_each(|it| it.set_nonblocking(true).unwrap());
    both
}

pub fn test(body: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    LocalSet::new()
        .block_on(&runtime, async { timeout(Duration::from_secs(100), body).await.unwrap() });
}

pub async fn eventually<T>(look: impl Fn() -> Option<T>) -> T {
    loop {
        match look() {
            Some(found) => return found,
            None => sleep(Duration::from_millis(2)).await,
        }
    }
}

async fn send(line: &Line, (kind, bytes): &Message) -> io::Result<()> {
    let is_region = matches!(kind, Kind::Region | Kind::SharedRegion);
    let label = Label::new(*kind, bytes.len() as u32, if is_region { REGION_CHUNKS } else { 0 })?;
    let (head, mut bytes) = (Head { labels: vec![label], state: 0 }, bytes.clone());
    let fill = async |parcels: &[Parcel]| {
        Spans::from_iter(parcels[0].spans()).copy_from(&mut bytes.as_mut_slice().into());
        Ok(())
    };
    line.deliver(&head, fill).await
}

/// All that comes until the peer has finished or gone, and its state then.
async fn receive(line: &Rc<Line>) -> (Vec<Message>, u64) {
    let (mut messages, mut state) = (Vec::new(), 0);
    while state & FINISHED == 0
        && let Some(batch) = line.collect().await.unwrap()
    {
        for parcel in &batch.parcels {
            let mut bytes = vec![0; parcel.label.len as usize];
            assert!([0, REGION_CHUNKS].contains(&parcel.label.chunks));
            Spans::from(bytes.as_mut_slice()).copy_from(&mut parcel.spans().collect());
            messages.push((parcel.label.kind, bytes));
        }
        state = batch.head.state;
        line.release(batch).await;
    }
    (messages, state)
}

/// Every kind and size, in an order that `seed` decides.
fn medley(mut seed: u64) -> Vec<Message> {
    let mut draw = move |below: usize| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 33) as usize % below
    };
    let pattern = Vec::from_iter((0..251).cycle().take(4 << 20));
    let message = |_| {
        let (kind, most) = match draw(100) {
            0 => (Kind::Region, 3 << 20),
            1 => (Kind::SharedRegion, 3 << 20),
            2..30 => (Kind::Buffer, BUFFER_SIZE),
            30..50 => (Kind::Bytes, MAX_BYTES),
            _ => (Kind::Bytes, 40),
        };
        (kind, pattern[draw(251)..][..most - draw(2) * draw(most)].into())
    };
    (0..400).map(message).collect()
}

#[test]
fn messages_pass_both_ways_at_once_as_they_were_sent_and_copies_are_counted() {
    for way in WAYS {
        test(async {
            let rig = Rig::new(way).await;
            let ([caller, callee], [out, back]) = (rig.connect().await, [1, 2].map(medley));
            let talk = async |line: &Rc<Line>, messages: &[Message]| {
                let say = async {
                    for message in messages {
                        send(line, message).await.unwrap();
                    }
                    line.announce(FINISHED);
                };
                tokio::join!(say, receive(line)).1
            };
            callee.announce(ACCEPTED);
            let (heard_back, heard_out) = tokio::join!(talk(&caller, &out), talk(&callee, &back));
            assert!(
                heard_out == (out.clone(), FINISHED)
                    && heard_back == (back.clone(), ACCEPTED | FINISHED),
                "{way:?}"
            );

            let [out, back] =
                [out, back].map(|it| it.iter().map(|it| it.1.len() as u64).sum::<u64>());
            let is_all = |it: &Counts| (it.sent + it.received).max(it.copied) >= out + back;
            let counts = rig.0[1].counted(is_all).await;
            let copies = u64::from(matches!(way, Way::Sealed | Way::Bridge));
            assert_eq!(
                (counts.copied, counts.by_io_uring > 0),
                (copies * (out + back), way == Way::Uring),
                "{way:?}"
            );
            // Loopback copies all that is sent.
            rig.0[1].counted(|it| it.copied_to_send == it.sent).await;
            drop((caller, callee));
            eventually(|| {
                rig.0.iter().all(|it| it.monitor.usage() == Default::default()).then_some(())
            })
            .await;
        });
    }
}

#[test]
fn a_reader_that_stalls_holds_up_its_own_sender_alone_and_loses_nothing() {
    for way in WAYS {
        test(async {
            let (rig, message) = (Rig::new(way).await, (Kind::Buffer, vec![7; BUFFER_SIZE]));
            let ([caller, callee], [other, others_callee], mut sent) =
                (rig.connect().await, rig.connect().await, 0);
            while timeout(Duration::from_millis(300), send(&caller, &message)).await.is_ok() {
                sent += 1;
                assert!(sent < 2000, "nothing holds it back");
            }
            send(&other, &message).await.unwrap();
            other.announce(FINISHED);
            assert_eq!(receive(&others_callee).await.0.len(), 1);
            // What it has sent outlasts it.
            caller.announce(FINISHED | DEAF);
            drop(caller);
            assert!(receive(&callee).await == (vec![message; sent], FINISHED | DEAF), "{way:?}");
        });
    }
}

#[test]
fn a_reader_that_stalls_is_given_one_region_at_a_time() {
    for way in WAYS {
        test(async {
            let (rig, message) = (Rig::new(way).await, (Kind::SharedRegion, vec![7; 100]));
            let [caller, callee] = rig.connect().await;
            let say = async {
                for _ in 0..5 {
                    send(&caller, &message).await.unwrap();
                }
                caller.announce(FINISHED);
            };
            let stall = async {
                let held = || rig.0[1].monitor.usage().region_bytes;
                eventually(|| (held() > 0).then_some(())).await;
                sleep(Duration::from_millis(300)).await;
                assert_eq!(held(), 4 << 20, "{way:?}");
                receive(&callee).await.0
            };
            assert_eq!(tokio::join!(say, stall).1, vec![message.clone(); 5]);
        });
    }
}

#[test]
fn a_guest_that_dies_or_a_node_that_is_lost_is_no_end_of_the_stream() {
    for way in WAYS {
        test(async {
            let (rig, message) = (Rig::new(way).await, (Kind::Bytes, b"last".to_vec()));
            let ([caller, callee], [severed, _its_callee]) =
                (rig.connect().await, rig.connect().await);
            send(&caller, &message).await.unwrap();
            drop(caller);
            assert_eq!(receive(&callee).await, (vec![message], 0));
            if way != Way::Bridge {
                rig.0[0].worker.give(Job::Sever("another".into())).await;
                sleep(Duration::from_millis(50)).await;
                assert!(severed.gone().now_or_never().is_none());
                rig.0[0].worker.give(Job::Sever("peer".into())).await;
                assert_eq!(receive(&severed).await, (vec![], 0));
            }
        });
    }
}

#[test]
fn a_worker_that_dies_resets_its_connections_and_is_replaced() {
    test(async {
        let rig = Rig::new(Way::Uring).await;
        let lines = rig.connect().await;
        rig.0[0].counted(|it| it.connections == 1).await;
        rustix::net::shutdown(rig.0[0].control.lock().take().unwrap(), rustix::net::Shutdown::Both)
            .unwrap();
        for line in &lines {
            assert_eq!(receive(line).await.1 & FINISHED, 0);
        }
        eventually(|| (rig.0[0].worker.status().restarts == 1).then_some(())).await;
        let [caller, callee] = rig.connect().await;
        caller.announce(FINISHED);
        assert_eq!(receive(&callee).await.1, FINISHED);
    });
}

#[test]
fn a_launch_that_failed_costs_no_later_connection() {
    test(async {
        let (mut domain, has_failed) = (Domain::new(Way::Plain).await, Mutex::new(false));
        domain.worker = Supervisor::start(domain.monitor.clone(), move |control| {
            std::mem::replace(&mut *has_failed.lock(), true)
                .then_some(())
                .ok_or(io::ErrorKind::Other)?;
            std::thread::spawn(move || run(control.into(), true));
            Ok(Box::new(Thread))
        });
        eventually(|| domain.worker.status().failure).await;
        let (guest, client) = domain.admit().await;
        drop(client);
        assert_eq!(receive(&guest).await.1, FINISHED);
    });
}

#[test]
fn strangers_beyond_the_limit_are_reset_until_one_has_left() {
    test(async {
        let (domain, mut admitted) = (Domain::new(Way::Plain).await, Vec::new());
        for _ in 0..4 {
            admitted.push(domain.admit().await);
        }
        let refused = domain.admit().await.1.read(&mut [0]).await.unwrap_err();
        assert_eq!(refused.kind(), io::ErrorKind::ConnectionReset);
        let (guest, mut client) = admitted.remove(0);
        drop(guest);
        client.read(&mut [0]).await.unwrap_err();
        let (guest, client) = domain.admit().await;
        drop(client);
        assert_eq!(receive(&guest).await.1, FINISHED);
    });
}

#[test]
fn a_peer_that_sends_garbage_is_dropped_and_nothing_of_it_arrives() {
    let mut forged = vec![0; 300];
    forged[1..5].copy_from_slice(&256u32.to_le_bytes());
    for (keys, garbage) in
        [(None, vec![0xff; 300]), (Some([3; 32]), vec![0xff; 300]), (Some([3; 32]), forged)]
    {
        test(async {
            let (domain, [socket, peer]) = (Domain::new(Way::Uring).await, sockets());
            let ((guest, end), keys) =
                (domain.connect(Side::Callee), keys.map(|it| Keys { sending: it, receiving: it }));
            domain
                .worker
                .give(Job::Tunnel { end, side: Side::Caller, socket, peer: "peer".into(), keys })
                .await;
            let mut peer = tokio::net::TcpStream::from_std(peer).unwrap();
            peer.write_all(&garbage).await.unwrap();
            assert_eq!(receive(&guest).await, (vec![], 0));
            assert_eq!(peer.read(&mut [0]).await.unwrap_or(0), 0);
        });
    }
}

#[test]
fn a_strangers_bytes_pass_and_it_can_tell_a_close_from_a_death_or_a_refusal() {
    for state in [ACCEPTED | FINISHED, ACCEPTED, FINISHED] {
        let finishes = state == ACCEPTED | FINISHED;
        test(async {
            let domain = Domain::new(Way::Uring).await;
            let (guest, mut client) = domain.admit().await;
            let messages = medley(3);
            let flat =
                |messages: &[Message]| Vec::from_iter(messages.iter().map(|it| &it.1[..])).concat();
            let ask = async {
                client.write_all(&flat(&messages)).await.unwrap();
                client.shutdown().await.unwrap();
            };
            assert!(flat(&tokio::join!(ask, receive(&guest)).1.0) == flat(&messages));

            let answer = async {
                for message in &messages {
                    send(&guest, message).await.unwrap();
                }
                guest.announce(state);
                drop(guest);
            };
            let mut heard = Vec::new();
            let ((), read) = tokio::join!(answer, client.read_to_end(&mut heard));
            assert_eq!(read.map(|_| heard == flat(&messages)).ok(), finishes.then_some(true));
        });
    }
}
