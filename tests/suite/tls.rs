//! `rediss://` URLs, on real servers.

use std::net::TcpListener;
use std::sync::Arc;

use cached_runtime::{Breaker, Cache};
use rcgen::{BasicConstraints, CertificateParams, CertifiedKey, IsCa, Issuer, KeyPair};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::SingleCertAndKey;
use tempfile::TempDir;
use test_servers::{Cluster, Port, Redis};

use crate::deployments::assert_works;
use crate::world::{Db, patient};

/// Each holds an X.509 v1 certificate and its key. rcgen makes only v3.
const V1_EC: &str = include_str!("certificates/v1-ec.pem");
const V1_RSA: &str = include_str!("certificates/v1-rsa.pem");

/// A server's settings for a TLS port. It trusts `authority`.
fn settings(own: &CertifiedKey<KeyPair>, authority: &str, port: &Port) -> (String, TempDir) {
    settings_from_pem(&own.cert.pem(), &own.signing_key.serialize_pem(), authority, port)
}

fn settings_from_pem(cert: &str, key: &str, authority: &str, port: &Port) -> (String, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let files = [("cert", cert), ("ca-cert", authority), ("key", key)];
    let lines = files.map(|(name, pem)| {
        std::fs::write(directory.path().join(name), pem).unwrap();
        format!("tls-{name}-file {}\n", directory.path().join(name).display())
    });
    (format!("tls-port {port}\ntls-auth-clients no\n{}", lines.concat()), directory)
}

/// A server with a TLS port, its URL, and the self-signed certificate that it also trusts.
fn with_tls(clients_need_certificates: &str) -> (Redis, String, CertifiedKey<KeyPair>, Port) {
    let (port, own) = (Port::reserve(), certificate());
    let (tls, _files) = settings(&own, &own.cert.pem(), &port);
    let redis = Redis::with(&[&tls, &format!("tls-auth-clients {clients_need_certificates}")]);
    (redis, format!("rediss://127.0.0.1:{port}"), own, port)
}

fn certificate() -> CertifiedKey<KeyPair> {
    rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap()
}

/// An authority with no host's name, as `openssl req -x509` makes it, and a certificate from it.
fn issued(name: &str) -> (CertifiedKey<KeyPair>, CertifiedKey<KeyPair>) {
    let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, "authority");
    let (signing_key, issuer) = (KeyPair::generate().unwrap(), Issuer::from_params(&params, &key));
    let cert =
        CertificateParams::new([name.into()]).unwrap().signed_by(&signing_key, &issuer).unwrap();
    (
        CertifiedKey { cert: params.self_signed(&key).unwrap(), signing_key: key },
        CertifiedKey { cert, signing_key },
    )
}

#[tokio::test]
async fn tls_with_a_client_certificate() {
    let (_redis, url, own, _port) = with_tls("yes");
    let mut roots = rustls::RootCertStore::empty();
    roots.add(own.cert.der().clone()).unwrap();
    let provider = rustls::crypto::aws_lc_rs::default_provider().into();
    let config = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_client_auth_cert(
            vec![own.cert.der().clone()],
            own.signing_key.serialize_der().try_into().unwrap(),
        );
    assert_works(patient(&url).tls_config(config.unwrap())).await;
}

#[tokio::test]
async fn tls() {
    let ((redis, url, own, _port), other) = (with_tls("no"), certificate());
    assert_works(patient(&url).tls_ca(own.cert.pem())).await;
    let by_parameter = url.replace("rediss:", "redis:") + "/1?ssl=true";
    assert_works(patient(&by_parameter).tls_ca(own.cert.pem())).await;

    let error = patient(&url).tls_ca(other.cert.pem()).build().await.unwrap_err();
    assert!(error.to_string().contains("InvalidCertificate"), "{error}");
    let error = patient(&redis.url()).tls_ca(own.cert.pem()).build().await.unwrap_err();
    assert!(error.to_string().contains("rediss"), "{error}");
}

#[tokio::test]
async fn a_rediss_url_never_connects_in_plain_text() {
    let (redis, db) = (Redis::start(), Db::with_rows(2));
    let authority = certificate().cert.pem();
    let builder =
        Cache::builder().redis(redis.url().replace("redis:", "rediss:")).tls_ca(authority);
    if let Ok(cache) = builder.build().await {
        assert_eq!((db.read(&cache, 1).await, cache.stats().breaker), (Some(10), Breaker::Open));
    }
    assert_eq!(redis.calls("ping"), 0);
}

#[tokio::test]
async fn exactly_the_servers_own_certificate_can_be_trusted() {
    let ((authority, leaf), (other, _)) = (issued("elsewhere.example"), issued("127.0.0.1"));
    for (own, wrong) in [(&authority, &other), (&leaf, &authority)] {
        let port = Port::reserve();
        let (tls, _files) = settings(own, &other.cert.pem(), &port);
        let (_redis, url) = (Redis::with(&[&tls]), format!("rediss://127.0.0.1:{port}"));
        assert_works(patient(&url).tls_ca(own.cert.pem())).await;
        let error = patient(&url).tls_ca(wrong.cert.pem()).build().await.unwrap_err();
        assert!(error.to_string().contains("InvalidCertificate"), "{error}");
    }
}

#[tokio::test]
async fn the_servers_own_certificate_may_be_of_version_1() {
    for (own, other) in [(V1_EC, V1_RSA), (V1_RSA, V1_EC)] {
        for protocol in ["TLSv1.2", "TLSv1.3"] {
            let port = Port::reserve();
            let (tls, _files) = settings_from_pem(own, own, own, &port);
            let _redis = Redis::with(&[&tls, &format!("tls-protocols {protocol}")]);
            let url = format!("rediss://127.0.0.1:{port}");
            assert_works(patient(&url).tls_ca(own)).await;
            let error = patient(&url).tls_ca(other).build().await.unwrap_err();
            assert!(error.to_string().contains("InvalidCertificate"), "{error}");
        }
    }
}

/// On the curve of `V1_EC`, so that only the signature can be wrong.
fn p256_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

/// The URL of a server that shows `pem` in one handshake, and signs with another key.
fn without_the_key(pem: &str, protocol: &'static rustls::SupportedProtocolVersion) -> String {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let key = p256_key().serialize_der().try_into().unwrap();
    let key = provider.key_provider.load_private_key(key).unwrap();
    let chain = vec![CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()];
    let shown = SingleCertAndKey::from(rustls::sign::CertifiedKey::new(chain, key));
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[protocol])
        .unwrap()
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(shown));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("rediss://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut server = rustls::ServerConnection::new(config.into()).unwrap();
        server.complete_io(&mut listener.accept().unwrap().0)
    });
    url
}

#[tokio::test]
async fn a_server_must_have_the_key_of_its_own_certificate() {
    let v3 = CertificateParams::default().self_signed(&p256_key()).unwrap().pem();
    for pem in [&v3, V1_EC] {
        for protocol in [&rustls::version::TLS12, &rustls::version::TLS13] {
            let url = without_the_key(pem, protocol);
            let error = patient(&url).tls_ca(pem).build().await.unwrap_err();
            assert!(error.to_string().contains("BadSignature"), "{error}");
        }
    }
}

#[tokio::test]
async fn nodes_that_are_listed_by_ip_address_may_show_the_urls_name() {
    let ((authority, own), ports) = (issued("localhost"), [(); 3].map(|()| Port::reserve()));
    let [node, primary, watcher] =
        ports.each_ref().map(|port| settings(&own, &authority.cert.pem(), port));
    let _cluster = Cluster::with(1, &[&node.0, "tls-cluster yes", "cluster-announce-ip 127.0.0.1"]);
    let monitor = format!("sentinel monitor main 127.0.0.1 {} 1", ports[1]);
    let _group =
        [Redis::with(&[&primary.0]), Redis::with(&[&watcher.0, "tls-replication yes", &monitor])];
    let trusting = |url: String| patient(&url).tls_ca(authority.cert.pem());
    assert_works(trusting(format!("rediss://localhost:{}", ports[0]))).await;
    assert_works(trusting(format!(
        "rediss-sentinel://localhost:{}?sentinelServiceName=main",
        ports[2]
    )))
    .await;
    let error = trusting(format!("rediss://127.0.0.1:{}", ports[0])).build().await.unwrap_err();
    assert!(error.to_string().contains("NotValidForName"), "{error}");
}

#[tokio::test]
async fn ipv6_addresses() {
    let ((authority, own), [port, unused]) = (issued("::1"), [(); 2].map(|()| Port::reserve()));
    let (tls, _files) = settings(&own, &authority.cert.pem(), &port);
    let redis = Redis::with(&[&tls, "bind 127.0.0.1 ::1"]);
    assert_works(patient(&format!("rediss://[::1]:{port}")).tls_ca(authority.cert.pem())).await;
    let url = format!("redis-cluster://127.0.0.1:{unused}?node=[::1]:{}", redis.port);
    assert_works(patient(&url).namespace("listed")).await;
}
