//! Every kernel through NVIDIA's compiler, which needs no device: only `libnvrtc`, and headers under `CUDA_PATH`.

use std::collections::{BTreeSet, HashSet};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use cubecl::Compiler;
use cubecl::bytes::Bytes;
use cubecl::cuda::{CudaCompiler, install};
use cubecl::prelude::*;
use cubecl::server::{Handle, KernelArguments};
use cubecl::stream_id::StreamId;
use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};
use tokenmill_backend::CacheFormat;
use tokenmill_cpu::Precision;

use super::{every_format, machine};
use crate::Gpu;
use crate::driver::{Driver, Reading};
use crate::kernels::tensor::TensorCores;
use crate::queue::{Queue, Traits};
use crate::self_test::cases::Case;
use crate::self_test::{Visitor, draws};
use crate::store::Store;

const H100_SHARED_BYTES: usize = 227 << 10;

/// Runs nothing, and reads zeros.
#[derive(Clone, Default)]
struct Recorder(Arc<Mutex<Vec<Box<dyn CubeKernel>>>>);

impl Driver for Recorder {
    fn allocate(&mut self, bytes: usize) -> Handle {
        Handle::new(StreamId { value: 0 }, bytes as u64)
    }

    fn write(&mut self, _: Handle, _: Vec<u32>) {}

    fn launch(&mut self, kernel: Box<dyn CubeKernel>, _: [u32; 3], _: KernelArguments) {
        self.0.lock().unwrap().push(kernel);
    }

    fn read(&mut self, from: Handle) -> Result<Reading> {
        Ok(Box::pin(async move { Ok(vec![Bytes::from_bytes_vec(vec![0; from.size_in_used() as usize])]) }))
    }

    fn trim(&mut self) -> Result<()> {
        Ok(())
    }

    fn reserved_bytes(&mut self) -> Result<usize> {
        Ok(0)
    }
}

impl Visitor for Gpu {
    fn visit(&mut self, case: &impl Case) -> Result<()> {
        [usize::MAX, case.small_batch()].into_iter().try_for_each(|batch| case.run(self, batch).map(drop))
    }
}

/// All that the self-tests launch on an H100.
fn kernels() -> Vec<Box<dyn CubeKernel>> {
    let (recorder, tensor_cores) = (Recorder::default(), Some(TensorCores { m: 16, n: 16, k: 16, plane: 32 }));
    let traits =
        Traits { name: "H100".into(), max_buffer_bytes: 1 << 32, shared_bytes: H100_SHARED_BYTES, tensor_cores };
    let queue = Arc::new(Queue::new(Box::new(recorder.clone()), traits));
    for (precision, head_size, format) in [
        (Precision::Int16, 128, CacheFormat::Native),
        (Precision::Int16, 256, CacheFormat::Fp8),
        (Precision::F32, 64, CacheFormat::Native),
    ] {
        let store = Store::new(Default::default(), 0);
        let mut gpu = Gpu::new(queue.clone(), machine(), precision, precision != Precision::F32, store);
        every_format(head_size, format).for_each_case(&mut gpu).unwrap();
        draws::examine(&mut gpu, 100).expect_err("zeros are not the right answer");
    }
    let (mut kernels, mut seen) = (std::mem::take(&mut *recorder.0.lock().unwrap()), HashSet::new());
    kernels.retain(|kernel| seen.insert(kernel.id()));
    kernels
}

/// The functions that `kernel!` registers.
fn all_names() -> BTreeSet<String> {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/kernels")).unwrap();
    let sources = String::from_iter(files.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()));
    sources.split("\nkernel!(").skip(1).map(|call| call.split(',').nth(1).unwrap().trim().to_owned()).collect()
}

#[test]
fn every_kernel_compiles_for_sm_90() {
    let kernels = kernels();
    assert_eq!(BTreeSet::from_iter(kernels.iter().map(|kernel| kernel.name().to_owned())), all_names());
    let mut options = <CudaCompiler as Compiler>::CompilationOptions::default();
    (options.warp_size, options.supports_features.grid_constants, options.supports_features.fast_math) =
        (32, true, true);
    for kernel in kernels {
        let (mode, id) = (ExecutionMode::Unchecked, kernel.id());
        let compiled = CudaCompiler::default().compile(kernel.define(), &options, mode, kernel.address_type()).unwrap();
        assert!(compiled.shared_memory_size() <= 48 << 10, "{id} would not fit NVIDIA's Vulkan driver");
        let include_paths =
            [install::include_path(), install::cccl_include_path()].map(|path| path.display().to_string());
        let nvrtc = CompileOptions { arch: Some("sm_90a"), include_paths: include_paths.into(), ..Default::default() };
        let ptx =
            compile_ptx_with_opts(compiled.to_string(), nvrtc).unwrap_or_else(|error| panic!("{id}: {error}")).to_src();
        assert!(ptx.contains(&format!(".entry {}", kernel.name())), "{id}");
        assert_eq!(ptx.contains("wmma.mma.sync"), kernel.name() == "tensor_product", "{id}");
    }
}
