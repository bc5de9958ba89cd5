//! Trusts a server that shows exactly one of the certificates that the user has given.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, Error, SignatureScheme};
use webpki::{RawPublicKeyEntity, anchor_from_trusted_cert, spki_for_anchor};

/// A self-made certificate often calls itself a CA or names no host, and the usual checks refuse
/// both. The server must still prove that it has the key.
#[derive(Debug)]
pub(super) struct Pinning {
    pub pinned: Vec<CertificateDer<'static>>,
    pub usual: Arc<WebPkiServerVerifier>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl Pinning {
    /// The public key of `shown`, if it is pinned. webpki reads an X.509 v1 certificate only as
    /// an authority, so the usual check of a signature cannot get at its key.
    fn pinned_key(&self, shown: &CertificateDer<'_>) -> Option<SubjectPublicKeyInfoDer<'static>> {
        if !self.pinned.contains(shown) {
            return None;
        }
        Some(spki_for_anchor(&anchor_from_trusted_cert(shown).ok()?))
    }
}

impl ServerCertVerifier for Pinning {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.pinned.contains(shown) {
            return Ok(ServerCertVerified::assertion());
        }
        self.usual.verify_server_cert(shown, chain, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(key) = self.pinned_key(shown) else {
            return self.usual.verify_tls12_signature(message, shown, signature);
        };
        let key = RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
        // In TLS 1.2 a scheme does not fix the curve, so it may stand for several algorithms.
        let scheme = self.algorithms.mapping.iter().find(|(scheme, _)| *scheme == signature.scheme);
        for algorithm in scheme.into_iter().flat_map(|(_, algorithms)| *algorithms) {
            if key.verify_signature(*algorithm, message, signature.signature()).is_ok() {
                return Ok(HandshakeSignatureValid::assertion());
            }
        }
        Err(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(key) = self.pinned_key(shown) else {
            return self.usual.verify_tls13_signature(message, shown, signature);
        };
        verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
