//! TLS between nodes. Each shows the one public key that the cluster's secret yields, and proves
//! that it has the private one. So there is no certificate to issue, and none to expire.

use std::io;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// Its number is raised whenever an older node would misread a message.
const PROTOCOL: &[u8] = b"quickmatch/1";

/// What comes before an Ed25519 seed in PKCS #8 (RFC 8410).
const PKCS8: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// Accepts only the holder of this public key.
#[derive(Debug)]
struct Twin(CertificateDer<'static>, WebPkiSupportedAlgorithms);

pub fn from_secret(seed: &[u8; 32]) -> io::Result<(TlsAcceptor, TlsConnector)> {
    let make = || {
        let provider = crate::tls::provider();
        let private = PrivatePkcs8KeyDer::from([PKCS8, seed].concat());
        let private = provider.key_provider.load_private_key(private.into())?;
        let public = CertificateDer::from(
            private.public_key().ok_or(Error::NoCertificatesPresented)?.to_vec(),
        );
        let twin = Arc::new(Twin(public.clone(), provider.signature_verification_algorithms));
        let key = Arc::new(CertifiedKey::new(vec![public], private));

        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(twin.clone())
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key.clone())));
        (server.alpn_protocols, server.send_tls13_tickets) = (vec![PROTOCOL.into()], 0);
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(twin)
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key)));
        (client.alpn_protocols, client.resumption) =
            (vec![PROTOCOL.into()], Resumption::disabled());
        Ok::<_, Error>((Arc::new(server).into(), Arc::new(client).into()))
    };
    make().map_err(io::Error::other)
}

impl Twin {
    fn check(&self, shown: &CertificateDer) -> Result<(), Error> {
        (*shown == self.0).then_some(()).ok_or(CertificateError::UnknownIssuer.into())
    }
}

/// What the two traits have in common.
macro_rules! signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(CertificateError::BadSignature.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature_with_raw_key(
                message,
                &self.0.as_ref().into(),
                signature,
                &self.1,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Twin {
    signatures!();

    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(shown).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for Twin {
    signatures!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        shown: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(shown).map(|()| ClientCertVerified::assertion())
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    /// Whether the server accepts the client, and whether the client accepts the server.
    async fn meet(acceptor: &TlsAcceptor, connector: TlsConnector) -> [bool; 2] {
        let (near, far) = tokio::io::duplex(1 << 16);
        let (accepted, connected) =
            tokio::join!(acceptor.accept(far), connector.connect(Ipv4Addr::LOCALHOST.into(), near));
        [accepted.is_ok(), connected.is_ok()]
    }

    #[tokio::test]
    async fn each_end_accepts_only_the_holder_of_its_secret() {
        let [(acceptor, own), (_, other)] = [1, 2].map(|it| from_secret(&[it; 32]).unwrap());
        assert_eq!(meet(&acceptor, own.clone()).await, [true, true]);
        assert_eq!(meet(&acceptor, other.clone()).await, [false, false]);

        // An impostor has no reason to check the server, and may have learnt the public key.
        let key = |of: &TlsConnector| {
            of.config().client_auth_cert_resolver.resolve(&[], &[SignatureScheme::ED25519]).unwrap()
        };
        for shown in [&other, &own] {
            let forged = CertifiedKey::new(key(shown).cert.clone(), key(&other).key.clone());
            let mut config = ClientConfig::clone(own.config());
            config.client_auth_cert_resolver =
                Arc::new(AlwaysResolvesClientRawPublicKeys::new(forged.into()));
            assert!(!meet(&acceptor, Arc::new(config).into()).await[0]);
        }
    }
}
