//! Certificates: the server's own, and those of what it calls.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;
use webpki::EndEntityCert;

/// The PEM files of a certificate, with any chain after it, and of its key.
#[derive(Clone, Debug)]
pub struct Tls {
    /// The certificate's.
    pub certificate: PathBuf,
    /// The key's.
    pub key: PathBuf,
}

impl Tls {
    /// Also gives the certificate's path, if it vouches for itself and so clients must be given it.
    pub(crate) fn load(&self) -> io::Result<(TlsAcceptor, Option<String>)> {
        let (chain, key) = self.read()?;
        let last = chain.last().and_then(|it| EndEntityCert::try_from(it).ok());
        let is_root = last.is_some_and(|it| it.issuer() == it.subject());
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(|why| failed(&self.key, why))?;
        let path = std::path::absolute(&self.certificate)?.to_string_lossy().into_owned();
        Ok((Arc::new(config).into(), is_root.then_some(path)))
    }

    fn read(&self) -> io::Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        let chain = certificates(&self.certificate)?;
        Ok((chain, PrivateKeyDer::from_pem_file(&self.key).map_err(|why| failed(&self.key, why))?))
    }
}

/// For a client that trusts the `authority` in a PEM file, or else the host's.
pub(crate) fn client(authority: Option<&Path>, identity: Option<&Tls>) -> io::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match authority {
        Some(path) => certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.map_err(io::Error::other)?.with_root_certificates(roots);
    let Some(identity) = identity else { return Ok(builder.with_no_client_auth()) };
    let (chain, key) = identity.read()?;
    builder.with_client_auth_cert(chain, key).map_err(|why| failed(&identity.key, why))
}

#[expect(deprecated, reason = "it lacks post-quantum key exchange, but builds in seconds")]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn certificates(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let chain = CertificateDer::pem_file_iter(path).and_then(Result::from_iter);
    let chain: Vec<_> = chain.map_err(|why| failed(path, why))?;
    if chain.is_empty() { Err(failed(path, "it has no certificate")) } else { Ok(chain) }
}

fn failed(path: &Path, why: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("cannot use {} for TLS: {why}", path.display()))
}
