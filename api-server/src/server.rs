//! A server: its threads, its socket and its connections.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use quickmatch_image::RuntimeStore;
use quickmatch_snapshotd::{Settings, Store};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{self, Runtime};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use crate::backend::Backend;
use crate::data_dir::{Access, DataDir};
use crate::instances::Instances;
use crate::node::Node;

/// Further connections wait to be accepted.
const MAX_CONNECTIONS: usize = 4096;

/// The most that a request's line and headers may take, in bytes.
const MAX_HEAD: usize = 64 * 1024;

/// How long a connection may go without sending a request's headers.
const IDLE_LIMIT: Duration = Duration::from_secs(300);

/// How long a refused upload is read and thrown away.
const LINGER: Duration = Duration::from_secs(10);

/// How long requests have to finish when the server stops.
const GRACE: Duration = Duration::from_secs(5);

/// An operator's choices.
#[derive(Clone, Debug)]
pub struct Config {
    /// Where to listen. Port 0 takes any that is free.
    pub listen: SocketAddr,
    /// Where functions and credentials are kept.
    pub data_dir: PathBuf,
    /// How long an idle instance is kept.
    pub keep_alive: Duration,
    /// The most instances at once, of all functions together.
    pub max_instances: usize,
    /// PEM files of the authorities that functions trust, beside the usual ones.
    pub ca_certificates: Vec<PathBuf>,
    /// Where templates are kept beside the data folder, and who else may have them.
    pub templates: Settings,
}

impl Config {
    /// The default of [`Self::listen`].
    pub const LISTEN: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 9000);
    /// The default of [`Self::keep_alive`].
    pub const KEEP_ALIVE: Duration = Duration::from_secs(300);
    /// The default of [`Self::max_instances`]. It is Lambda's.
    pub const MAX_INSTANCES: usize = 1000;

    /// The defaults.
    pub fn new(data_dir: impl Into<PathBuf>) -> Self {
        Self {
            listen: Self::LISTEN,
            data_dir: data_dir.into(),
            keep_alive: Self::KEEP_ALIVE,
            max_instances: Self::MAX_INSTANCES,
            ca_certificates: Vec::new(),
            templates: Settings::default(),
        }
    }
}

/// A server that answers on threads of its own until it is dropped.
///
/// Starting and dropping one both block, so do neither in asynchronous code.
pub struct Server {
    runtime: Option<Runtime>,
    /// Every connection holds a receiver.
    stop: watch::Sender<bool>,
    address: SocketAddr,
    shared_at: Option<SocketAddr>,
    access: Access,
    _data: DataDir,
}

impl Server {
    /// Starts a server. `backend` is called inside its Tokio runtime.
    pub fn start(
        config: Config,
        backend: impl FnOnce(Arc<Store>) -> io::Result<Arc<dyn Backend>>,
    ) -> io::Result<Self> {
        crate::channel::tsc_khz();
        Self::launch(config, |store| backend(store).map(Some))
    }

    /// Starts one that only keeps templates, and so needs no KVM.
    pub fn start_snapshotd(config: Config) -> io::Result<Self> {
        Self::launch(config, |_| Ok(None))
    }

    fn launch(
        config: Config,
        backend: impl FnOnce(Arc<Store>) -> io::Result<Option<Arc<dyn Backend>>>,
    ) -> io::Result<Self> {
        let Config { listen, data_dir, keep_alive, max_instances, ca_certificates, templates } =
            config;
        let in_data_dir = || context(format!("cannot use {}", data_dir.display()));
        let mut data = DataDir::lock(&data_dir).map_err(in_data_dir())?;
        let runtimes = RuntimeStore::new(data.join("runtimes")).with_certificates(&ca_certificates);
        let runtimes = runtimes.map_err(io::Error::other)?;
        let store = Arc::new(Store::open(&data.join("templates"), &templates)?);
        let shared_at = store.shared_at();

        // A request is one task from its first byte to its last, and Tokio wakes no second thread
        // for one task. So a lone call costs what it would on one thread, and a burst has them all.
        let runtime = runtime::Builder::new_multi_thread().enable_all().build()?;
        let (listener, node) = runtime.block_on(async {
            let listener = TcpListener::bind(listen).await;
            let listener = listener.map_err(context(format!("cannot listen on {listen}")))?;
            let instances = Instances::new(max_instances, keep_alive);
            let backend = backend(store.clone())?;
            let node = Node::open(&data, instances, runtimes, store, backend)
                .await
                .map_err(in_data_dir())?;
            io::Result::Ok((listener, Arc::new(node)))
        })?;

        let address = reachable(listener.local_addr()?);
        let access = Access::new(format!("http://{address}"), &node.account);
        data.announce(&access.endpoint).map_err(in_data_dir())?;
        let (stop, stopping) = watch::channel(false);
        runtime.spawn(accept(listener, crate::http::router(node), stopping));
        Ok(Self { runtime: Some(runtime), stop, address, shared_at, access, _data: data })
    }

    /// Where clients on this host can connect.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where peers can, if it shares its templates.
    pub fn shared_at(&self) -> Option<SocketAddr> {
        self.shared_at
    }

    /// The server's URL and credentials.
    pub fn access(&self) -> &Access {
        &self.access
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let Some(runtime) = self.runtime.take() else { return };
        self.stop.send_replace(true);
        runtime.block_on(async { _ = timeout(GRACE, self.stop.closed()).await });
        // Tasks own the node, so this drops every instance, and then the backend.
        runtime.shutdown_timeout(GRACE);
    }
}

async fn accept(listener: TcpListener, router: Router, mut stopping: watch::Receiver<bool>) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let next = async { (room.clone().acquire_owned().await, listener.accept().await) };
        let (permit, accepted) = tokio::select! {
            next = next => next,
            _ = stopping.changed() => return,
        };
        match accepted {
            Ok((stream, _)) => {
                let connection = serve(stream, router.clone(), stopping.clone());
                tokio::spawn(async move {
                    connection.await;
                    drop(permit);
                });
            }
            Err(error) => {
                // Out of descriptors, most likely. Trying again at once would only spin.
                tracing::warn!("Could not accept a connection: {error}");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

/// A connection's errors are its client's, and only end it.
async fn serve(stream: TcpStream, router: Router, mut stopping: watch::Receiver<bool>) {
    _ = stream.set_nodelay(true);
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_LIMIT)
        .max_buf_size(MAX_HEAD)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router))
        .with_upgrades();
    tokio::select! {
        biased;
        _ = &mut connection => {}
        _ = stopping.changed() => {
            std::pin::Pin::new(&mut connection).graceful_shutdown();
            _ = connection.await;
            return;
        }
    }
    drop(stopping);
    // An upgraded connection is now its route's.
    let Some(mut stream) = connection.into_parts().map(|it| it.io.into_inner()) else { return };
    // Clients send a whole request before they read. Closing on one that is still sending would
    // show it a reset, which it retries, and not our refusal.
    _ = stream.shutdown().await;
    _ = timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
}

/// A wildcard address is one to listen on, not to connect to.
fn reachable(mut address: SocketAddr) -> SocketAddr {
    match address {
        _ if !address.ip().is_unspecified() => {}
        SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
    }
    address
}

fn context(what: String) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{what}: {error}"))
}
