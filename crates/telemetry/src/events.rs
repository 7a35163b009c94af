//! The KV cache's events over ZeroMQ: a PUB socket, and a ROUTER socket that replays the latest batches.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use bytes::Bytes;
use tokenmill_common::lock;
use tokenmill_engine::{CacheEvent, EngineInfo, StepStats};
use tokio::sync::Semaphore;
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::time::timeout;

use crate::Background;
use crate::event_format::EventFormat;
use crate::zmtp::{Connection, Endpoint, Listener, Packet, handshake};

/// vLLM's port, on the address that the server itself defaults to. Events have the prompts' tokens.
const DEFAULT_ENDPOINT: &str = "tcp://127.0.0.1:5557";
const RETRY: Duration = Duration::from_millis(200);
/// For one replay, so that a reader that has stalled keeps no batches.
const REPLAY_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_PEERS: usize = 256;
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
    /// The batches that a subscriber may leave unread, past which it misses some.
    pub high_water_mark: usize,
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

/// What the sockets of one engine share.
struct Feed {
    options: EventOptions,
    subscribers: Mutex<Vec<Subscriber>>,
    /// The latest batches, with their numbers.
    history: Mutex<VecDeque<(u64, Bytes)>>,
}

struct Subscriber {
    wants_topic: Arc<AtomicBool>,
    queue: Sender<Packet>,
}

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

async fn bind(endpoint: &str) -> Result<(Listener, String)> {
    Endpoint::parse(endpoint)?.bind().await.with_context(|| format!("cannot listen on {endpoint}"))
}

fn message(envelope: &[Bytes], topic: &str, number: u64, payload: Bytes) -> Packet {
    let own = [Bytes::copy_from_slice(topic.as_bytes()), Bytes::copy_from_slice(&number.to_be_bytes()), payload];
    Packet::Message([envelope, &own].concat())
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
    let feed = Arc::new(Feed { options, subscribers: Mutex::default(), history: Mutex::default() });
    if feed.options.endpoint.is_none() || ["*", "::", "ipc://"].iter().any(|mark| endpoint.contains(mark)) {
        let (listener, bound) = bind(&endpoint).await?;
        tracing::info!("Engine {engine:03}: KV events are published on {bound}");
        tokio::spawn(accept(listener, feed.clone(), Feed::serve_subscriber));
    } else {
        tokio::spawn(keep_connected(Endpoint::parse(&endpoint)?, feed.clone()));
        tracing::info!("Engine {engine:03}: KV events are sent to {endpoint}");
    }
    if let Some(endpoint) = &feed.options.replay_endpoint {
        let (listener, bound) = bind(&offset(endpoint, engine)?).await?;
        tracing::info!("Engine {engine:03}: KV events are replayed on {bound}");
        tokio::spawn(accept(listener, feed.clone(), Feed::serve_replays));
    }
    tokio::spawn(async move {
        while let Some(Batch { number, time, events }) = batches.recv().await {
            feed.publish(number, format.encode(&events, time).into());
        }
    });
    Ok(())
}

async fn accept<Served>(listener: Listener, feed: Arc<Feed>, serve: fn(Arc<Feed>, Connection) -> Served)
where
    Served: Future<Output = Result<()>> + Send + 'static,
{
    let places = Arc::new(Semaphore::new(MAX_PEERS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok(connection) = listener.accept().await else {
            tokio::time::sleep(RETRY).await;
            continue;
        };
        let served = serve(feed.clone(), connection);
        tokio::spawn(async move { drop((served.await, place)) });
    }
}

async fn keep_connected(endpoint: Endpoint, feed: Arc<Feed>) {
    loop {
        if let Ok(connection) = endpoint.connect().await {
            // However it ends, the subscriber may come back.
            let _ = feed.clone().serve_subscriber(connection).await;
        }
        tokio::time::sleep(RETRY).await;
    }
}

impl Feed {
    fn publish(&self, number: u64, payload: Bytes) {
        if self.options.replay_endpoint.is_some() {
            let mut history = lock(&self.history);
            history.push_back((number, payload.clone()));
            if history.len() > self.options.buffer_steps {
                history.pop_front();
            }
        }
        let message = message(&[], &self.options.topic, number, payload);
        for subscriber in lock(&self.subscribers).iter().filter(|subscriber| subscriber.wants_topic.load(Relaxed)) {
            // A publisher drops what it cannot send.
            let _ = subscriber.queue.try_send(message.clone());
        }
    }

    async fn serve_subscriber(self: Arc<Self>, mut connection: Connection) -> Result<()> {
        handshake(&mut connection, "PUB").await?;
        let (mut reader, mut writer) = connection;
        let (queue, mut unsent) = channel(self.options.high_water_mark);
        let wants_topic = Arc::new(AtomicBool::new(false));
        lock(&self.subscribers).retain(|subscriber| !subscriber.queue.is_closed());
        lock(&self.subscribers).push(Subscriber { wants_topic: wants_topic.clone(), queue: queue.clone() });
        let reading = async {
            let mut subscriptions = 0_usize;
            loop {
                let packet = reader.next().await?;
                if let Some(pong) = packet.pong() {
                    let _ = queue.try_send(pong);
                } else if let Packet::Message(frames) = packet
                    && let Some((&subscribes, prefix)) = frames[0].split_first()
                    && self.options.topic.as_bytes().starts_with(prefix)
                {
                    subscriptions = subscriptions.saturating_add_signed(if subscribes == 1 { 1 } else { -1 });
                    wants_topic.store(subscriptions > 0, Relaxed);
                }
            }
        };
        let writing = async {
            while let Some(packet) = unsent.recv().await {
                writer.send(&packet).await?;
            }
            Ok(())
        };
        tokio::select! {
            ended = reading => ended,
            ended = writing => ended,
        }
    }

    /// A request is the number of the first batch that it wants.
    async fn serve_replays(self: Arc<Self>, mut connection: Connection) -> Result<()> {
        handshake(&mut connection, "ROUTER").await?;
        let (mut reader, mut writer) = connection;
        loop {
            let packet = reader.next().await?;
            let mut answers = Vec::from_iter(packet.pong());
            if let Packet::Message(frames) = packet
                && let [_, first] = &frames[..]
                && let Ok(first) = first[..].try_into().map(u64::from_be_bytes)
            {
                let envelope = [Bytes::new()];
                let wanted = |(number, payload): &(u64, Bytes)| {
                    (*number >= first).then(|| message(&envelope, &self.options.topic, *number, payload.clone()))
                };
                answers.extend(lock(&self.history).iter().filter_map(wanted));
                answers.push(message(&envelope, "", END_OF_REPLAY, Bytes::new()));
            }
            let send_all = async {
                for answer in &answers {
                    writer.send(answer).await?;
                }
                anyhow::Ok(())
            };
            timeout(REPLAY_TIMEOUT, send_all).await??;
        }
    }
}

#[test]
fn each_engine_has_an_endpoint_of_its_own() {
    let second =
        ["tcp://*:5557", "tcp://[::1]:9", "tcp://*:0", "ipc:///run/a:1"].map(|endpoint| offset(endpoint, 2).unwrap());
    assert_eq!(second, ["tcp://*:5559", "tcp://[::1]:11", "tcp://*:0", "ipc:///run/a:1_dp2"]);
    assert!(offset("tcp://host", 1).is_err());
}
