//! HTTPS.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokenmill_common::files::read_text;
use tokio_rustls::TlsAcceptor;

use super::listener::Stream;

#[derive(Clone)]
pub struct Tls(TlsAcceptor);

/// Has clients prove who they are.
pub struct ClientCertificates<'a> {
    pub authorities: &'a Path,
    /// Otherwise a client may also come with no certificate.
    pub required: bool,
}

impl Tls {
    /// From PEM files. The key and the chain may be in one.
    pub fn load(chain: &Path, key: &Path, clients: Option<ClientCertificates>) -> Result<Self> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier = match clients {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(ClientCertificates { authorities, required }) => {
                let mut roots = RootCertStore::empty();
                certificates(authorities)?.into_iter().try_for_each(|certificate| roots.add(certificate))?;
                let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
                if required { builder } else { builder.allow_unauthenticated() }.build()?
            }
        };
        let private_key = PrivateKeyDer::from_pem_slice(read_text(key)?.as_bytes())
            .with_context(|| format!("{} has no unencrypted private key in PEM form", key.display()))?;
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(certificates(chain)?, private_key)
            .with_context(|| {
                format!("{} must be an X.509 version 3 certificate for the key in {}", chain.display(), key.display())
            })?;
        Ok(Self(Arc::new(config).into()))
    }

    pub(super) async fn accept(&self, stream: Box<dyn Stream>) -> std::io::Result<Box<dyn Stream>> {
        Ok(Box::new(self.0.accept(stream).await?))
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(read_text(path)?.as_bytes()).collect();
    let found = found.with_context(|| format!("{} is not valid PEM", path.display()))?;
    ensure!(!found.is_empty(), "{} has no certificate in PEM form", path.display());
    Ok(found)
}
