//! A hostile guest kernel.

use std::collections::BTreeMap;
use std::task::{Context, Waker};

use quickmatch_abi::flow::{Flow, FlowId, MAX_DATA, Transport, WINDOW};
use tokio::task::yield_now;

use super::Gateway;
use crate::fuzz::peer::{PEER, with_peer};

/// What each end of a flow may still send, and how much the guest has been given.
struct Account {
    guests: usize,
    hosts: usize,
    given: usize,
}

/// A byte that chooses the peer's ways, and then steps of three bytes: a kind, a flow and a size.
/// Neither end passes its credit, and the guest hears only of flows that it has open.
pub fn flows(bytes: &[u8]) -> Option<()> {
    let (&ways, steps) = bytes.split_first()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        let (mut gateway, zeros) = (Gateway::new(with_peer(ways).into()), vec![0; 2 * MAX_DATA]);
        let (mut open, mut is_served) = (BTreeMap::new(), false);
        for &[kind, id, size] in steps.as_chunks().0 {
            let (id, size) = (FlowId::from(id % 8), usize::from(size).pow(2) * 2);
            let flow = match kind % 8 {
                0 => Flow::Connect(Transport::Tcp, PEER.into()),
                1 => Flow::Connect(Transport::Udp, PEER.into()),
                2 | 3 => Flow::Data(&zeros[..size]),
                4 => Flow::Credit(size as u32),
                5 => Flow::Finish,
                6 => Flow::Close(0),
                _ => Flow::Connected,
            };
            gateway.receive(id, flow).ok()?;
            note(&mut open, id, flow, true);
            yield_now().await;
            let cx = &mut Context::from_waker(Waker::noop());
            while gateway.poll_news(cx, |id, news| note(&mut open, id, news, false)).is_ready() {}
            assert!(gateway.held().map(|it| it.id).eq(open.keys().copied()));
            is_served |= open.values().any(|it| it.given > 0);
        }
        is_served.then_some(())
    })
}

fn note(open: &mut BTreeMap<FlowId, Account>, id: FlowId, flow: Flow, is_guests: bool) {
    match (flow, open.get_mut(&id), is_guests) {
        (Flow::Connect(..), None, true) => {
            open.insert(id, Account { guests: WINDOW, hosts: WINDOW, given: 0 });
        }
        (_, None, true) => {}
        (Flow::Connect(..), ..) | (_, None, false) => panic!("{flow:?} is out of turn"),
        (Flow::Close(_), ..) => _ = open.remove(&id),
        (Flow::Data(bytes), Some(it), true) => it.guests = it.guests.strict_sub(bytes.len()),
        (Flow::Data(bytes), Some(it), false) => {
            assert!((it.given..).zip(bytes).all(|(at, &byte)| at as u8 == byte));
            (it.hosts, it.given) = (it.hosts.strict_sub(bytes.len()), it.given + bytes.len());
        }
        (Flow::Credit(bytes), Some(it), _) => {
            let credit = if is_guests { &mut it.hosts } else { &mut it.guests };
            *credit += bytes as usize;
            assert!(*credit <= WINDOW);
        }
        (Flow::Connected | Flow::Finish, ..) => {}
    }
}

/// A stream that uses its credit, beside a flow that is denied.
pub fn flows_samples() -> Vec<Vec<u8>> {
    let steps = [0, 1, 0, 1, 2, 0, 2, 1, 170, 2, 1, 170, 4, 1, 10, 2, 1, 9, 5, 1, 0, 6, 1, 0];
    [10 << 2 | 3, 55 << 2].map(|ways| [&[ways], &steps[..]].concat()).into()
}
