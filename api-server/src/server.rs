//! A server: its threads, and its start and end.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use quickmatch_image::RuntimeStore;
use quickmatch_snapshotd::Store;
use tokio::runtime::{self, Runtime};
use tokio::sync::watch;

use crate::backend::Backend;
use crate::config::Config;
use crate::data_dir::{Access, DataDir};
use crate::links::Links;
use crate::listener::{accept, bind};
use crate::node::Node;
use crate::packets::Packets;
use crate::tls::Tls;

/// How long other requests have to finish, and replies to be read, once no call is running.
const GRACE: Duration = Duration::from_secs(5);

/// How often a server that is stopping looks at what is left.
const TICK: Duration = Duration::from_millis(2);

/// A server that answers on threads of its own until it is dropped.
///
/// Starting and dropping one both block, so do neither in asynchronous code.
pub struct Server {
    running: Option<(Runtime, Arc<Node>)>,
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
        let Config { listen, data_dir, ca_certificates, templates, .. } = &config;
        let (tls, ca_bundle) = config.tls.as_ref().map(Tls::load).transpose()?.unzip();
        let in_data_dir = || context(format!("cannot use {}", data_dir.display()));
        let mut data = DataDir::lock(data_dir).map_err(in_data_dir())?;
        let runtimes = RuntimeStore::new(data.join("runtimes")).with_certificates(ca_certificates);
        let runtimes = runtimes.map_err(io::Error::other)?;
        let store = Arc::new(Store::open(&data.join("templates"), templates)?);
        let shared_at = store.shared_at();

        // A request is one task from its first byte to its last, and Tokio wakes no second thread
        // for one task. So a lone call costs what it would on one thread, and a burst has them all.
        let runtime = runtime::Builder::new_multi_thread().enable_all().build()?;
        let listener = runtime.block_on(bind(*listen));
        let listener = listener.map_err(context(format!("cannot listen on {listen}")))?;
        let (address, scheme) =
            (reachable(listener.local_addr()?), if tls.is_some() { "https" } else { "http" });
        let endpoint = config.endpoint.clone().unwrap_or_else(|| format!("{scheme}://{address}"));
        let links = Links::new(endpoint.clone(), config.url_domain.clone())?;
        let node = runtime.block_on(async {
            let backend = backend(store.clone())?;
            let interface = config.packets.as_ref().map_or("", |it| &it.interface);
            let on_interface = || context(format!("cannot run a packet path on {interface}"));
            let open = |it| Packets::open(it, backend.clone().and_then(Backend::microvms));
            let packets = config.packets.as_ref().map(open).transpose().map_err(on_interface())?;
            let node = Node::open(&data, &config, links, runtimes, store, backend, packets).await;
            let node = node.map_err(in_data_dir())?;
            Packets::keep(&node).await.map_err(on_interface()).and(Ok(node))
        })?;

        let (router, (stop, stopping)) = (crate::http::router(node.clone()), watch::channel(false));
        if let Some(cluster) = &node.cluster {
            let joined = runtime.block_on(cluster.join(&node, router.clone(), &stop));
            joined.map_err(context("cannot join the cluster".into()))?;
        }

        let key =
            node.tenants.operators_key().ok_or(io::Error::other("the operator has no key"))?;
        let access = Access::new(endpoint, ca_bundle.flatten(), key);
        data.announce(&access).map_err(in_data_dir())?;
        runtime.spawn(accept(listener, tls, router, stopping));
        Ok(Self { running: Some((runtime, node)), stop, address, shared_at, access, _data: data })
    }

    /// Where clients on this host can connect.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where peers can, if it shares its templates.
    pub fn shared_at(&self) -> Option<SocketAddr> {
        self.shared_at
    }

    /// The server's URL, and the operator's credentials as they were when it started.
    pub fn access(&self) -> &Access {
        &self.access
    }

    /// Stops as dropping it does, but waits for the calls that are running for as long as `is_patient`.
    pub fn drain(mut self, is_patient: impl FnMut() -> bool) {
        self.stop(is_patient);
    }

    fn stop(&mut self, mut is_patient: impl FnMut() -> bool) {
        let Some((runtime, node)) = self.running.take() else { return };
        node.events.hold();
        self.stop.send_replace(true);
        let (mut deadline, mut waits) = (Instant::now() + GRACE, true);
        while Instant::now() < deadline {
            // A call may have no connection here: its caller may be a function, or on another node.
            if node.has_calls() {
                waits = waits && is_patient();
                deadline = if waits { Instant::now() + GRACE } else { deadline };
            } else if self.stop.is_closed() && node.events.is_at_rest() {
                break;
            }
            std::thread::sleep(TICK);
        }
        node.flush_logs();
        drop(node);
        // Tasks own the node, so this drops every instance, and then the backend.
        runtime.shutdown_timeout(GRACE);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop(|| false);
    }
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
