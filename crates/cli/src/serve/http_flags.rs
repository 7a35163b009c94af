//! Where the server listens, and whom it answers.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ArgAction::Set;
use tokenmill_library::{environment, values};
use tokenmill_server::{Address, ClientCertificates, Cors, HttpOptions, Tls};

/// Longer than clients and load balancers keep a connection, so that they are the ones to close it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);

#[derive(clap::Args)]
#[command(next_help_heading = "HTTP")]
pub struct HttpFlags {
    /// 0.0.0.0 lets other machines in
    #[arg(long, env = "TOKENMILL_HOST", default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value = "8000")]
    port: u16,
    /// Listen on a Unix socket instead
    #[arg(long, value_name = "PATH", value_parser = tokenmill_library::values::local_path())]
    uds: Option<PathBuf>,
    /// Keys that clients must send [env: VLLM_API_KEY]
    #[arg(long, num_args = 1.., action = Set, value_name = "KEY")]
    api_key: Vec<String>,
    /// A PEM certificate chain, for HTTPS
    #[arg(long, value_name = "FILE", value_parser = tokenmill_library::values::local_path())]
    ssl_certfile: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "ssl_certfile", value_parser = tokenmill_library::values::local_path())]
    ssl_keyfile: Option<PathBuf>,
    /// Authorities for clients' certificates
    #[arg(long, value_name = "FILE", requires = "ssl_certfile", value_parser = tokenmill_library::values::local_path())]
    ssl_ca_certs: Option<PathBuf>,
    /// Clients' certificates: 0 ignored, 1 optional, 2 required
    #[arg(long, default_value = "0", value_parser = 0..=2, value_name = "N")]
    ssl_cert_reqs: i64,
    /// The prefix under which a proxy shows this server
    #[arg(long, value_name = "PATH")]
    root_path: Option<String>,
    /// Names under which a proxy forwards to this server, or * [default: this machine's, if it has no key]
    #[arg(long, num_args = 1.., action = Set, value_name = "LIST")]
    allowed_hosts: Vec<String>,
    /// Web origins that may call, or * [default: none]
    #[arg(long, num_args = 1.., action = Set, value_name = "LIST")]
    allowed_origins: Vec<String>,
    /// Methods that those may use
    #[arg(long, num_args = 1.., action = Set, default_value = "*", value_name = "LIST")]
    allowed_methods: Vec<String>,
    /// Headers that those may send
    #[arg(long, num_args = 1.., action = Set, default_value = "*", value_name = "LIST")]
    allowed_headers: Vec<String>,
    /// Let those send cookies
    #[arg(long)]
    allow_credentials: bool,
    /// Put X-Request-Id on responses
    #[arg(long)]
    enable_request_id_headers: bool,
    /// Tokens and logprobs in a reply that is not streamed [default: 16777216, or more with --max-logprobs]
    #[arg(long, value_name = "N")]
    max_reply_tokens: Option<usize>,
    /// Further connections get 503
    #[arg(long, default_value = "16384", value_name = "N")]
    max_connections: std::num::NonZeroUsize,
    /// How long running requests get after SIGTERM
    #[arg(long, default_value = "30", value_parser = values::seconds, value_name = "SECONDS")]
    shutdown_timeout: Duration,
    /// Output that clients who lag may leave unread
    #[arg(long, default_value = "512M", value_parser = values::size, value_name = "SIZE")]
    max_unread_bytes: usize,
    /// Log no line for each HTTP request
    #[arg(long, help_heading = "Logs")]
    disable_uvicorn_access_log: bool,
    #[arg(long, hide = true)]
    disable_fastapi_docs: bool,
    /// Or none for these, such as /health,/metrics
    #[arg(long, value_delimiter = ',', action = Set, value_name = "PATHS", help_heading = "Logs")]
    disable_access_log_for_endpoints: Vec<String>,
}

fn key_from_environment() -> Result<Option<String>> {
    const NAME: &str = "VLLM_API_KEY";
    let key = environment::read(NAME, |key| Ok(key.to_owned()))?;
    ensure!(key.is_some() || std::env::var_os(NAME).is_none(), "{NAME} is empty; unset it to serve with no key");
    Ok(key)
}

impl HttpFlags {
    pub fn address(&self) -> Address {
        self.uds.clone().map_or_else(|| Address::Tcp { host: self.host.clone(), port: self.port }, Address::Unix)
    }

    fn tls(&self) -> Result<Option<Tls>> {
        let checks_clients = self.ssl_cert_reqs > 0;
        ensure!(!checks_clients || self.ssl_ca_certs.is_some(), "--ssl-cert-reqs needs --ssl-ca-certs");
        let authorities = self.ssl_ca_certs.as_deref().filter(|_| checks_clients);
        let clients =
            authorities.map(|authorities| ClientCertificates { authorities, required: self.ssl_cert_reqs == 2 });
        self.ssl_certfile
            .as_ref()
            .map(|chain| Tls::load(chain, self.ssl_keyfile.as_ref().unwrap_or(chain), clients))
            .transpose()
    }

    pub fn options(&self) -> Result<HttpOptions> {
        // An unset shell variable must not leave a server open that was meant to be guarded.
        ensure!(self.api_key.iter().all(|key| !key.trim().is_empty()), "--api-key is empty");
        let from_environment = if self.api_key.is_empty() { key_from_environment()? } else { None };
        let idle_timeout = environment::read("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", values::seconds)?;
        Ok(HttpOptions {
            tls: self.tls()?,
            api_keys: self.api_key.iter().map(|key| key.trim().to_owned()).chain(from_environment).collect(),
            cors: Cors {
                // Browsers send an origin in lower case, and with no slash at its end.
                origins: values::words(&self.allowed_origins)
                    .iter()
                    .map(|origin| origin.trim_end_matches('/').to_lowercase())
                    .collect(),
                methods: values::words(&self.allowed_methods),
                headers: values::words(&self.allowed_headers),
                credentials: self.allow_credentials,
            },
            allowed_hosts: values::words(&self.allowed_hosts),
            root_path: self.root_path.clone().unwrap_or_default(),
            request_id_headers: self.enable_request_id_headers,
            hides_docs: self.disable_fastapi_docs,
            access_log: !self.disable_uvicorn_access_log,
            unlogged_paths: self.disable_access_log_for_endpoints.clone(),
            idle_timeout: idle_timeout.map_or(IDLE_TIMEOUT, |timeout| timeout.max(Duration::from_secs(1))),
            shutdown_timeout: self.shutdown_timeout,
            max_connections: self.max_connections.get(),
            max_unread_bytes: self.max_unread_bytes,
            max_reply_tokens: self.max_reply_tokens,
        })
    }
}
