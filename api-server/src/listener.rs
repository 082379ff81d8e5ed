//! Accepting connections, and speaking HTTP on them.

mod seats;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use futures_util::{FutureExt, TryFutureExt};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use self::seats::{Debt, Seats, Sitter};
use crate::http::Vouched;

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

/// Who is at the other end of a connection.
pub enum Client {
    Direct(Arc<Sitter>),
    /// Another node, which has checked the request.
    Relayed(Vouched),
}

/// Listens with room for a burst of as many connections as may be open. A client that finds the
/// usual backlog full waits a second to try again.
pub async fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address).await?;
    rustix::net::listen(&listener, MAX_CONNECTIONS as i32)?;
    Ok(listener)
}

/// Each connection holds a copy of `stopping` while it may have a request under way.
pub async fn accept(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    router: Router,
    mut stopping: watch::Receiver<bool>,
) {
    let seats = Seats::new(MAX_CONNECTIONS);
    loop {
        let next = async { io::Result::Ok((listener.accept().await?, seats.take().await)) };
        let accepted = tokio::select! {
            next = next => next,
            _ = stopping.changed() => return,
        };
        match accepted {
            Ok(((stream, peer), seat)) => {
                _ = stream.set_nodelay(true);
                let (tls, router, stopping) = (tls.clone(), router.clone(), stopping.clone());
                let client = Client::Direct(seat.sitter.clone());
                let connection = async move {
                    let Some(tls) = tls else {
                        return serve(stream, Peer(peer), client, router, stopping).await;
                    };
                    if let Ok(Ok(stream)) = timeout(HANDSHAKE_LIMIT, tls.accept(stream)).await {
                        Box::pin(serve(stream, Peer(peer), client, router, stopping)).await;
                    }
                };
                tokio::spawn(async move {
                    tokio::select! {
                        biased;
                        () = connection => {}
                        () = seat.sitter.evicted() => {}
                    }
                    drop(seat);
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
pub async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: Peer,
    client: Client,
    router: Router,
    mut stopping: watch::Receiver<bool>,
) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: hyper::Request<Incoming>| {
        request.extensions_mut().insert(peer);
        let sitter = match &client {
            Client::Direct(sitter) => Some(sitter.clone()),
            Client::Relayed(vouched) => request.extensions_mut().insert(vouched.clone()).and(None),
        };
        let (debt, is_probe) =
            (sitter.as_ref().map(Sitter::begin), request.uri().path() == "/healthz");
        // Unlike `map_frame`, this keeps the length by which a body is refused unread.
        let request =
            request.map(|body| body.inspect_frame(move |_| debt.iter().for_each(Debt::pay)));
        router.call(request).map_ok(move |response| {
            sitter.iter().for_each(|it| it.end(response.status().is_success() && !is_probe));
            response
                .map(|body| body.inspect_frame(move |_| _ = sitter.as_deref().map(Sitter::hear)))
        })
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
        () = stopping.wait_for(|it| *it).map(drop) => {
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
