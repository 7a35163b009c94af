//! Starts a batch of launches, as a CUDA graph if the same batch keeps coming, as it does in decode.
//!
//! A graph is found by all that it would replay: every kernel, grid and argument. So none can be stale.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, Hasher};
use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::sys;
use tokenmill_common::lock;

use crate::context::{Context, Function, Handle};
use crate::memory::Address;
use crate::nccl::Communicator;

/// A capture takes milliseconds, so a batch must first come this many times.
const SIGHTINGS: u8 = 3;
const MAX_SIGHTED: usize = 4096;
const MAX_GRAPHS: usize = 256;
const MIN_COMMANDS: usize = 4;

/// Compares by address.
struct Same<P>(P);

impl<P: std::ops::Deref> PartialEq for Same<P> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::addr_eq(&raw const *self.0, &raw const *other.0)
    }
}

impl<P: std::ops::Deref> Eq for Same<P> {}

impl<P: std::ops::Deref> Hash for Same<P> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (&raw const *self.0).addr().hash(hasher);
    }
}

impl<P: Clone> Clone for Same<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Command {
    Launch { function: Same<&'static Function>, grid: [u32; 3], arguments_at: usize },
    Fence,
    AllGather { communicator: Same<Arc<Communicator>>, own: Address, all: Address, bytes: usize },
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Batch {
    commands: Vec<Command>,
    arguments: Vec<u8>,
}

impl Batch {
    pub fn push_launch(&mut self, function: &'static Function, grid: [usize; 3], arguments: &[u8]) {
        let grid = grid.map(|blocks| blocks.try_into().expect("a grid fits 32 bits"));
        self.commands.push(Command::Launch { function: Same(function), grid, arguments_at: self.arguments.len() });
        self.arguments.extend_from_slice(arguments);
    }

    /// No later kernel starts before the earlier ones have ended, so it may read their results at once.
    pub fn push_fence(&mut self) {
        self.commands.push(Command::Fence);
    }

    pub fn push_all_gather(&mut self, communicator: Arc<Communicator>, own: Address, all: Address, bytes: usize) {
        self.commands.push(Command::AllGather { communicator: Same(communicator), own, all, bytes });
    }

    pub fn clear(&mut self) {
        self.commands.clear();
        self.arguments.clear();
    }

    /// NCCL needs all ranks to capture and replay together, and each rank decides that by itself.
    fn suits_a_graph(&self) -> bool {
        self.commands.len() >= MIN_COMMANDS
            && !self.commands.iter().any(|command| matches!(command, Command::AllGather { .. }))
    }

    fn run(&self, context: &Context) -> Result<()> {
        self.start(context, context.stream.0).map_err(|error| context.fail(&error))
    }

    fn start(&self, context: &Context, stream: sys::CUstream) -> Result<()> {
        let mut follows_kernel = false;
        for command in &self.commands {
            match command {
                Command::Launch { function, grid, arguments_at } => {
                    let overlaps = follows_kernel && context.architecture >= 90;
                    launch(context, stream, function.0, *grid, &self.arguments[*arguments_at..], overlaps)?;
                }
                Command::Fence => {}
                Command::AllGather { communicator, own, all, bytes } => {
                    communicator.0.all_gather(*own, *all, *bytes, stream)?;
                }
            }
            follows_kernel = matches!(command, Command::Launch { .. });
        }
        Ok(())
    }
}

/// With `overlaps`, the kernel may start before the last one ends, and waits for it in `wait_for_predecessors`.
fn launch(
    context: &Context,
    stream: sys::CUstream,
    function: &Function,
    grid: [u32; 3],
    arguments: &[u8],
    overlaps: bool,
) -> Result<()> {
    let mut attribute = sys::CUlaunchAttribute {
        id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        pad: [0; 4],
        value: sys::CUlaunchAttributeValue { pad: [0; 64] },
    };
    attribute.value.programmaticStreamSerializationAllowed = 1;
    let config = sys::CUlaunchConfig {
        gridDimX: grid[0],
        gridDimY: grid[1],
        gridDimZ: grid[2],
        blockDimX: function.threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: function.shared_bytes,
        hStream: stream,
        attrs: &raw mut attribute,
        numAttrs: overlaps.into(),
    };
    let mut parameters = [arguments[..function.argument_bytes].as_ptr().cast_mut().cast()];
    // SAFETY: the kernel has one parameter, of this size, which the driver copies.
    context
        .attempt(|| unsafe { sys::cuLaunchKernelEx(&config, function.handle.0, parameters.as_mut_ptr(), null_mut()) })
}

pub struct Graph {
    context: &'static Context,
    handle: Handle<sys::CUgraphExec_st>,
}

impl Graph {
    pub fn capture(context: &'static Context, batch: &Batch) -> Result<Self> {
        let stream = lock(&context.capture_stream);
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let (mut graph, mut handle) = (null_mut(), null_mut());
        // SAFETY: the stream is locked for the capture, and each call gets a place for its result.
        unsafe {
            context.attempt(|| sys::cuStreamBeginCapture_v2(stream.0, mode))?;
            let captured = batch.start(context, stream.0);
            context.attempt(|| sys::cuStreamEndCapture(stream.0, &mut graph))?;
            let made =
                captured.and_then(|()| context.attempt(|| sys::cuGraphInstantiateWithFlags(&mut handle, graph, 0)));
            context.call(|| sys::cuGraphDestroy(graph))?;
            made.map(|()| Self { context, handle: Handle(handle) })
        }
    }

    pub fn launch(&self) -> Result<()> {
        // SAFETY: both handles are alive.
        self.context.call(|| unsafe { sys::cuGraphLaunch(self.handle.0, self.context.stream.0) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is its own, and the driver lets a launch of it finish.
        let _ = self.context.call(|| unsafe { sys::cuGraphExecDestroy(self.handle.0) });
    }
}

pub struct Graphs {
    is_enabled: bool,
    /// With the number of its last replay.
    captured: HashMap<Batch, (Graph, u64)>,
    /// By a batch's hash.
    sightings: HashMap<u64, u8>,
    pub replays: u64,
}

impl Graphs {
    pub fn new(is_enabled: bool) -> Self {
        Self { is_enabled, captured: HashMap::new(), sightings: HashMap::new(), replays: 0 }
    }

    pub fn run(&mut self, context: &'static Context, batch: &Batch) -> Result<()> {
        if !self.is_enabled || !batch.suits_a_graph() {
            return batch.run(context);
        }
        if let Some((graph, last_replay)) = self.captured.get_mut(batch) {
            self.replays += 1;
            *last_replay = self.replays;
            return graph.launch();
        }
        batch.run(context)?;
        // The card works on the batch meanwhile.
        if self.sight(batch) == SIGHTINGS {
            self.capture(context, batch);
        }
        Ok(())
    }

    fn sight(&mut self, batch: &Batch) -> u8 {
        if self.sightings.len() == MAX_SIGHTED {
            self.sightings.clear();
        }
        let count = self.sightings.entry(self.captured.hasher().hash_one(batch)).or_default();
        *count = *count % SIGHTINGS + 1;
        *count
    }

    fn capture(&mut self, context: &'static Context, batch: &Batch) {
        if self.captured.len() >= MAX_GRAPHS {
            let oldest = self.captured.values().map(|(_, last_replay)| *last_replay).min();
            self.captured.retain(|_, (_, last_replay)| Some(*last_replay) != oldest);
        }
        match Graph::capture(context, batch) {
            Ok(graph) => {
                if self.captured.is_empty() {
                    tracing::info!("Captured a CUDA graph of {} launches.", batch.commands.len());
                }
                self.captured.insert(batch.clone(), (graph, self.replays));
            }
            Err(error) => {
                tracing::warn!("Kernels are launched one by one, since a CUDA graph cannot be captured: {error:#}.");
                self.is_enabled = false;
            }
        }
    }
}
