//! The KV cache's events over ZeroMQ: a PUB socket, and a ROUTER socket that replays the latest batches.

use std::collections::VecDeque;
use std::os::unix::fs::FileTypeExt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::StreamExt;
use tokenmill_common::lock;
use tokenmill_engine::{CacheEvent, EngineInfo, StepStats};
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::time::timeout;
use zeromq::{PubSocket, RouterSocket, Socket, SocketEvent, SocketRecv, SocketSend, ZmqMessage};

use crate::Background;
use crate::event_format::EventFormat;

/// vLLM's port, on the address that the server itself defaults to. Events have the prompts' tokens.
const DEFAULT_ENDPOINT: &str = "tcp://127.0.0.1:5557";
const RETRY: Duration = Duration::from_millis(200);
/// For one replay, so that a reader that has stalled does not keep others waiting.
const REPLAY_TIMEOUT: Duration = Duration::from_secs(30);
const END_OF_REPLAY: u64 = u64::MAX;

#[derive(Clone, Debug)]
pub struct EventOptions {
    /// As in vLLM, it is bound if it has `*` or `::` or is `ipc://`, and otherwise connected to.
    pub endpoint: Option<String>,
    pub replay_endpoint: Option<String>,
    pub topic: String,
    /// The batches that can be replayed.
    pub buffer_steps: usize,
    /// The batches that may wait to be sent.
    pub max_queue_size: usize,
    pub has_int_hashes: bool,
}

/// Dropping it closes the sockets.
pub struct EventPublisher {
    /// For each replica.
    queues: Vec<Sender<Batch>>,
    _background: Background,
}

struct Batch {
    number: u64,
    time: SystemTime,
    events: Vec<CacheEvent>,
}

/// The latest batches, with their numbers.
type History = Arc<Mutex<VecDeque<(u64, Bytes)>>>;

/// Each engine of a process has the next port, or a path with its number.
fn offset(endpoint: &str, engine: usize) -> Result<String> {
    match endpoint.rsplit_once(':') {
        _ if engine == 0 => Ok(endpoint.into()),
        Some((host, port)) if endpoint.starts_with("tcp://") => match port.parse::<u16>().context("it has no port")? {
            0 => Ok(endpoint.into()),
            port => Ok(format!("{host}:{}", usize::from(port) + engine)),
        },
        _ => Ok(format!("{endpoint}_dp{engine}")),
    }
}

async fn bind(socket: &mut impl Socket, endpoint: &str) -> Result<String> {
    // A process that was killed leaves its socket's file.
    if let Some(path) = endpoint.strip_prefix("ipc://") {
        let is_socket = std::fs::symlink_metadata(path).is_ok_and(|about| about.file_type().is_socket());
        if is_socket && std::os::unix::net::UnixStream::connect(path).is_err() {
            std::fs::remove_file(path)?;
        }
    }
    let bound = socket.bind(&endpoint.replace("://*:", "://0.0.0.0:")).await;
    Ok(bound.with_context(|| format!("cannot listen on {endpoint}"))?.to_string())
}

fn message(address: &[Bytes], topic: &Bytes, number: u64, payload: Bytes) -> ZmqMessage {
    let own = [topic.clone(), Bytes::copy_from_slice(&number.to_be_bytes()), payload];
    [address, &own].concat().try_into().expect("it has frames")
}

impl EventPublisher {
    /// `first_engine` is the number of the first of the engine's replicas.
    pub fn start(options: &EventOptions, info: &EngineInfo, first_engine: usize) -> Result<Self> {
        let background = Background::start("kv-events")?;
        let mut queues = Vec::new();
        for rank in 0..info.replicas {
            let (queue, batches) = channel(options.max_queue_size);
            let format = EventFormat { block_size: info.block_size, rank, has_int_hashes: options.has_int_hashes };
            let opened = background.wait_for(open(options.clone(), format, first_engine + rank, batches))?;
            opened.context("cannot use --kv-events-config")?;
            queues.push(queue);
        }
        Ok(Self { queues, _background: background })
    }

    /// For the engine's thread. A batch that finds the queue full leaves a gap in the numbers, which readers notice.
    pub fn observer(&self) -> impl FnMut(&StepStats) + Send + use<> {
        let mut queues = Vec::from_iter(self.queues.iter().map(|queue| (queue.clone(), 0)));
        move |step| {
            if !step.cache_events.is_empty() {
                let (queue, number) = &mut queues[step.replica];
                let _ = queue.try_send(Batch {
                    number: *number,
                    time: SystemTime::now(),
                    events: step.cache_events.clone(),
                });
                *number += 1;
            }
        }
    }
}

async fn open(options: EventOptions, format: EventFormat, engine: usize, mut batches: Receiver<Batch>) -> Result<()> {
    let endpoint = offset(options.endpoint.as_deref().unwrap_or(DEFAULT_ENDPOINT), engine)?;
    let (topic, history) = (Bytes::from(options.topic), History::default());
    let (sockets, mut new_sockets) = channel(1);
    let mut socket = PubSocket::new();
    if options.endpoint.is_none() || ["*", "::", "ipc://"].iter().any(|mark| endpoint.contains(mark)) {
        tracing::info!("Engine {engine:03}: KV events are published on {}", bind(&mut socket, &endpoint).await?);
    } else {
        endpoint.parse::<zeromq::Endpoint>().with_context(|| format!("{endpoint} is no endpoint"))?;
        tracing::info!("Engine {engine:03}: KV events are sent to {endpoint}");
        tokio::spawn(keep_connected(endpoint, sockets));
    }
    let mut kept = 0;
    if let Some(endpoint) = &options.replay_endpoint {
        let mut socket = RouterSocket::new();
        tracing::info!(
            "Engine {engine:03}: KV events are replayed on {}",
            bind(&mut socket, &offset(endpoint, engine)?).await?
        );
        tokio::spawn(replay(socket, topic.clone(), history.clone()));
        kept = options.buffer_steps;
    }
    tokio::spawn(async move {
        while let Some(Batch { number, time, events }) = batches.recv().await {
            while let Ok(connected) = new_sockets.try_recv() {
                socket = connected;
            }
            let payload = Bytes::from(format.encode(&events, time));
            remember(&history, (number, payload.clone()), kept);
            // A publisher drops what it cannot send.
            let _ = socket.send(message(&[], &topic, number, payload)).await;
        }
    });
    Ok(())
}

fn remember(history: &History, batch: (u64, Bytes), kept: usize) {
    let mut history = lock(history);
    history.push_back(batch);
    if history.len() > kept {
        history.pop_front();
    }
}

/// Hands over a new socket whenever the subscriber has come back.
async fn keep_connected(endpoint: String, sockets: Sender<PubSocket>) {
    loop {
        let mut socket = PubSocket::new();
        let mut news = socket.monitor();
        if socket.connect(&endpoint).await.is_ok() {
            if sockets.send(socket).await.is_err() {
                return;
            }
            while news.next().await.is_some_and(|event| !matches!(event, SocketEvent::Disconnected(_))) {}
        }
        tokio::time::sleep(RETRY).await;
    }
}

/// A request is the number of the first batch that it wants.
async fn replay(mut socket: RouterSocket, topic: Bytes, history: History) {
    while let Ok(request) = socket.recv().await {
        let frames = request.into_vec();
        let [reader, _, first] = &frames[..] else { continue };
        let Ok(first) = first[..].try_into().map(u64::from_be_bytes) else { continue };
        let address = [reader.clone(), Bytes::new()];
        let wanted = |(number, payload): &(u64, Bytes)| {
            (*number >= first).then(|| message(&address, &topic, *number, payload.clone()))
        };
        let mut messages = Vec::from_iter(lock(&history).iter().filter_map(wanted));
        messages.push(message(&address, &Bytes::new(), END_OF_REPLAY, Bytes::new()));
        let send_all = async {
            for message in messages {
                socket.send(message).await?;
            }
            anyhow::Ok(())
        };
        // The reader has gone or stalled, and may ask again.
        let _ = timeout(REPLAY_TIMEOUT, send_all).await;
    }
}

#[test]
fn each_engine_has_an_endpoint_of_its_own() {
    let second =
        ["tcp://*:5557", "tcp://[::1]:9", "tcp://*:0", "ipc:///run/a:1"].map(|endpoint| offset(endpoint, 2).unwrap());
    assert_eq!(second, ["tcp://*:5559", "tcp://[::1]:11", "tcp://*:0", "ipc:///run/a:1_dp2"]);
    assert!(offset("tcp://host", 1).is_err());
}
