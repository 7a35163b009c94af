//! The kernels that a model will use, run on small made-up data beside the CPU's.
//!
//! A kernel that is wrong on some card must be an error or a fallback, and never a wrong answer.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use tokenmill_backend::{
    Activation, AdaptedRows, Attention, Backend, CacheFormat, CacheGroup, CacheLayout, Encoding, Float, HeadShape,
    Input, Linear, ScanShape, Step, Storage,
};
use tokenmill_common::{caught, lock};
use tokenmill_conformance::{
    AttentionCase, Case, ExpertsCase, GatesCase, HeadsCase, MadeUp, ProductCase, RecurrentCase, RoutingCase, RowsCase,
    SharedKeysCase, draws, examine, values,
};
use tokenmill_cpu::Precision;
use tokenmill_model::{Feature, KindSpec, ModelSpec};

use crate::attention_plan::padded_size;
use crate::kernels::{Products, Tile};
use crate::recurrent::padded_key_size;
use crate::{Cuda, CudaDevice, Rows};

/// One for each code.
const ENCODINGS: [Encoding; 5] = [
    Encoding::Dense(Float::Bf16),
    Encoding::Fp8 { group: 128 },
    Encoding::Int { bits: 8, group: 16, offsets: false },
    Encoding::Int { bits: 4, group: 32, offsets: true },
    Encoding::Table { levels: Encoding::FP4_LEVELS, group: 32 },
];
/// Of a row's largest value. FP8 rounds each input by up to a sixteenth.
const FP8_ACTIVATIONS_TOLERANCE: f32 = 0.15;

/// Every tile must give the values of the one that is chosen, and a gated product those of its two steps.
pub fn compare_tiles(backend: &mut Cuda, encoding: Encoding, shape: (usize, usize), rows: usize) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut layer = |id| -> Result<_> {
        let matrix = backend.load_matrix(&MadeUp { seed: id as u64, shape, encoding })?;
        Ok(Linear { id, matrix, bias: Some(backend.load_vector(&values(&mut rng, shape.0, 1.0))) })
    };
    let layers = [&layer(0)?, &layer(1)?];
    let [mut input, mut gate, mut up, mut out] = <[Rows; 4]>::default();
    backend.write(&values(&mut rng, rows * shape.1, 1.0), shape.1, &mut input);
    // What a kernel leaves unwritten must not be an earlier one's result.
    let poison = |backend: &mut Cuda, out: &mut Rows| backend.write(&vec![f32::NAN; rows * shape.0], shape.0, out);
    let apply = |backend: &mut Cuda, layer: &Linear<Cuda>, out: &mut Rows| {
        poison(backend, out);
        backend.linear(Input::Plain(&input), &mut [layer.store_in(out)], &AdaptedRows::default());
    };
    apply(backend, layers[0], &mut gate);
    apply(backend, layers[1], &mut up);
    for (tile, _) in backend.settings.products.tiles() {
        backend.forced_tile = Some(tile);
        apply(backend, layers[0], &mut out);
        ensure!(backend.read(&out) == backend.read(&gate), "{tile:?} gives other values than the chosen tile");
    }
    let activation = match encoding {
        Encoding::Dense(_) => Activation::GeluTanh,
        Encoding::Int { bits: 4, .. } => Activation::ClampedSwiglu { alpha: 1.702, limit: 0.7 },
        _ => Activation::Silu,
    };
    poison(backend, &mut out);
    if backend.settings.products == Products::Wgmma {
        backend.forced_tile = Some(Tile::WIDEST);
        ensure!(backend.gated_linear(Input::Plain(&input), layers, activation, &mut out), "no gated product runs");
        let mut expected = Rows::default();
        backend.activate([&gate, &up], activation, &mut expected);
        ensure!(backend.read(&out) == backend.read(&expected), "a gated product gives other values than its steps");
    }
    Ok(())
}

/// The widest tile, which gates experts' results too, must give the values of those that are chosen.
pub fn compare_widest_tile(backend: &mut Cuda, case: &impl Case) -> Result<()> {
    let chosen = case.run(backend, usize::MAX)?;
    backend.forced_tile = backend.settings.products.tiles().last().map(|(tile, _)| tile);
    ensure!(case.run(backend, usize::MAX)? == chosen, "the widest tile gives other values than the chosen ones");
    Ok(())
}

/// Sequences that continue one prompt must have together the bits that each has alone.
fn compare_shared_prefixes(backend: &mut Cuda, layout: &CacheLayout) -> Result<()> {
    /// Each one's position and tokens. Two share two splits, and one of those with a third.
    const CHUNKS: [(usize, usize); 4] = [(1056, 1), (20, 1), (530, 1), (1060, 2)];
    const PROMPT: usize = 1104;
    let HeadShape { query_heads, kv_heads, head_size } = layout.groups[0].heads;
    let prompt_blocks = PROMPT.div_ceil(layout.block_size);
    let mut cache = backend.new_cache(layout, prompt_blocks + CHUNKS.len())?;
    let layer = Attention { fp8_scales: vec![[0.5, 0.25]; kv_heads], ..Attention::plain(0, 0, 0.1) };
    let rows_of = |backend: &mut Cuda, seeds: &[usize]| {
        [query_heads, kv_heads, kv_heads].map(|heads| {
            let row = |&seed: &usize| values(&mut fastrand::Rng::with_seed(seed as u64), heads * head_size, 1.0);
            let mut rows = Rows::default();
            backend.write(&Vec::from_iter(seeds.iter().flat_map(row)), heads * head_size, &mut rows);
            rows
        })
    };
    let prompt_table = Vec::from_iter(0..prompt_blocks as u32);
    let mut store = |position: usize, len: usize, table: Vec<u32>| {
        let mut step = Step::default();
        step.push(&vec![0; len], position, &[table]);
        let (plan, rows) = (backend.plan(&cache, &step), rows_of(backend, &Vec::from_iter(position..position + len)));
        backend.store_heads(&layer, &plan, rows.each_ref(), &Rows::default(), &cache);
    };
    store(0, PROMPT, prompt_table.clone());
    let tables = Vec::from_iter(CHUNKS.iter().zip(prompt_blocks as u32..).map(|(&(position, _), own_block)| {
        let table = [&prompt_table[..position / layout.block_size], &[own_block]].concat();
        let start = position - position % layout.block_size;
        store(start, position - start + 1, table.clone());
        table
    }));
    let mut attend = |chunks: std::ops::Range<usize>| {
        let (mut step, mut seeds, mut out) = (Step::default(), Vec::new(), Rows::default());
        for index in chunks {
            let (position, len) = CHUNKS[index];
            step.push(&vec![0; len], position, &tables[index..=index]);
            seeds.extend(PROMPT + position..PROMPT + position + len);
        }
        let (plan, rows) = (backend.plan(&cache, &step), rows_of(backend, &seeds));
        backend.attention(&layer, &plan, rows.each_ref(), &Rows::default(), &mut cache, &mut out);
        backend.read(&out).concat()
    };
    let together = attend(0..CHUNKS.len());
    let alone = Vec::from_iter((0..CHUNKS.len()).flat_map(|index| attend(index..index + 1)));
    ensure!(together == alone, "the bits depend on the sharing");
    Ok(())
}

impl CudaDevice {
    /// A back end whose blocks take several jobs with small matrices too.
    pub(crate) fn test_backend(&self) -> Cuda {
        let mut backend = self.backend();
        backend.settings.processors = 1;
        backend
    }

    /// Runs a test unless the card has run it with these settings.
    fn once(&self, name: &str, test: impl FnOnce(&mut Cuda) -> Result<()>) -> Result<()> {
        let mut tested = lock(&self.context.tested);
        let run = || caught(|| test(&mut self.test_backend())).map_err(|error| format!("in {name}: {error:#}"));
        tested.entry(format!("{name} {:?}", self.settings)).or_insert_with(run).clone().map_err(anyhow::Error::msg)
    }

    pub(crate) fn test_case(&self, case: &impl Case) -> Result<()> {
        let uses_tensor_cores = self.settings.products != Products::Fma;
        let precision = if self.settings.wide_cache { Precision::F32 } else { Precision::Int16 };
        self.once(&format!("{case:?}"), |backend| examine(case, backend, case.tolerance(uses_tensor_cores, precision)))
    }

    pub(crate) fn test_product(&self, case: &ProductCase) -> Result<()> {
        if self.settings.fp8_activations && matches!(case.encoding, Encoding::Fp8 { .. }) {
            return self.once(&format!("{case:?}"), |backend| examine(case, backend, FP8_ACTIVATIONS_TOLERANCE));
        }
        self.test_case(case)
    }

    /// Every code, so that no later model or update can change which kernels serve.
    pub(crate) fn test_products(&self) -> Result<()> {
        let encodings = if self.settings.products == Products::Fma { &ENCODINGS[..1] } else { &ENCODINGS[..] };
        for &encoding in encodings {
            self.test_product(&ProductCase { encoding, inputs: 300, outputs: [37, 16, 70], rows: 12 })?;
            // All codes share the rest of the kernels, so one goes round the rings of slots, and one fills the tiles.
            let (inputs, rows) = match encoding {
                Encoding::Dense(_) => (1400, 5),
                Encoding::Fp8 { .. } => (130, 128),
                _ => (130, 5),
            };
            self.once(&format!("tiles of {encoding:?}"), |backend| {
                compare_tiles(backend, encoding, (70, inputs), rows)
            })?;
        }
        // So many inputs go twice round the portable kernels' longest ring.
        self.test_case(&ProductCase { encoding: ENCODINGS[3], inputs: 3500, outputs: [20, 20, 20], rows: 2 })?;
        let experts = ExpertsCase { encoding: ENCODINGS[0], experts: 3, per_token: 2, renormalize: true, rows: 28 };
        self.test_case(&experts)?;
        self.once("tiles of experts", |backend| compare_widest_tile(backend, &experts))
    }

    /// A prompt must get the bits of decode, though other instructions compute it.
    pub(crate) fn test_hopper_attention(&self) -> Result<()> {
        use CacheFormat::{Fp8, Native};
        for (format, head_size) in [(Fp8, 64), (Native, 128), (Native, 256), (Fp8, 256)] {
            self.test_case(&AttentionCase {
                head_size,
                format,
                heads: [2, 1],
                window: None,
                block_size: 16,
                rows: 70,
            })?;
        }
        self.test_shared_prefixes(HeadShape { query_heads: 2, kv_heads: 1, head_size: 64 }, Native, 16)
    }

    pub(crate) fn test_the_rest(&self, layout: &CacheLayout) -> Result<()> {
        self.test_case(&RowsCase { encoding: ENCODINGS[0], width: 1100, rows: 9 })?;
        for group in &layout.groups {
            let head_size = group.heads.head_size;
            let format = layout.format;
            // The last rows see two splits.
            self.test_case(&AttentionCase {
                head_size,
                format,
                heads: [2, 1],
                window: Some(90),
                block_size: 16,
                rows: 530,
            })?;
        }
        for group in layout.groups.iter().filter(|group| group.window.is_none()) {
            self.test_shared_prefixes(HeadShape { query_heads: 2, kv_heads: 1, ..group.heads }, layout.format, 16)?;
        }
        self.once("drawing tokens", |backend| draws::examine(backend, 1500))
    }

    pub(crate) fn test_shared_prefixes(&self, heads: HeadShape, format: CacheFormat, block_size: usize) -> Result<()> {
        let groups = vec![CacheGroup { layers: 1, window: None, heads }];
        let layout = CacheLayout { block_size, format, groups, state: Default::default() };
        self.once(&format!("shared prefixes of {layout:?}"), |backend| compare_shared_prefixes(backend, &layout))
    }

    /// What a model needs beyond Llama's blocks and softmax experts.
    pub(crate) fn test_blocks(&self, spec: &ModelSpec, layout: &CacheLayout) -> Result<()> {
        self.test_features(&spec.features(), layout)?;
        spec.blocks().try_for_each(|block| match &block.kind {
            KindSpec::DeltaNet(own) => self.test_recurrence(own.recurrence.shape.key_size, true),
            KindSpec::Mamba(own) => self.test_recurrence(own.recurrence.shape.key_size, false),
            KindSpec::ShortConv(_) => self.test_recurrence(1, false),
            _ => Ok(()),
        })
    }

    pub(crate) fn test_features(&self, features: &BTreeSet<Feature>, layout: &CacheLayout) -> Result<()> {
        let needs_any = |among: &[Feature]| among.iter().any(|feature| features.contains(feature));
        if !features.is_empty() {
            self.test_case(&GatesCase { groups: 2, group: 24, rows: 3 })?;
            self.test_case(&GatesCase { groups: 1, group: 1100, rows: 3 })?;
        }
        if needs_any(&[Feature::LatentAttention, Feature::LayerInputs]) {
            self.test_case(&HeadsCase { encoding: ENCODINGS[0], heads: 3, inputs: 20, outputs: 70, rows: 12 })?;
        }
        if needs_any(&[Feature::SigmoidRouting, Feature::ParallelExperts]) {
            let sigmoid = features.contains(&Feature::SigmoidRouting);
            let groups = if sigmoid { [3, 2] } else { [1, 1] };
            let has_gates = !features.contains(&Feature::UngatedMlp);
            let case =
                RoutingCase { experts: 9, per_token: 2, sigmoid, groups, renormalize: true, has_gates, rows: 12 };
            self.test_case(&case)?;
        }
        if needs_any(&[Feature::AttentionSinks, Feature::ScoreCap, Feature::SharedKeys]) {
            for group in &layout.groups {
                let head_size = padded_size(group.heads);
                self.test_case(&SharedKeysCase { head_size, format: layout.format, heads: [2, 1], rows: 40 })?;
            }
        }
        Ok(())
    }

    pub(crate) fn test_recurrence(&self, key_size: usize, is_delta: bool) -> Result<()> {
        let shape = ScanShape { key_heads: 1, value_heads: 2, key_size: padded_key_size(key_size), value_size: 12 };
        self.test_case(&RecurrentCase { shape, is_delta, taps: 4, rows: 13 })
    }
}
