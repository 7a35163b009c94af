//! A config's `quantization_config`.
//!
//! Only the weights' side of a scheme is used. Activations stay in 16 bits, which is closer to the original model.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tokenmill_common::files::read_optional_json;

use crate::config::Fields;

/// The inputs that share a scale in MXFP4.
pub const MX_GROUP: usize = 32;
/// The same in NVFP4.
pub const NV_GROUP: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    CompressedTensors,
    Fp8,
    /// Only experts are quantised.
    Mxfp4,
    ModelOpt,
    Awq,
    /// The first format stores each zero point less one.
    Gptq {
        zero_bias: u8,
    },
}

/// One way in which the checkpoint's layers may be quantised. A layer's tensors tell which, if any, it uses.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub float: bool,
    pub bits: u8,
    pub symmetric: bool,
    /// The rows and the columns that share a scale. `None` is all of them.
    pub block: [Option<usize>; 2],
}

#[derive(Clone, Debug, Default)]
pub struct Scheme {
    pub method: Option<Method>,
    pub formats: Vec<Format>,
    pub fp8_cache: bool,
}

impl Scheme {
    pub fn parse(config: Fields, folder: &Path) -> Result<Self> {
        let nested =
            config.object("text_config")?.map(|text| text.object("quantization_config")).transpose()?.flatten();
        if let Some(settings) = config.object("quantization_config")?.or(nested) {
            // ModelOpt does not always name itself.
            let method = if settings.is_set("quant_algo") && !settings.is_set("quant_method") {
                "modelopt".to_owned()
            } else {
                settings.required("quant_method").context("in `quantization_config`")?
            };
            return Self::of_method(&method.to_lowercase(), settings).context("in `quantization_config`");
        }
        let files =
            [("quantize_config.json", "gptq"), ("quant_config.json", "awq"), ("hf_quant_config.json", "modelopt")];
        for (file, method) in files {
            let settings = read_optional_json(&folder.join(file))?;
            if !settings.is_empty() {
                let method = Fields(&settings).get("quant_method")?.unwrap_or_else(|| method.to_owned());
                return Self::of_method(&method, Fields(&settings)).with_context(|| format!("in {file}"));
            }
        }
        Ok(Self::default())
    }

    pub fn name(&self) -> Option<&'static str> {
        self.method.map(|method| match method {
            Method::CompressedTensors => "compressed-tensors",
            Method::Fp8 => "fp8",
            Method::Mxfp4 => "mxfp4",
            Method::ModelOpt => "modelopt",
            Method::Awq => "awq",
            Method::Gptq { .. } => "gptq",
        })
    }

    fn of_method(method: &str, settings: Fields) -> Result<Self> {
        let one = |method, format| Ok(Self { method: Some(method), formats: vec![format], fp8_cache: false });
        match method {
            "compressed-tensors" => Self::compressed_tensors(settings),
            "fp8" => {
                let block = block_size(settings, "weight_block_size")?.unwrap_or([Some(1), None]);
                one(Method::Fp8, Format { float: true, bits: 8, symmetric: true, block })
            }
            "mxfp4" => one(Method::Mxfp4, Format::fp4(MX_GROUP)),
            "modelopt" | "modelopt_fp4" | "modelopt_mixed" => {
                Self::model_opt(settings.object("quantization")?.unwrap_or(settings))
            }
            "awq" => {
                let version =
                    settings.get::<String>("version")?.or(settings.get("format")?).unwrap_or_else(|| "gemm".into());
                ensure!(version.eq_ignore_ascii_case("gemm"), "AWQ's `{version}` layout is not supported; gemm is");
                let bits = settings.get("bits")?.or(settings.get("w_bit")?).unwrap_or(4);
                ensure!(bits == 4, "AWQ with {bits} bits is not supported; 4 bits are");
                let key = if settings.is_set("group_size") { "group_size" } else { "q_group_size" };
                one(
                    Method::Awq,
                    Format { float: false, bits, symmetric: false, block: [Some(1), group_size(settings, key)?] },
                )
            }
            "gptq" => {
                let bits = settings.required("bits")?;
                ensure!(bits == 4 || bits == 8, "GPTQ with {bits} bits is not supported; 4 and 8 bits are");
                let zero_bias =
                    match settings.get::<String>("checkpoint_format")?.or(settings.get("format")?).as_deref() {
                        None | Some("gptq") => 1,
                        Some("gptq_v2") => 0,
                        Some(other) => bail!("GPTQ's `{other}` format is not supported; gptq and gptq_v2 are"),
                    };
                let mut dynamic = settings.object("dynamic")?.into_iter().flat_map(|dynamic| dynamic.0.keys());
                ensure!(dynamic.all(|pattern| pattern.starts_with("-:")), "`dynamic` may only exclude modules");
                let symmetric = settings.get("sym")?.unwrap_or(true);
                let group = group_size(settings, "group_size")?;
                one(Method::Gptq { zero_bias }, Format { float: false, bits, symmetric, block: [Some(1), group] })
            }
            other => bail!(
                "the method `{other}` is not supported; compressed-tensors, fp8, mxfp4, modelopt, awq and gptq are, and \
                  GGUF files"
            ),
        }
    }

    fn model_opt(settings: Fields) -> Result<Self> {
        let fp8 = Format { float: true, bits: 8, symmetric: true, block: [Some(1), None] };
        let formats = match settings.required::<String>("quant_algo")?.to_uppercase().as_str() {
            "NVFP4" | "W4A16_NVFP4" => vec![Format::fp4(NV_GROUP)],
            "FP8" | "FP8_PER_CHANNEL_PER_TOKEN" => vec![fp8],
            "MIXED_PRECISION" => vec![Format::fp4(NV_GROUP), fp8],
            other => bail!("ModelOpt's `{other}` is not supported; NVFP4, FP8 and a mix of them are"),
        };
        let cache = settings.get::<String>("kv_cache_quant_algo")?.filter(|cache| !cache.eq_ignore_ascii_case("none"));
        ensure!(cache.as_ref().is_none_or(|cache| cache == "FP8"), "`kv_cache_quant_algo` must be FP8");
        let fp8_cache = cache.is_some() || has_fp8_cache(settings)?;
        Ok(Self { method: Some(Method::ModelOpt), formats, fp8_cache })
    }

    fn compressed_tensors(settings: Fields) -> Result<Self> {
        ensure!(!settings.is_set("transform_config"), "`transform_config` (rotated weights) is not supported");
        if let Some(format) =
            settings.object("sparsity_config")?.map(|sparse| sparse.get::<String>("format")).transpose()?.flatten()
        {
            ensure!(format == "dense", "the sparse format `{format}` is not supported");
        }
        let mut formats = Vec::new();
        let groups = settings.object("config_groups")?;
        for (groups, name) in groups.iter().flat_map(|groups| groups.0.keys().map(move |name| (groups, name))) {
            let Some(weights) = groups.object(name)?.map(|group| group.object("weights")).transpose()?.flatten() else {
                continue;
            };
            formats.push(Format::compressed_tensors(weights).with_context(|| format!("in `{name}`"))?);
        }
        Ok(Self { method: Some(Method::CompressedTensors), formats, fp8_cache: has_fp8_cache(settings)? })
    }
}

fn has_fp8_cache(settings: Fields) -> Result<bool> {
    let Some(cache) = settings.object("kv_cache_scheme")? else { return Ok(false) };
    let fp8 = cache.required::<String>("type")? == "float" && cache.required::<u8>("num_bits")? == 8;
    ensure!(fp8, "`kv_cache_scheme` must be 8-bit float");
    Ok(true)
}

impl Format {
    fn fp4(group: usize) -> Self {
        Self { float: true, bits: 4, symmetric: true, block: [Some(1), Some(group)] }
    }

    pub fn is_fp4(&self) -> bool {
        self.float && self.bits == 4
    }

    fn compressed_tensors(weights: Fields) -> Result<Self> {
        let kind = weights.get("type")?.unwrap_or_else(|| "int".to_owned());
        let bits = weights.get("num_bits")?.unwrap_or(8);
        ensure!(
            matches!((kind.as_str(), bits), ("float" | "int", 4 | 8)),
            "{bits}-bit {kind} weights are not supported; float and int of 4 or 8 bits are"
        );
        if kind == "float" && bits == 4 {
            let group = group_size(weights, "group_size")?.filter(|group| [NV_GROUP, MX_GROUP].contains(group));
            return group.map(Self::fp4).context("4-bit float weights need a `group_size` of 16 or 32");
        }
        let block = match weights.get::<String>("strategy")?.as_deref() {
            Some("tensor") => [None, None],
            Some("channel") => [Some(1), None],
            Some("group") | None => [Some(1), group_size(weights, "group_size")?],
            Some("block") => block_size(weights, "block_structure")?.context("`block_structure` is missing")?,
            Some(other) => bail!("the strategy `{other}` is not supported"),
        };
        Ok(Self { float: kind == "float", bits, symmetric: weights.get("symmetric")?.unwrap_or(true), block })
    }

    /// The rows and columns that share a scale in a matrix of `shape`.
    pub fn block_in(&self, shape: (usize, usize)) -> (usize, usize) {
        (self.block[0].unwrap_or(shape.0), self.block[1].unwrap_or(shape.1))
    }
}

/// -1 is a whole row.
fn group_size(settings: Fields, key: &str) -> Result<Option<usize>> {
    if settings.get::<i64>(key)? == Some(-1) { Ok(None) } else { settings.optional_size(key) }
}

fn block_size(settings: Fields, key: &str) -> Result<Option<[Option<usize>; 2]>> {
    let block = settings.get::<[std::num::NonZeroUsize; 2]>(key)?;
    Ok(block.map(|block| block.map(|side| Some(side.get()))))
}
