//! The few things that are asked of CubeCL's run times.
//!
//! They are asked of its servers directly. Its client has a thread that polls while idle, and swallows failures.

use std::marker::PhantomData;

use anyhow::Result;
use cubecl::bytes::Bytes;
use cubecl::future::{DynFut, block_on};
use cubecl::ir::{AddressType, DeviceProperties, StorageType};
use cubecl::prelude::*;
use cubecl::server::{ComputeServer, CopyDescriptor, Handle, KernelArguments, ServerError};
use cubecl::stream_id::StreamId;
use cubecl::{InfoBuilder, MemoryAllocationMode};

use crate::kernels::{Kernel, THREADS};

/// All work goes in one order, whichever thread asks for it.
const STREAM: StreamId = StreamId { value: 0 };

pub type Reading = DynFut<Result<Vec<Bytes>, ServerError>>;

/// Any of these may also fail by a panic.
pub trait Driver: Send {
    fn allocate(&mut self, bytes: usize) -> Handle;
    fn write(&mut self, to: Handle, words: Vec<u32>);
    fn launch(&mut self, kernel: Box<dyn CubeKernel>, cubes: [u32; 3], arguments: KernelArguments);
    /// Fails if anything before it did: a kernel that does not compile leaves its output as it was.
    fn read(&mut self, from: Handle) -> Result<Reading>;
    /// Returns the buffers that nobody holds to the device.
    fn trim(&mut self) -> Result<()>;
    /// All that it has taken from the device.
    #[cfg(test)]
    fn reserved_bytes(&mut self) -> Result<usize>;
}

pub struct Server<R: Runtime>(R::Server, PhantomData<fn(R)>);

impl<R: Runtime> Server<R> {
    pub fn new(mut server: R::Server) -> Self {
        // The other mode cuts buffers from pages of up to a quarter of the device's memory.
        server.allocation_mode(MemoryAllocationMode::Persistent, STREAM);
        Self(server, PhantomData)
    }

    pub fn properties(&self) -> DeviceProperties {
        ComputeServer::utilities(&self.0).properties.clone()
    }
}

fn bytes_of(handle: Handle) -> CopyDescriptor {
    let len = handle.size_in_used() as usize;
    handle.copy_descriptor([len].into(), [1].into(), 1)
}

impl<R: Runtime> Driver for Server<R> {
    fn allocate(&mut self, bytes: usize) -> Handle {
        let handle = Handle::new(STREAM, bytes as u64);
        self.0.initialize_memory(handle.memory.clone(), bytes as u64, STREAM);
        handle
    }

    fn write(&mut self, to: Handle, words: Vec<u32>) {
        self.0.write(vec![(bytes_of(to), Bytes::from_elems(words))], STREAM);
    }

    fn launch(&mut self, kernel: Box<dyn CubeKernel>, [x, y, z]: [u32; 3], arguments: KernelArguments) {
        let task = Box::new(KernelTask::<R::Compiler, _>::new(Erased(kernel)));
        // SAFETY: the kernels' loops end, and their callers give them buffers of the sizes that their numbers imply.
        unsafe { self.0.launch(task, CubeCount::Static(x, y, z), arguments, ExecutionMode::Unchecked, STREAM) };
    }

    fn read(&mut self, from: Handle) -> Result<Reading> {
        self.0.flush(STREAM)?;
        Ok(self.0.read(vec![bytes_of(from)], STREAM))
    }

    fn trim(&mut self) -> Result<()> {
        // Work that is under way holds its buffers.
        block_on(self.0.sync(STREAM))?;
        self.0.memory_cleanup(STREAM);
        self.0.flush(STREAM)?;
        Ok(block_on(self.0.sync(STREAM))?)
    }

    #[cfg(test)]
    fn reserved_bytes(&mut self) -> Result<usize> {
        Ok(self.0.memory_usage(STREAM)?.bytes_reserved as usize)
    }
}

/// A kernel as CubeCL takes it.
pub struct Defined<K>(pub K);

impl<K: Kernel> Defined<K> {
    pub fn arguments(buffers: Vec<Handle>, numbers: &[usize]) -> KernelArguments {
        assert_eq!((buffers.len(), numbers.len()), (K::BUFFERS, K::NUMBERS), "the arguments of {}", K::NAME);
        let (mut arguments, mut info) = (KernelArguments::new(), InfoBuilder::default());
        numbers.iter().for_each(|&number| info.scalars.push(u32::try_from(number).expect("a number has 32 bits")));
        // No kernel asks for a buffer's length, but each has a place for it.
        buffers.iter().for_each(|_| info.metadata.register_array(0, 0, AddressType::U32));
        arguments.buffers = buffers.into_iter().map(Handle::binding).collect();
        arguments.info = info.finish(AddressType::U32);
        arguments
    }
}

impl<K: Kernel> KernelMetadata for Defined<K> {
    fn name(&self) -> &'static str {
        K::NAME
    }

    fn id(&self) -> KernelId {
        KernelId::new::<K>().address_type(AddressType::U32).cube_dim(CubeDim::new_1d(THREADS as u32)).info(self.0)
    }

    fn address_type(&self) -> StorageType {
        AddressType::U32.unsigned_type()
    }
}

impl<K: Kernel> CubeKernel for Defined<K> {
    fn define(&self) -> KernelDefinition {
        let mut builder = KernelBuilder::default();
        AddressType::U32.register(&mut builder.scope);
        self.0.expand(&mut builder);
        let settings = KernelSettings::default().cube_dim(CubeDim::new_1d(THREADS as u32));
        builder.build(settings.address_type(AddressType::U32).kernel_name(K::NAME))
    }
}

struct Erased(Box<dyn CubeKernel>);

impl KernelMetadata for Erased {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn id(&self) -> KernelId {
        self.0.id()
    }

    fn address_type(&self) -> StorageType {
        self.0.address_type()
    }
}

impl CubeKernel for Erased {
    fn define(&self) -> KernelDefinition {
        self.0.define()
    }
}
