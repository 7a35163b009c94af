//! Which device runs a model.

use std::sync::Arc;

use anyhow::{Context, Result};
use tokenmill_engine::{Device, DeviceMemory, EngineOptions};

#[derive(clap::Args)]
#[command(next_help_heading = "Engine")]
pub struct DeviceConfig {
    /// auto, cpu, cuda or wgpu; `cuda:1` is the second. GPUs need a build with the feature `cuda` or `gpu`
    #[arg(long, default_value = "auto")]
    pub device: String,
    /// Multiply in float32 on a GPU that has tensor cores
    #[arg(long)]
    pub no_tensor_cores: bool,
    /// With CUDA on Hopper, round the inputs of FP8 weights to FP8, for twice the peak rate and less accuracy
    #[arg(long)]
    pub fp8_activations: bool,
    /// With CUDA, use the kernels that run on every card, and not Hopper's own
    #[arg(long)]
    pub no_hopper_kernels: bool,
    /// With CUDA, launch each kernel by itself, and capture no graphs
    #[arg(long)]
    pub enforce_eager: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum DeviceRequest {
    Auto,
    Cpu,
    Cuda(usize),
    Wgpu(usize),
}

/// An open GPU, of a back end that this build has.
pub enum Gpu {
    #[cfg(feature = "cuda")]
    Cuda(tokenmill_cuda::CudaDevice),
    #[cfg(feature = "gpu")]
    Wgpu(tokenmill_gpu::GpuDevice),
}

pub enum Choice {
    Gpu(Gpu),
    /// With what the log says of that.
    Cpu(Option<String>),
}

impl Gpu {
    /// As `--device` has it.
    #[cfg(feature = "mpi")]
    pub fn kind(&self) -> &'static str {
        match *self {
            #[cfg(feature = "cuda")]
            Self::Cuda(_) => "cuda",
            #[cfg(feature = "gpu")]
            Self::Wgpu(_) => "wgpu",
        }
    }

    /// The device, and how it multiplies.
    fn into_device(self) -> (Arc<dyn Device>, &'static str) {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(device) => (Arc::new(device.clone()), device.arithmetic()),
            #[cfg(feature = "gpu")]
            Self::Wgpu(device) => (Arc::new(device.clone()), device.arithmetic()),
        }
    }
}

impl DeviceRequest {
    fn parse(text: &str) -> Option<Self> {
        let (name, index) = text.split_once(':').unwrap_or((text, "0"));
        match (name, index.parse().ok()?) {
            ("auto", 0) => Some(Self::Auto),
            ("cpu", 0) => Some(Self::Cpu),
            ("cuda", index) => Some(Self::Cuda(index)),
            ("wgpu", index) => Some(Self::Wgpu(index)),
            _ => None,
        }
    }
}

impl DeviceConfig {
    /// Opens the device for one engine, and says which it is.
    pub fn open(&self, options: &EngineOptions) -> Result<Option<Arc<dyn Device>>> {
        self.open_for(0, options)
    }

    pub fn open_for(&self, replica: usize, options: &EngineOptions) -> Result<Option<Arc<dyn Device>>> {
        match self.choose(replica, options)? {
            Choice::Gpu(gpu) => {
                let (device, arithmetic) = gpu.into_device();
                tracing::info!("Using {device}, {arithmetic}.");
                Ok(Some(device))
            }
            Choice::Cpu(remark) => {
                if let Some(remark) = remark {
                    tracing::info!("{remark}");
                }
                Ok(None)
            }
        }
    }

    pub(super) fn requested(&self) -> Result<DeviceRequest> {
        DeviceRequest::parse(&self.device)
            .with_context(|| format!("--device {:?} is not auto, cpu, cuda or wgpu", self.device))
    }

    /// Refuses a GPU that was asked for by name, for a kind of model that cannot use one.
    pub fn require_cpu(&self, kind: &str) -> Result<()> {
        let allows_cpu = matches!(self.requested()?, DeviceRequest::Auto | DeviceRequest::Cpu);
        anyhow::ensure!(allows_cpu, "{kind} runs only on the CPU; leave out --device {}", self.device);
        Ok(())
    }

    /// `None` if models use the host's.
    pub fn memory(&self, options: &EngineOptions) -> Result<Option<DeviceMemory>> {
        match self.choose(0, options)? {
            Choice::Gpu(gpu) => gpu.into_device().0.memory(),
            Choice::Cpu(_) => Ok(None),
        }
    }

    /// To hand on to ranks.
    #[cfg(feature = "mpi")]
    pub fn words(&self) -> impl Iterator<Item = String> {
        let switches = [
            (self.no_tensor_cores, "--no-tensor-cores"),
            (self.fp8_activations, "--fp8-activations"),
            (self.no_hopper_kernels, "--no-hopper-kernels"),
            (self.enforce_eager, "--enforce-eager"),
        ];
        let set = switches.into_iter().filter(|switch| switch.0).map(|switch| switch.1.to_owned());
        [format!("--device={}", self.device)].into_iter().chain(set)
    }

    /// Whether they name one device, which a host's ranks then share.
    pub fn name_one(&self) -> bool {
        self.device.contains(':')
    }

    /// The device of a host's rank number `local_rank`. A lone process is rank 0.
    pub fn choose(&self, local_rank: usize, options: &EngineOptions) -> Result<Choice> {
        let index = |named| if self.name_one() { named } else { local_rank };
        let requested = self.requested()?;
        let needs_cuda = matches!(requested, DeviceRequest::Cpu | DeviceRequest::Wgpu(_)) && self.fp8_activations;
        anyhow::ensure!(!needs_cuda, "--fp8-activations needs CUDA, and not --device {}", self.device);
        let (opened, kind, feature) = match requested {
            DeviceRequest::Cpu => return Ok(Choice::Cpu(None)),
            DeviceRequest::Auto if !self.fp8_activations => return Ok(self.choose_best(local_rank, options)),
            DeviceRequest::Auto => (self.open_cuda(local_rank, options), "cuda", "cuda"),
            DeviceRequest::Cuda(named) => (self.open_cuda(index(named), options), "cuda", "cuda"),
            DeviceRequest::Wgpu(named) => (self.open_wgpu(index(named), options, true), "wgpu", "gpu"),
        };
        let advice = format!("build with `--features {feature}`, or leave the flag out to use the CPU");
        let opened = opened.with_context(|| format!("--device {kind} needs a GPU back end; {advice}"))?;
        opened.map(Choice::Gpu).with_context(|| format!("cannot use --device {kind}"))
    }

    fn choose_best(&self, index: usize, options: &EngineOptions) -> Choice {
        let mut causes = Vec::new();
        for kind in ["cuda", "wgpu"] {
            match if kind == "cuda" { self.open_cuda(index, options) } else { self.open_wgpu(index, options, false) } {
                Some(Ok(gpu)) => return Choice::Gpu(gpu),
                Some(Err(error)) => causes.push(format!("{kind}: {error:#}")),
                None => {}
            }
        }
        if causes.is_empty() {
            return Choice::Cpu(lack_of_gpu_support("/dev".as_ref()));
        }
        Choice::Cpu(Some(format!("Using the CPU, since no GPU can be used. {}.", causes.join(". "))))
    }

    #[cfg(feature = "cuda")]
    fn open_cuda(&self, index: usize, options: &EngineOptions) -> Option<Result<Gpu>> {
        let own = tokenmill_cuda::Options {
            precision: options.precision,
            no_tensor_cores: self.no_tensor_cores,
            portable_kernels: self.no_hopper_kernels,
            fp8_activations: self.fp8_activations,
            no_graphs: self.enforce_eager,
        };
        Some(options.machine().and_then(|machine| tokenmill_cuda::CudaDevice::open(index, machine, own)).map(Gpu::Cuda))
    }

    #[cfg(not(feature = "cuda"))]
    fn open_cuda(&self, _: usize, _: &EngineOptions) -> Option<Result<Gpu>> {
        None
    }

    #[cfg(feature = "gpu")]
    fn open_wgpu(&self, index: usize, options: &EngineOptions, allows_software: bool) -> Option<Result<Gpu>> {
        use tokenmill_gpu::GpuDevice;

        let open = if allows_software { GpuDevice::open } else { GpuDevice::open_hardware };
        let device = options.machine().and_then(|machine| open(index, machine, options.precision));
        Some(device.map(|device| Gpu::Wgpu(if self.no_tensor_cores { device.without_tensor_cores() } else { device })))
    }

    #[cfg(not(feature = "gpu"))]
    fn open_wgpu(&self, _: usize, _: &EngineOptions, _: bool) -> Option<Result<Gpu>> {
        None
    }
}

/// What a build without a GPU back end says, where `dev` has the machine's device files.
fn lack_of_gpu_support(dev: &std::path::Path) -> Option<String> {
    let has_gpu = ["nvidiactl", "dxg", "dri/renderD128"].iter().any(|file| dev.join(file).exists());
    has_gpu.then(|| {
        "Using the CPU: this machine has a GPU, but this build has no GPU back end. See docs/guide/gpu.md.".into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_may_have_a_number() {
        let requests = ["cuda", "wgpu:2", "cuda:x", "cpu:1", "tpu"].map(DeviceRequest::parse);
        assert_eq!(requests, [Some(DeviceRequest::Cuda(0)), Some(DeviceRequest::Wgpu(2)), None, None, None]);
    }

    #[test]
    fn a_build_without_gpus_says_so_when_there_is_one() {
        let dev = tempfile::tempdir().unwrap();
        assert_eq!(lack_of_gpu_support(dev.path()), None);
        std::fs::write(dev.path().join("nvidiactl"), "").unwrap();
        assert!(lack_of_gpu_support(dev.path()).unwrap().contains("this machine has a GPU, but this build"));
    }
}
