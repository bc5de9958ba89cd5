//! TLS for `rediss://` URLs.

use fred::types::config::Config;

use crate::l2::StoreError;

/// Whom to trust.
#[derive(Clone, Default)]
pub(crate) enum Tls {
    #[default]
    SystemRoots,
    #[cfg(feature = "tls")]
    Authority(Vec<u8>),
    #[cfg(feature = "tls")]
    Custom(std::sync::Arc<rustls::ClientConfig>),
}

impl Tls {
    pub(super) fn apply(&self, config: Config, secure: bool) -> Result<Config, StoreError> {
        match (secure, self) {
            (false, Self::SystemRoots) => Ok(config),
            #[cfg(feature = "tls")]
            (false, _) => Err(StoreError::permanent(
                "TLS settings were given, but the URL does not start with `rediss`",
            )),
            #[cfg(feature = "tls")]
            (true, _) => match self.client_config() {
                Ok(tls) => Ok(Config { tls: Some(tls.into()), ..config }),
                Err(cause) => Err(StoreError::permanent(format!("TLS cannot be set up: {cause}"))),
            },
            #[cfg(not(feature = "tls"))]
            (true, _) => Err(StoreError::permanent(
                "a `rediss` URL needs the `tls` feature of cached-runtime",
            )),
        }
    }

    /// Names its crypto provider, as fred's own does not: rustls panics if a program has two.
    #[cfg(feature = "tls")]
    fn client_config(&self) -> Result<rustls::ClientConfig, Box<dyn std::error::Error>> {
        use std::sync::Arc;

        use rustls::client::WebPkiServerVerifier;
        use rustls::pki_types::CertificateDer;
        use rustls::pki_types::pem::PemObject;

        let certificates: Vec<_> = match self {
            Self::Custom(config) => return Ok((**config).clone()),
            Self::Authority(pem) => {
                CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>()?
            }
            Self::SystemRoots => rustls_native_certs::load_native_certs().certs,
        };
        let mut roots = rustls::RootCertStore::empty();
        if roots.add_parsable_certificates(certificates.iter().cloned()).0 == 0 {
            return Err("found no CA certificate; give one in PEM form to `tls_ca`".into());
        }
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let usual =
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
        let pinned = if let Self::Authority(_) = self { certificates } else { Vec::new() };
        let algorithms = provider.signature_verification_algorithms;
        let verifier = super::pinning::Pinning { pinned, usual, algorithms };
        Ok(rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth())
    }
}
