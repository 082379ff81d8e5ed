//! Reaching a server over TLS.
//!
//! A thread of its own encrypts each connection, and the caller is given a plain socket. So the
//! code that sends files, or reads and writes at once, is the same with and without TLS.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::io::AsyncWriteExt;
use tokio_rustls::TlsConnector;
use ureq::http::Uri;
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport,
};

use super::CONNECT_LIMIT;

/// Whom to trust.
#[derive(Clone, Debug)]
pub struct Tls(Arc<ClientConfig>);

/// Also accepts a certificate that is itself in the bundle. WebPKI refuses the self-signed ones
/// that OpenSSL makes by default, which AWS's clients accept.
#[derive(Debug)]
struct Verifier {
    pinned: Vec<CertificateDer<'static>>,
    usual: Arc<WebPkiServerVerifier>,
}

/// One of ureq's connections.
#[derive(Debug)]
pub struct Link(UnixStream, LazyBuffers);

impl Tls {
    /// Trusts the PEM file `bundle`, or else the host's authorities.
    pub fn new(bundle: Option<&str>) -> Result<Self> {
        let read = |path| {
            let all = CertificateDer::pem_file_iter(path).and_then(Result::<Vec<_>, _>::from_iter);
            all.with_context(|| format!("cannot read the certificates in {path}"))
        };
        let (pinned, mut roots) = (bundle.map(read).transpose()?, RootCertStore::empty());
        roots.add_parsable_certificates(
            pinned.clone().unwrap_or_else(|| rustls_native_certs::load_native_certs().certs),
        );
        #[expect(deprecated, reason = "it lacks post-quantum key exchange, but builds in seconds")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let usual =
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build();
        let usual = usual.context("there is no certificate to trust; set AWS_CA_BUNDLE")?;
        let verifier = Arc::new(Verifier { pinned: pinned.unwrap_or_default(), usual });
        let builder =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        Ok(Self(
            builder
                .dangerous()
                .with_custom_certificate_verifier(verifier)
                .with_no_client_auth()
                .into(),
        ))
    }

    pub fn open(&self, uri: &Uri) -> io::Result<UnixStream> {
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let handshake = async {
            let stream =
                tokio::net::TcpStream::connect((host, uri.port_u16().unwrap_or(443))).await?;
            stream.set_nodelay(true)?;
            TlsConnector::from(self.0.clone()).connect(name, stream).await
        };
        let secure =
            runtime.block_on(async { tokio::time::timeout(CONNECT_LIMIT, handshake).await })??;
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let relay = async move {
            let (mut down, mut up) = tokio::io::split(secure);
            let (mut from, mut to) = tokio::net::UnixStream::from_std(ours)?.into_split();
            // A refusal may come although the rest of the request cannot be sent.
            tokio::spawn(async move {
                tokio::io::copy(&mut from, &mut up).await.and(up.shutdown().await)
            });
            tokio::io::copy(&mut down, &mut to).await
        };
        std::thread::Builder::new().spawn(move || runtime.block_on(relay)).and(Ok(theirs))
    }
}

impl Connector for Tls {
    type Out = Link;

    fn connect(
        &self,
        details: &ConnectionDetails,
        _: Option<()>,
    ) -> Result<Option<Link>, ureq::Error> {
        let buffers = LazyBuffers::new(
            details.config.input_buffer_size(),
            details.config.output_buffer_size(),
        );
        Ok(Some(Link(self.open(details.uri)?, buffers)))
    }
}

impl Transport for Link {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.1
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), ureq::Error> {
        self.0.set_write_timeout(timeout.not_zero().map(|it| *it))?;
        Ok(self.0.write_all(&self.1.output()[..amount])?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, ureq::Error> {
        self.0.set_read_timeout(timeout.not_zero().map(|it| *it))?;
        let amount = self.0.read(self.1.input_append_buf())?;
        self.1.input_appended(amount);
        Ok(amount > 0)
    }

    fn is_open(&mut self) -> bool {
        let flags = rustix::net::RecvFlags::PEEK | rustix::net::RecvFlags::DONTWAIT;
        matches!(rustix::net::recv(&self.0, &mut [0; 1], flags), Err(rustix::io::Errno::AGAIN))
    }

    fn is_tls(&self) -> bool {
        true
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.pinned.contains(own) {
            return Ok(ServerCertVerified::assertion());
        }
        self.usual.verify_server_cert(own, chain, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls12_signature(message, own, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls13_signature(message, own, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
