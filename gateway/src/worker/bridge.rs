//! A connection between two domains on one node. They share no memory, so each message is copied.

use std::future::pending;
use std::io::{self, ErrorKind};
use std::rc::Rc;

use quickmatch_abi::shm::connection::DEAF;
use tokio::time::sleep;

use super::line::{Line, Parcel};
use super::{LINGER, STEP, give_way};
use crate::span::Spans;

pub async fn carry([a, b]: &[Rc<Line>; 2]) {
    let one_way = async |from: &Rc<Line>, to: &Rc<Line>| {
        // What a guest sent before it went is still to be delivered, the other way.
        if copy(from, to).await.is_err_and(|error| error.kind() == ErrorKind::BrokenPipe) {
            from.announce(DEAF);
            pending().await
        }
    };
    let out_of_time = async |line: &Line| {
        line.gone().await;
        sleep(LINGER).await;
    };
    tokio::select! {
        biased;
        () = one_way(a, b) => {}
        () = one_way(b, a) => {}
        () = out_of_time(a) => {}
        () = out_of_time(b) => {}
    }
}

async fn copy(from: &Rc<Line>, to: &Line) -> io::Result<()> {
    while let Some(batch) = from.collect().await? {
        let mut source = Spans::from_iter(batch.parcels.iter().flat_map(|it| it.spans()));
        let fill = async |parcels: &[Parcel]| {
            let mut target = Spans::from_iter(parcels.iter().flat_map(Parcel::spans));
            while !target.is_empty() {
                target.copy_at_most(STEP, &mut source);
                give_way(target.len()).await;
            }
            Ok(())
        };
        to.deliver(&batch.head, fill).await?;
        from.office.count(|it| it.copied += batch.head.bytes());
        from.release(batch).await;
    }
    Ok(())
}
