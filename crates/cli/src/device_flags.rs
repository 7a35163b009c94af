//! Which device runs a model.

use std::sync::Arc;

use anyhow::Result;
use tokenmill_engine::{Device, DeviceMemory, EngineOptions};

#[derive(clap::Args)]
#[command(next_help_heading = "Engine")]
pub struct DeviceFlags {
    /// auto, cpu, cuda or wgpu; `cuda:1` is the second. GPUs need the build with the `gpu` feature
    #[arg(long, default_value = "auto")]
    device: String,
    /// Multiply in float32 on a GPU that has tensor cores
    #[arg(long)]
    no_tensor_cores: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Wish {
    Auto,
    Cpu,
    Cuda(usize),
    Wgpu(usize),
}

/// A device or else the CPU, and what the log says of that.
type Choice = (Option<Arc<dyn Device>>, Option<String>);

impl Wish {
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

impl DeviceFlags {
    /// Opens the device for one engine, and says which it is.
    pub fn open(&self, options: &EngineOptions) -> Result<Option<Arc<dyn Device>>> {
        let (device, remark) = self.choose(options)?;
        match (remark, Wish::parse(&self.device)) {
            (None, _) => {}
            (Some(remark), wish) if device.is_some() || wish == Some(Wish::Auto) => tracing::info!("{remark}"),
            (Some(remark), _) => tracing::warn!("{remark}"),
        }
        Ok(device)
    }

    /// `None` if models use the host's.
    pub fn memory(&self, options: &EngineOptions) -> Result<Option<DeviceMemory>> {
        Ok(self.choose(options)?.0.map(|device| device.memory()).transpose()?.flatten())
    }

    /// To hand on to ranks.
    #[cfg(feature = "mpi")]
    pub fn words(&self) -> impl Iterator<Item = String> {
        [format!("--device={}", self.device)]
            .into_iter()
            .chain(self.no_tensor_cores.then(|| "--no-tensor-cores".into()))
    }

    /// Whether they name one device, which a host's ranks then share.
    #[cfg(all(feature = "gpu", feature = "mpi"))]
    pub fn name_one(&self) -> bool {
        self.device.contains(':')
    }

    /// The GPU of a host's rank number `place`. With `auto` it may have none.
    #[cfg(all(feature = "gpu", feature = "mpi"))]
    pub fn gpu_of_rank(&self, place: usize, options: &EngineOptions) -> Result<Option<tokenmill_gpu::GpuDevice>> {
        use tokenmill_gpu::{Api, GpuDevice};

        let (machine, precision) = (options.machine()?, options.precision);
        let index = |named| if self.name_one() { named } else { place };
        let device = match Wish::parse(&self.device) {
            None | Some(Wish::Cpu) => None,
            Some(Wish::Auto) => GpuDevice::real(place, machine, precision).ok(),
            Some(Wish::Cuda(named)) => Some(GpuDevice::open(Api::Cuda, index(named), machine, precision)?),
            Some(Wish::Wgpu(named)) => Some(GpuDevice::open(Api::Wgpu, index(named), machine, precision)?),
        };
        Ok(device.map(|device| if self.no_tensor_cores { device.without_tensor_cores() } else { device }))
    }

    fn choose(&self, options: &EngineOptions) -> Result<Choice> {
        match Wish::parse(&self.device) {
            // vLLM has more devices, and scripts name them.
            None => {
                Ok((None, Some(format!("Using the CPU: --device {:?} is not auto, cpu, cuda or wgpu.", self.device))))
            }
            Some(Wish::Cpu) => Ok((None, None)),
            Some(wish) => self.choose_gpu(wish, options),
        }
    }

    #[cfg(feature = "gpu")]
    fn choose_gpu(&self, wish: Wish, options: &EngineOptions) -> Result<Choice> {
        use tokenmill_gpu::{Api, GpuDevice};

        let (machine, precision) = (options.machine()?, options.precision);
        let device = match wish {
            Wish::Cuda(index) => GpuDevice::open(Api::Cuda, index, machine, precision)?,
            Wish::Wgpu(index) => GpuDevice::open(Api::Wgpu, index, machine, precision)?,
            _ => match GpuDevice::best(machine, precision) {
                Ok(device) => device,
                Err(causes) => return Ok((None, Some(format!("Using the CPU, since no GPU can be used. {causes}.")))),
            },
        };
        let device = if self.no_tensor_cores { device.without_tensor_cores() } else { device };
        let remark =
            format!("Using {device}, {} tensor cores.", if device.uses_tensor_cores() { "with" } else { "without" });
        Ok((Some(Arc::new(device)), Some(remark)))
    }

    #[cfg(not(feature = "gpu"))]
    fn choose_gpu(&self, wish: Wish, _: &EngineOptions) -> Result<Choice> {
        Ok((None, lack_of_gpu_support(wish, "/dev".as_ref())))
    }
}

/// What a build without the GPU back end says, where `dev` has the machine's device files.
#[cfg(any(test, not(feature = "gpu")))]
fn lack_of_gpu_support(wish: Wish, dev: &std::path::Path) -> Option<String> {
    let has_gpu = ["nvidiactl", "dxg", "dri/renderD128"].iter().any(|file| dev.join(file).exists());
    let reason = match wish {
        Wish::Auto => has_gpu.then_some("this machine has a GPU")?,
        _ => "--device names a GPU",
    };
    Some(format!("Using the CPU: {reason}, but this build has no GPU back end. See docs/gpu.md."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_may_have_a_number() {
        let wishes = ["cuda", "wgpu:2", "cuda:x", "cpu:1", "tpu"].map(Wish::parse);
        assert_eq!(wishes, [Some(Wish::Cuda(0)), Some(Wish::Wgpu(2)), None, None, None]);
    }

    #[test]
    fn a_build_without_gpus_says_so_when_there_is_one() {
        let dev = tempfile::tempdir().unwrap();
        assert_eq!(lack_of_gpu_support(Wish::Auto, dev.path()), None);
        assert!(lack_of_gpu_support(Wish::Cuda(0), dev.path()).unwrap().contains("--device names a GPU"));
        std::fs::write(dev.path().join("nvidiactl"), "").unwrap();
        assert!(
            lack_of_gpu_support(Wish::Auto, dev.path()).unwrap().contains("this machine has a GPU, but this build")
        );
    }
}
