//! An open card: its kernels, its one stream of work, and the first thing that went wrong with it.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, OnceLock};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use tokenmill_common::lock;
use tokenmill_model::DeviceMemory;

use crate::kernels::Kernel;

static IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin"));
/// Names an image from `compile-kernels` to use instead, so that kernels can be tuned where there is no Rust.
const IMAGE_VARIABLE: &str = "TOKENMILL_CUDA_KERNELS";
/// CUDA 13.0, which came with driver 580.
const MIN_DRIVER_VERSION: i32 = 13_000;

/// A pointer on the card. The default is null.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Address(pub u64);

impl Address {
    pub fn offset(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

/// One of the driver's handles.
pub struct Handle<T>(pub *mut T);

// SAFETY: the driver's objects may be used from any thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

/// A loaded kernel.
pub struct Function {
    pub handle: Handle<sys::CUfunc_st>,
    pub threads: u32,
    pub shared_bytes: u32,
    pub argument_bytes: usize,
}

/// It lasts as long as the process, and all of its engines share it.
pub struct Context {
    pub index: usize,
    pub name: String,
    /// As in `sm_90`.
    pub architecture: i32,
    /// The compiled kernels.
    pub image: &'static [u64],
    pub processors: usize,
    /// All work and all allocation go in this one order, so a buffer may be freed as soon as its last use is queued.
    pub stream: Handle<sys::CUstream_st>,
    /// Graphs are captured here, so that other threads' work stays out of them.
    pub capture_stream: Mutex<Handle<sys::CUstream_st>>,
    /// Counts the times that weights have left their addresses.
    pub evictions: AtomicU64,
    /// The outcome of each self-test that has run.
    pub tested: Mutex<HashMap<String, Result<(), String>>>,
    handle: Handle<sys::CUctx_st>,
    module: Handle<sys::CUmod_st>,
    functions: Mutex<HashMap<Kernel, &'static Function>>,
    fault: OnceLock<String>,
}

fn status(result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let error = cudarc::driver::DriverError(result);
    bail!("{} ({result:?})", error.error_string().map_or("an unknown error".into(), CStr::to_string_lossy))
}

/// The value that a call of the driver stores.
fn output<T>(mut value: T, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    status(call(&raw mut value)).map(|()| value)
}

fn find_device(index: usize) -> Result<sys::CUdevice> {
    // SAFETY: this loads NVIDIA's driver by name, and the calls take only numbers and places for their results.
    unsafe {
        let advice = "in a container, pass `--gpus all`";
        ensure!(sys::is_culib_present(), "NVIDIA's driver (libcuda.so.1) is not installed; {advice}");
        let count = match sys::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE => 0,
            other => {
                status(other).context("NVIDIA's driver does not start")?;
                output(0, |count| sys::cuDeviceGetCount(count))? as usize
            }
        };
        if index >= count {
            let visible = std::env::var("CUDA_VISIBLE_DEVICES");
            let hint = visible.map(|visible| format!(" with CUDA_VISIBLE_DEVICES={visible:?}")).unwrap_or_default();
            bail!("there is no device {index}: NVIDIA's driver sees {count}{hint}");
        }
        let version = output(0, |version| sys::cuDriverGetVersion(version))?;
        let found = format!("{}.{}", version / 1000, version % 1000 / 10);
        ensure!(version >= MIN_DRIVER_VERSION, "NVIDIA's driver is for CUDA {found}; install driver 580 or later");
        output(0, |device| sys::cuDeviceGet(device, index as i32))
    }
}

/// The driver may read it whenever it loads a kernel, so it is never freed.
fn image() -> Result<&'static [u64]> {
    let bytes = match std::env::var_os(IMAGE_VARIABLE) {
        Some(path) => {
            Cow::Owned(std::fs::read(&path).with_context(|| format!("cannot read {IMAGE_VARIABLE}={path:?}"))?)
        }
        None => Cow::Borrowed(IMAGE),
    };
    ensure!(!bytes.is_empty(), "this build has no kernels, since TOKENMILL_CUDA_ARCHS was empty");
    let mut aligned = vec![0; bytes.len() / 8 + 1];
    bytemuck::cast_slice_mut(&mut aligned)[..bytes.len()].copy_from_slice(&bytes);
    Ok(aligned.leak())
}

impl Context {
    pub fn get(index: usize) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&Context>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        if let Some(context) = open.iter().find(|context| context.index == index) {
            return Ok(context);
        }
        let context = Box::leak(Box::new(Self::open(index)?));
        open.push(context);
        Ok(context)
    }

    fn open(index: usize) -> Result<Self> {
        let device = find_device(index)?;
        // SAFETY: the device exists, each call gets a place for its result, and the image is never freed.
        unsafe {
            let attribute = |attribute| output(0, |value| sys::cuDeviceGetAttribute(value, attribute, device));
            let name = output([0u8; 256], |name| sys::cuDeviceGetName(name.cast(), 255, device))?;
            let name = CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned();
            let architecture = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            ensure!(architecture >= 80, "{name} is sm_{architecture}, and the kernels need sm_80 (Ampere) or later");
            let has_pools = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0;
            ensure!(has_pools, "{name} cannot allocate memory in stream order");

            let handle = output(null_mut(), |context| sys::cuDevicePrimaryCtxRetain(context, device))?;
            status(sys::cuCtxSetCurrent(handle))?;
            let image = image()?;
            let module = output(null_mut(), |module| sys::cuModuleLoadData(module, image.as_ptr().cast()))
                .with_context(|| format!("the kernels do not load on {name}, which is sm_{architecture}"))?;
            let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            let stream = || output(null_mut(), |stream| sys::cuStreamCreate(stream, flags)).map(Handle);
            Ok(Self {
                index,
                name,
                architecture,
                image,
                processors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                stream: stream()?,
                capture_stream: stream()?.into(),
                evictions: 0.into(),
                tested: Mutex::default(),
                handle: Handle(handle),
                module: Handle(module),
                functions: Mutex::default(),
                fault: OnceLock::new(),
            })
        }
    }

    /// Fails with the cause once the card is lost.
    pub fn check(&self) -> Result<()> {
        self.fault.get().map_or(Ok(()), |fault| bail!("{self} has failed, and needs a restart: {fault}"))
    }

    /// Records a failure that leaves the card's state unknown.
    pub fn fail(&self, cause: &anyhow::Error) -> anyhow::Error {
        self.fault.get_or_init(|| format!("{cause:#}"));
        self.check().expect_err("the fault is set")
    }

    fn raw_call(&self, call: impl FnOnce() -> CUresult) -> Result<CUresult> {
        self.check()?;
        // SAFETY: the context is never released.
        Ok(match unsafe { sys::cuCtxSetCurrent(self.handle.0) } {
            CUresult::CUDA_SUCCESS => call(),
            error => error,
        })
    }

    /// Makes a call of the driver from any thread. Every error is final, but for a lack of memory.
    pub fn call(&self, call: impl FnOnce() -> CUresult) -> Result<()> {
        match self.raw_call(call)? {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(anyhow!("{self} is out of memory")),
            result => status(result).map_err(|error| self.fail(&error)),
        }
    }

    /// As [`Self::call`], but the caller decides whether an error is final.
    pub fn attempt(&self, call: impl FnOnce() -> CUresult) -> Result<()> {
        status(self.raw_call(call)?)
    }

    /// As [`Self::call`], for a call that stores a value.
    pub fn query<T>(&self, mut value: T, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
        self.call(|| call(&raw mut value)).map(|()| value)
    }

    /// Loads a kernel when it is first used.
    pub fn function(&self, kernel: Kernel) -> Result<&'static Function> {
        let mut functions = lock(&self.functions);
        if let Some(function) = functions.get(&kernel) {
            return Ok(function);
        }
        let function = self.load(kernel).with_context(|| format!("cannot load the kernel `{kernel}`"))?;
        Ok(functions.entry(kernel).or_insert(Box::leak(Box::new(function))))
    }

    fn load(&self, kernel: Kernel) -> Result<Function> {
        let name = CString::new(kernel.to_string())?;
        let shape_name = CString::new(format!("{kernel}_shape"))?;
        // SAFETY: the module is loaded, the names end with a zero, and each call gets a place for its results.
        unsafe {
            let module = self.module.0;
            let handle =
                self.query(null_mut(), |function| sys::cuModuleGetFunction(function, module, name.as_ptr()))?;
            let shape = self.query(0, |shape| sys::cuModuleGetGlobal_v2(shape, &mut 0, module, shape_name.as_ptr()))?;
            let shape = self.download::<u32>(Address(shape), 3)?;
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            self.call(|| sys::cuFuncSetAttribute(handle, limit, shape[1] as i32))?;
            Ok(Function {
                handle: Handle(handle),
                threads: shape[0],
                shared_bytes: shape[1],
                argument_bytes: shape[2] as usize,
            })
        }
    }

    /// Waits for all queued work. The driver then takes back the memory that was freed.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        self.call(|| unsafe { sys::cuStreamSynchronize(self.stream.0) })
    }

    /// Queues a copy. The driver has taken the values when this returns, since they are not in pinned memory.
    pub fn upload<T: Pod>(&self, to: Address, values: &[T]) -> Result<()> {
        if values.is_empty() {
            return Ok(());
        }
        let from = values.as_ptr().cast::<c_void>();
        // SAFETY: the host's side is a slice, and the driver checks the card's.
        self.call(|| unsafe { sys::cuMemcpyHtoDAsync_v2(to.0, from, size_of_val(values), self.stream.0) })
    }

    /// Waits for all queued work.
    pub fn download<T: Pod>(&self, from: Address, len: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); len];
        let bytes = size_of_val(&values[..]);
        if bytes > 0 {
            // SAFETY: the vector has that many bytes, and outlives the wait.
            self.call(|| unsafe {
                sys::cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), from.0, bytes, self.stream.0)
            })?;
        }
        self.synchronize().map(|()| values)
    }

    pub fn memory(&self) -> Result<DeviceMemory> {
        self.synchronize()?;
        let mut total = 0;
        // SAFETY: both are places for results.
        let free = self.query(0, |free| unsafe { sys::cuMemGetInfo_v2(free, &mut total) })?;
        Ok(DeviceMemory { free, total })
    }
}

impl std::fmt::Display for Context {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "cuda:{} ({})", self.index, self.name)
    }
}
