//! Accepting connections, and speaking HTTP on them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::http::Vouched;

/// Further connections wait to be accepted.
const MAX_CONNECTIONS: usize = 4096;

/// The most that a request's line and headers may take, in bytes.
const MAX_HEAD: usize = 64 * 1024;

/// How long a connection may go without sending a request's headers.
const IDLE_LIMIT: Duration = Duration::from_secs(300);

/// How long a refused upload is read and thrown away.
const LINGER: Duration = Duration::from_secs(10);

/// How long a client may take over TLS's handshake.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);

/// Where a request came from. Each has it as an extension.
#[derive(Clone, Copy)]
pub struct Peer(pub SocketAddr);

/// Each connection holds a copy of `stopping` while it may have a request under way.
pub async fn accept(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    router: Router,
    mut stopping: watch::Receiver<bool>,
) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let next = async { (room.clone().acquire_owned().await, listener.accept().await) };
        let (permit, accepted) = tokio::select! {
            next = next => next,
            _ = stopping.changed() => return,
        };
        match accepted {
            Ok((stream, peer)) => {
                _ = stream.set_nodelay(true);
                let (tls, router, stopping) = (tls.clone(), router.clone(), stopping.clone());
                tokio::spawn(async move {
                    match tls {
                        None => serve(stream, Peer(peer), None, router, stopping).await,
                        Some(tls) => {
                            if let Ok(Ok(stream)) =
                                timeout(HANDSHAKE_LIMIT, tls.accept(stream)).await
                            {
                                Box::pin(serve(stream, Peer(peer), None, router, stopping)).await;
                            }
                        }
                    }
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

/// A connection's errors are its client's, and only end it. Its sender is `vouched` for if that is
/// another node.
pub async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: Peer,
    vouched: Option<Vouched>,
    router: Router,
    mut stopping: watch::Receiver<bool>,
) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: hyper::Request<_>| {
        request.extensions_mut().insert(peer);
        vouched.clone().map(|vouched| request.extensions_mut().insert(vouched));
        router.call(request)
    });
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_LIMIT)
        .max_buf_size(MAX_HEAD)
        .serve_connection(TokioIo::new(stream), service)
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
