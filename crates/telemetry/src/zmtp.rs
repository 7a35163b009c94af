//! ZeroMQ's wire protocol, ZMTP 3.0 without security, as far as a publisher and a router need it.
//!
//! libzmq needs a C++ compiler. The `zeromq` crate allocates whatever length a peer states, and queues without limit.

use std::os::unix::fs::FileTypeExt;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;
/// Peers send only subscriptions and the numbers of batches.
const MAX_FRAME_BYTES: u64 = 64 << 10;
const MAX_FRAMES: usize = 8;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Reader(Box<dyn AsyncRead + Send + Unpin>);
pub struct Writer(BufWriter<Box<dyn AsyncWrite + Send + Unpin>>);
pub type Connection = (Reader, Writer);

#[derive(Clone, Debug)]
pub enum Packet {
    Message(Vec<Bytes>),
    Command(Bytes),
}

pub enum Endpoint {
    Tcp(String, u16),
    Ipc(String),
}

pub enum Listener {
    Tcp(TcpListener),
    Ipc(UnixListener),
}

fn connection(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Connection {
    let (reader, writer) = tokio::io::split(stream);
    (Reader(Box::new(reader)), Writer(BufWriter::new(Box::new(writer))))
}

fn tcp_connection(stream: TcpStream) -> Result<Connection> {
    stream.set_nodelay(true)?;
    Ok(connection(stream))
}

impl Endpoint {
    pub fn parse(text: &str) -> Result<Self> {
        let tcp = |address: &str| {
            let (host, port) = address.rsplit_once(':')?;
            let host = if host == "*" { "0.0.0.0" } else { host.trim_matches(['[', ']']) };
            Some(Self::Tcp(host.into(), port.parse().ok()?))
        };
        let endpoint = match text.split_once("://") {
            Some(("ipc", path)) => Some(Self::Ipc(path.into())),
            Some(("tcp", address)) => tcp(address),
            _ => None,
        };
        endpoint.with_context(|| format!("{text} is no endpoint: it must be tcp://HOST:PORT or ipc://PATH"))
    }

    pub async fn connect(&self) -> Result<Connection> {
        match self {
            Self::Tcp(host, port) => tcp_connection(TcpStream::connect((host.as_str(), *port)).await?),
            Self::Ipc(path) => Ok(connection(UnixStream::connect(path).await?)),
        }
    }

    /// Also returns the endpoint as it was bound.
    pub async fn bind(&self) -> Result<(Listener, String)> {
        match self {
            Self::Tcp(host, port) => {
                let listener = TcpListener::bind((host.as_str(), *port)).await?;
                let bound = format!("tcp://{}", listener.local_addr()?);
                Ok((Listener::Tcp(listener), bound))
            }
            Self::Ipc(path) => {
                // A process that was killed leaves its socket's file.
                let is_socket = std::fs::symlink_metadata(path).is_ok_and(|about| about.file_type().is_socket());
                if is_socket && UnixStream::connect(path).await.is_err() {
                    std::fs::remove_file(path)?;
                }
                Ok((Listener::Ipc(UnixListener::bind(path)?), format!("ipc://{path}")))
            }
        }
    }
}

impl Listener {
    pub async fn accept(&self) -> Result<Connection> {
        match self {
            Self::Tcp(listener) => tcp_connection(listener.accept().await?.0),
            Self::Ipc(listener) => Ok(connection(listener.accept().await?.0)),
        }
    }
}

/// `kind` is our socket's type.
pub async fn handshake((reader, writer): &mut Connection, kind: &str) -> Result<()> {
    let mut own = [0; 64];
    own[0] = 0xFF;
    own[9..16].copy_from_slice(b"\x7F\x03\x00NULL");
    let ready = [b"\x05READY\x0BSocket-Type", &(kind.len() as u32).to_be_bytes()[..], kind.as_bytes()].concat();
    let exchange = async {
        writer.0.write_all(&own).await?;
        writer.0.flush().await?;
        let mut theirs = [0; 64];
        reader.0.read_exact(&mut theirs).await?;
        ensure!(theirs[0] == 0xFF && theirs[10] >= 3 && theirs[12..32] == own[12..32], "it is not plain ZMTP 3");
        writer.send(&Packet::Command(ready.into())).await?;
        let answer = reader.next().await?;
        ensure!(matches!(answer, Packet::Command(body) if body.starts_with(b"\x05READY")), "the peer is not ready");
        Ok(())
    };
    tokio::time::timeout(HANDSHAKE_TIMEOUT, exchange).await?
}

impl Packet {
    /// The answer, if this is a heartbeat.
    pub fn pong(&self) -> Option<Self> {
        let Self::Command(body) = self else { return None };
        let context = body.strip_prefix(b"\x04PING")?.get(2..)?;
        Some(Self::Command([b"\x04PONG", &context[..context.len().min(16)]].concat().into()))
    }
}

impl Reader {
    pub async fn next(&mut self) -> Result<Packet> {
        let mut frames = Vec::new();
        while frames.len() < MAX_FRAMES {
            let flags = self.0.read_u8().await?;
            let len = if flags & LONG == 0 { self.0.read_u8().await?.into() } else { self.0.read_u64().await? };
            ensure!(len <= MAX_FRAME_BYTES, "a frame is too long");
            let mut body = vec![0; len as usize];
            self.0.read_exact(&mut body).await?;
            if flags & COMMAND != 0 {
                return Ok(Packet::Command(body.into()));
            }
            frames.push(body.into());
            if flags & MORE == 0 {
                return Ok(Packet::Message(frames));
            }
        }
        bail!("a message has too many frames")
    }
}

impl Writer {
    pub async fn send(&mut self, packet: &Packet) -> Result<()> {
        let (frames, last_flags) = match packet {
            Packet::Message(frames) => (&frames[..], 0),
            Packet::Command(body) => (std::slice::from_ref(body), COMMAND),
        };
        for (index, frame) in frames.iter().enumerate() {
            let flags = if index + 1 < frames.len() { MORE } else { last_flags };
            let header = match u8::try_from(frame.len()) {
                Ok(len) => vec![flags, len],
                Err(_) => [&[flags | LONG], &(frame.len() as u64).to_be_bytes()[..]].concat(),
            };
            self.0.write_all(&header).await?;
            self.0.write_all(frame).await?;
        }
        Ok(self.0.flush().await?)
    }
}

#[tokio::test]
async fn frames_come_back_whole_and_a_stated_length_is_not_trusted() {
    let (near, far) = tokio::io::duplex(1 << 20);
    let ((_, mut writer), (mut reader, _)) = (connection(near), connection(far));
    let frames = [0, 255, 256].map(|len| Bytes::from(vec![7; len])).to_vec();
    writer.send(&Packet::Message(frames.clone())).await.unwrap();
    assert!(matches!(reader.next().await.unwrap(), Packet::Message(found) if found == frames));
    writer.0.write_all(&[LONG, 16, 0, 0, 0, 0, 0, 0, 0]).await.unwrap();
    writer.send(&Packet::Message(vec![Bytes::new(); MAX_FRAMES + 1])).await.unwrap();
    assert_eq!(reader.next().await.unwrap_err().to_string(), "a frame is too long");
    assert_eq!(reader.next().await.unwrap_err().to_string(), "a message has too many frames");
}
