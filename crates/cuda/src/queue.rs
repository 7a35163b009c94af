//! Records a back end's launches, and starts them together: one upload of their small inputs, and then the kernels.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use bytemuck::Pod;
use tokenmill_common::or_unwind;

use crate::context::{Context, Function};
use crate::graphs::{Batch, Graphs};
use crate::kernels::Kernel;
use crate::memory::{Address, Buffer, Pinned, Scratch};

/// Staging memory grows between these sizes, since a copy from memory that is not pinned makes the host wait for the card.
const MIN_STAGING_BYTES: usize = 1 << 20;
const MAX_STAGING_BYTES: usize = 16 << 20;
/// The host may be this many flushes ahead of the card without waiting.
const UPLOADS_IN_FLIGHT: usize = 4;

pub struct Queue {
    pub context: &'static Context,
    pub batch: Batch,
    pub graphs: Graphs,
    /// What the batch uses, which must not be freed before the batch is queued.
    held: Vec<Arc<dyn Any + Send + Sync>>,
    staged: Vec<u8>,
    staging: Scratch,
    staging_bytes: usize,
    /// What the batch would have staged, had there been room.
    overflow_bytes: usize,
    uploads: Vec<Pinned>,
    flushes: usize,
    /// The context has them too, but behind a lock.
    functions: HashMap<Kernel, &'static Function>,
}

impl Queue {
    pub fn new(context: &'static Context, uses_graphs: bool) -> Self {
        Self {
            context,
            batch: Batch::default(),
            graphs: Graphs::new(uses_graphs),
            held: Vec::new(),
            staged: Vec::new(),
            staging: Scratch::default(),
            staging_bytes: MIN_STAGING_BYTES,
            overflow_bytes: 0,
            uploads: Vec::new(),
            flushes: 0,
            functions: HashMap::new(),
        }
    }

    pub fn hold(&mut self, owner: Arc<dyn Any + Send + Sync>) {
        self.held.push(owner);
    }

    /// The address of a buffer that the batch uses.
    pub fn address(&mut self, buffer: &Arc<Buffer>) -> Address {
        self.hold(buffer.clone());
        or_unwind(buffer.address())
    }

    pub fn reserve(&mut self, scratch: &mut Scratch, bytes: usize) -> Address {
        self.address(scratch.reserve(self.context, bytes))
    }

    /// Gives the card some values, which last until the batch has run.
    ///
    /// Unless the staging memory has grown, the same sizes get the same addresses, so that a batch can replay its graph.
    pub fn stage<T: Pod>(&mut self, values: &[T]) -> Address {
        let at = self.staged.len().next_multiple_of(16);
        if at + size_of_val(values) > self.staging_bytes {
            self.overflow_bytes += size_of_val(values).next_multiple_of(16);
            let buffer = or_unwind(Buffer::new(self.context, size_of_val(values)));
            or_unwind(buffer.write(0, values));
            return self.address(&buffer);
        }
        let staging = or_unwind(self.staging.reserve(self.context, self.staging_bytes).address());
        self.staged.resize(at, 0);
        self.staged.extend_from_slice(bytemuck::cast_slice(values));
        staging.offset(at)
    }

    /// Stages `len` values, or returns null if there are none.
    pub fn stage_optional(&mut self, values: &[f32], len: usize) -> Address {
        if values.is_empty() {
            return Address::default();
        }
        assert_eq!(values.len(), len, "there are as many values as the kernel reads");
        self.stage(values)
    }

    /// An empty grid launches nothing.
    pub fn launch<A: Pod>(&mut self, kernel: impl Into<Kernel>, grid: [usize; 3], arguments: A) {
        if grid.contains(&0) {
            return;
        }
        let kernel = kernel.into();
        let function = *self.functions.entry(kernel).or_insert_with(|| or_unwind(self.context.function(kernel)));
        assert_eq!(function.argument_bytes, size_of::<A>(), "`{kernel}` has the arguments that this build gives it");
        self.batch.push_launch(function, grid, bytemuck::bytes_of(&arguments));
    }

    pub fn flush(&mut self) -> Result<()> {
        let started = self.upload().and_then(|()| self.graphs.run(self.context, &self.batch));
        let wanted = MAX_STAGING_BYTES.min(self.staged.len() + std::mem::take(&mut self.overflow_bytes));
        if wanted > self.staging_bytes {
            self.staging_bytes = wanted.next_power_of_two();
            self.uploads.clear();
            self.flushes = 0;
        }
        self.batch.clear();
        self.staged.clear();
        self.held.clear();
        started
    }

    fn upload(&mut self) -> Result<()> {
        let Some(staging) = self.staging.0.as_ref().filter(|_| !self.staged.is_empty()) else { return Ok(()) };
        let turn = self.flushes % UPLOADS_IN_FLIGHT;
        if turn == self.uploads.len() {
            self.uploads.push(Pinned::new(self.context, self.staging_bytes)?);
        }
        self.flushes += 1;
        self.uploads[turn].start_upload(staging.address()?, &self.staged)
    }
}
