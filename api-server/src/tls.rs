//! The server's certificate.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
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
        let failed = |path: &Path, why: &dyn std::fmt::Display| {
            io::Error::other(format!("cannot use {} for TLS: {why}", path.display()))
        };
        let chain = CertificateDer::pem_file_iter(&self.certificate).and_then(Result::from_iter);
        let chain: Vec<_> = chain.map_err(|why| failed(&self.certificate, &why))?;
        let last =
            chain.last().ok_or_else(|| failed(&self.certificate, &"it has no certificate"))?;
        let is_root = EndEntityCert::try_from(last).is_ok_and(|it| it.issuer() == it.subject());
        let key = PrivateKeyDer::from_pem_file(&self.key).map_err(|why| failed(&self.key, &why))?;
        #[expect(deprecated, reason = "it lacks post-quantum key exchange, but builds in seconds")]
        let config =
            ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
                .with_safe_default_protocol_versions()
                .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
                .map_err(|why| failed(&self.key, &why))?;
        let path = std::path::absolute(&self.certificate)?.to_string_lossy().into_owned();
        Ok((Arc::new(config).into(), is_root.then_some(path)))
    }
}
