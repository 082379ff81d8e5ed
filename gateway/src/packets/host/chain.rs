//! The processes of a byway's functions, each of which is started again whenever it is lost.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quickmatch_byway::layout::MAX_RECORD;
use quickmatch_protocol::Socket;
use rustix::net::{RecvFlags, recv};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, watch};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep, timeout};

use super::super::orders::{Id, Order, Post, Tally};
use super::super::terms::Terms;
use super::Path;
use super::output::Output;
use crate::{Process, watched};

/// The wait before a function is started again. It doubles each time, until a run lasts as long as
/// the longest.
const FIRST_REST: Duration = Duration::from_millis(50);
const LONGEST_REST: Duration = Duration::from_secs(5);

/// A function that has stalled may be spinning. It gives way to everything else for the first of these
/// times, and then has the second, in case it is only slow and the host is never idle.
const DEFERRAL: Duration = Duration::from_millis(100);
const REPRIEVE: Duration = Duration::from_millis(5);

/// How long a byway that is replaced or removed has for the packets that it holds.
const DRAINING: Duration = Duration::from_secs(2);

/// How much of a function's log is kept.
const MAX_LOG: usize = 4096;

/// Its output and its log are each read at about this rate at most, and with no more writes than
/// this, so that it cannot keep the server busy. Its writes then wait.
const BYTES_A_TICK: usize = 256 << 10;
const WRITES_A_TICK: usize = 128;
const TICK: Duration = Duration::from_millis(10);

/// Starts `quickmatch-gateway` in a function's jail, with these standard streams. It also gives the
/// function's program. It may block.
type Launch = dyn Fn([OwnedFd; 3]) -> io::Result<(Box<dyn Process>, OwnedFd)> + Send + Sync;

/// A network function to run.
pub struct Function {
    /// What it may do.
    pub terms: Terms,
    /// Each is `NAME=value`.
    pub environment: Vec<String>,
    /// How it is started.
    pub launch: Arc<Launch>,
}

/// How a function has done.
#[derive(Clone, Debug, Default)]
pub struct Standing {
    /// That of its process, if it has one.
    pub pid: Option<u32>,
    /// Whether that takes packets.
    pub is_ready: bool,
    /// How many have been lost.
    pub restarts: u64,
    /// Why the last was.
    pub failure: Option<String>,
    /// The end of what they have written to standard error.
    pub log: Vec<u8>,
    /// Of them all.
    pub tally: Tally,
}

/// A byway on a path. Dropping it removes that, and ends its functions.
pub struct Chain {
    id: Id,
    path: Arc<Path>,
    watch: Arc<Watch>,
    _keepers: JoinSet<()>,
}

/// Where the path's reports on a byway go.
pub struct Watch {
    pub posts: Vec<Record>,
    pub drained: Notify,
}

#[derive(Default)]
pub struct Record {
    standing: watch::Sender<Standing>,
    /// Why the path has given the function up.
    lost: watch::Sender<Option<String>>,
    is_stalled: watch::Sender<bool>,
    output: Mutex<Output>,
}

impl Chain {
    /// Starts the functions, which get no packets until [`Self::bind`].
    pub fn stage(
        path: &Arc<Path>,
        domain: &str,
        ports: &[SocketAddr],
        functions: Vec<Function>,
    ) -> Self {
        let (id, posts) = (path.new_id(), functions.iter().map(|_| Record::default()).collect());
        let (watch, mut keepers) =
            (Arc::new(Watch { posts, drained: Notify::new() }), JoinSet::new());
        path.chains.lock().insert(id, watch.clone());
        let terms = functions.iter().map(|it| it.terms.clone()).collect();
        path.order(Order::Stage(id, domain.into(), ports.into(), terms), []);
        for (at, function) in functions.into_iter().enumerate() {
            let (path, watch) = (path.clone(), watch.clone());
            keepers.spawn(async move { watch.posts[at].keep(&path, (id, at), &function).await });
        }
        Self { id, path: path.clone(), watch, _keepers: keepers }
    }

    /// Waits until each function has been ready. Or else it gives the position of one that was lost.
    pub async fn ready(&self) -> Result<(), (usize, Standing)> {
        for (at, record) in self.watch.posts.iter().enumerate() {
            let mut standing = record.standing.subscribe();
            let has_news = standing.wait_for(|it| it.is_ready || it.restarts > 0);
            let standing = tokio::select! {
                news = has_news => news.map(|it| it.clone()).unwrap_or_default(),
                () = self.path.orders.closed() => {
                    Standing { failure: Some("the packet path ended".into()), ..Standing::default() }
                }
            };
            if !standing.is_ready {
                return Err((at, standing));
            }
        }
        Ok(())
    }

    /// Gives it its ports, in place of any other byway that has them.
    pub fn bind(&self) {
        self.path.order(Order::Bind(self.id), []);
    }

    /// Takes them away now. The future lets it finish with the packets that it holds.
    pub fn retire(self) -> impl Future<Output = ()> {
        self.path.order(Order::Unbind(self.id), []);
        async move {
            _ = timeout(DRAINING, self.watch.drained.notified()).await;
            drop(self);
        }
    }

    /// That of each function.
    pub fn standings(&self) -> Vec<Standing> {
        self.watch.posts.iter().map(|it| it.standing.borrow().clone()).collect()
    }

    /// What is kept of a function's output.
    pub fn output(&self, position: usize) -> Option<Vec<u8>> {
        Some(self.watch.posts.get(position)?.output.lock().whole())
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        self.path.chains.lock().remove(&self.id);
        self.path.order(Order::Remove(self.id), []);
    }
}

impl Record {
    pub fn ready(&self) {
        self.standing.send_modify(|it| it.is_ready = true);
    }

    pub fn stall(&self, is_stalled: bool) {
        self.is_stalled.send_replace(is_stalled);
    }

    pub fn lose(&self, why: String) {
        self.lost.send_replace(Some(why));
    }

    pub fn count(&self, more: Tally) {
        self.standing.send_modify(|it| it.tally.add(more));
    }

    async fn keep(&self, path: &Path, post: Post, function: &Function) {
        let mut rest = FIRST_REST;
        loop {
            let began = Instant::now();
            let why = self.run(path, post, function).await;
            let why = why.unwrap_or_else(|error| format!("it could not be started: {error}"));
            self.standing.send_modify(|it| {
                (it.pid, it.is_ready, it.restarts, it.failure) =
                    (None, false, it.restarts + 1, Some(why));
            });
            rest = if began.elapsed() >= LONGEST_REST { FIRST_REST } else { rest };
            sleep(rest).await;
            rest = LONGEST_REST.min(2 * rest);
        }
    }

    /// Runs one process, and says why it was lost.
    async fn run(&self, path: &Path, post: Post, function: &Function) -> io::Result<String> {
        let [(bell, a), (output, b), (log, c)] =
            [Socket::pair()?, Socket::pair()?, Socket::pair()?];
        let launch = function.launch.clone();
        let (process, program) =
            spawn_blocking(move || launch([a, b, c].map(Into::into))).await??;
        bell.send(&function.environment, &[program])?;
        let (output, log) =
            (watched::watch(output, Interest::READABLE)?, watched::watch(log, Interest::READABLE)?);
        self.standing.send_modify(|it| it.pid = Some(process.pid()));
        self.lost.send_replace(None);
        self.stall(false);
        let mut lost = self.lost.subscribe();
        path.order(Order::Function(post), [bell.into()]);

        let mut is_first = true;
        let mut keep_output =
            |record: &[u8]| self.output.lock().add(record, std::mem::take(&mut is_first));
        let mut keep_log = |text: &[u8]| {
            self.standing.send_modify(|Standing { log, .. }| {
                log.extend(text);
                log.drain(..log.len().saturating_sub(MAX_LOG));
            });
        };
        let why = tokio::select! {
            why = lost.wait_for(Option::is_some) => why.ok().and_then(|it| it.clone()),
            never = restrain(&*process, self.is_stalled.subscribe()) => match never {},
            never = follow(&output, &mut keep_output) => match never {},
            never = follow(&log, &mut keep_log) => match never {},
        };
        drop(process);
        // Its last words.
        _ = (read_some(&output, &mut keep_output), read_some(&log, &mut keep_log));
        Ok(why.unwrap_or_default())
    }
}

async fn restrain(process: &dyn Process, mut is_stalled: watch::Receiver<bool>) -> Infallible {
    /// However this ends, the jail's next user must not find it deferred.
    struct Deferred<'a>(&'a dyn Process);

    impl Drop for Deferred<'_> {
        fn drop(&mut self) {
            self.0.defer(false);
        }
    }

    while is_stalled.wait_for(|&it| it).await.is_ok() {
        let deferred = Deferred(process);
        process.defer(true);
        _ = timeout(DEFERRAL, is_stalled.wait_for(|&it| !it)).await;
        drop(deferred);
        sleep(REPRIEVE).await;
    }
    pending().await
}

async fn follow(socket: &AsyncFd<Socket>, take: &mut impl FnMut(&[u8])) -> Infallible {
    while let Ok(mut ready) = socket.readable().await {
        match ready.try_io(|socket| read_some(socket, take)) {
            Ok(Ok(())) if ready.ready().is_read_closed() => break,
            Ok(Err(_)) => break,
            _ => sleep(TICK).await,
        }
    }
    pending().await
}

/// Reads one tick's worth. It fails with [`io::ErrorKind::WouldBlock`] if there was less.
fn read_some(socket: impl AsFd, take: &mut impl FnMut(&[u8])) -> io::Result<()> {
    let (mut record, mut bytes) = (vec![0; MAX_RECORD], 0);
    for _ in 0..WRITES_A_TICK {
        let (len, _) = recv(&socket, &mut record[..], RecvFlags::DONTWAIT)?;
        if len > 0 {
            take(&record[..len]);
        }
        bytes += len;
        if bytes >= BYTES_A_TICK {
            break;
        }
    }
    Ok(())
}
