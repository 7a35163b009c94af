//! Ranks against one plain decoder, by exact equality. They are threads here, and processes in `tests/test_ranks.py`.

use std::borrow::Cow;
use std::fmt;
use std::num::NonZeroUsize;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use anyhow::Result;
use tokenmill_backend::{Adapter, Backend, CacheFormat, CacheLayout, ChunkStates, Step};
use tokenmill_cpu::{Cpu, Isa, Machine, Precision};
use tokenmill_model::{
    AdapterModules, AdapterWeights, Checkpoint, CheckpointOptions, Decoder, Device, DeviceMemory, Model, ModuleVisitor,
    ModuleWeights, pack_adapter,
};
use tokenmill_ranks::{Audience, FailurePolicy, Group, Hardware, Ranks, serve};

const CONTEXT: usize = 64;

struct Member {
    rank: usize,
    table: Arc<(Barrier, Vec<Mutex<Vec<u8>>>)>,
}

impl Member {
    fn joined(&self, mine: &[u8]) -> Vec<u8> {
        let (barrier, places) = &*self.table;
        *places[self.rank].lock().unwrap() = mine.to_vec();
        barrier.wait();
        let joined = places.iter().flat_map(|place| place.lock().unwrap().clone()).collect();
        barrier.wait();
        joined
    }
}

impl Group for Member {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.table.1.len()
    }

    fn broadcast(&self, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self.joined(if self.rank == 0 { bytes } else { &[] }));
    }

    fn gather(&self, mine: &[u8], lens: &[usize], audience: Audience, joined: &mut [u8]) {
        assert_eq!(mine.len(), lens[self.rank]);
        let all = self.joined(mine);
        joined.copy_from_slice(if audience == Audience::All || self.rank == 0 { &all } else { &[] });
    }
}

struct Core(Precision);

impl fmt::Display for Core {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a core")
    }
}

impl Hardware for Core {
    type Backend = Cpu;

    fn backend(&self, _: usize) -> Result<Cpu> {
        Ok(Cpu::new(Machine::new(Isa::best(), NonZeroUsize::MIN)?, self.0))
    }

    fn memory(&self) -> Result<DeviceMemory> {
        unreachable!("the ranks share this host's")
    }
}

fn ranks(size: usize, precision: Precision) -> Ranks {
    let table = Arc::new((Barrier::new(size), (0..size).map(|_| Mutex::default()).collect()));
    let (near, far) = UnixStream::pair().unwrap();
    let mut far = Some(far);
    for rank in 0..size {
        let (member, engine) = (Member { rank, table: table.clone() }, far.take());
        std::thread::spawn(move || serve(Arc::new(member), engine, Ok(Core(precision))).unwrap());
    }
    Ranks::connect(near, FailurePolicy { step_timeout: Duration::from_secs(120), on_loss: || {}, on_end: || {} })
        .unwrap()
}

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../engine/tests/fixtures")
}

fn open(name: &str) -> Checkpoint {
    Checkpoint::open(&fixtures().join(name), &CheckpointOptions::default()).unwrap()
}

fn random_adapter(checkpoint: &Checkpoint) -> AdapterWeights {
    let (mut rng, rank) = (fastrand::Rng::with_seed(2), 3);
    let mut values = |len| Vec::from_iter((0..len * rank).map(|_| rng.f32() - 0.5));
    let modules = checkpoint.survey(&Core(Precision::Int16).backend(0).unwrap()).unwrap().modules.into_iter();
    let adapted = modules.filter(|(_, module)| !module.is_absorbed).map(|(name, module)| {
        (name, ModuleWeights { rank, a: values(module.inputs), b: values(module.outputs), scale: 0.1 })
    });
    AdapterWeights { modules: adapted.collect() }
}

fn bits_of(row: &[f32]) -> Vec<u32> {
    row.iter().map(|value| value.to_bits()).collect()
}

/// The bits of some logits and states of a few steps, in which the second of two sequences has the adapter.
fn run(model: &mut dyn Model, checkpoint: &Checkpoint, layout: &CacheLayout, adapter: &Adapter) -> Vec<Vec<u32>> {
    let (mut rng, mut positions, mut bits) = (fastrand::Rng::with_seed(1), [0; 2], Vec::new());
    let (groups, vocabulary) = (layout.groups.len() as u32, checkpoint.spec.vocab_size as u32);
    let state_blocks = layout.state.blocks as u32;
    let state = |sequence, turn: u32| {
        let first = 4 * groups + (2 * sequence + turn % 2) * state_blocks;
        Vec::from_iter(first..first + state_blocks)
    };
    for (turn, lens) in (0..).zip([[19, 3], [1, 14], [1, 1]]) {
        let mut step = Step::default();
        for (sequence, (position, len)) in (0..).zip(positions.iter_mut().zip(lens)) {
            let tables =
                Vec::from_iter((0..groups).map(|group| (sequence * groups + group) * 2).map(|at| vec![at, at + 1]));
            let tokens = Vec::from_iter((0..len).map(|_| rng.u32(..vocabulary)));
            step.push_adapted(&tokens, *position, &tables, Some(adapter).filter(|_| sequence == 1));
            *position += len;
            step.set_states(ChunkStates {
                initial: state(sequence, turn),
                outputs: vec![(*position, state(sequence, turn + 1))],
            });
        }
        model.submit(&step).unwrap();
        assert!(model.wait().unwrap().into_iter().all(|is_finite| is_finite));
        for rows in [&[lens[0] - 1, lens[0] + lens[1] - 1][..], &[0]] {
            bits.extend(model.logits(rows).unwrap().into_iter().map(bits_of));
        }
        bits.extend(model.hidden(&[lens[0]]).unwrap().into_iter().map(bits_of));
        model.release_adapters();
    }
    bits
}

fn assert_same_bits(checkpoint: &Checkpoint, precision: Precision, format: CacheFormat) {
    let (config, weights) = (&checkpoint.spec, random_adapter(checkpoint));
    let (layout, mut cpu) = (config.cache_layout(16, format), Core(precision).backend(0).unwrap());
    let layers = Arc::new(checkpoint.load(&mut cpu).unwrap());
    let adapter = pack_adapter(&weights, &layers.modules, &cpu).unwrap();
    let blocks = 4 * (layout.groups.len() + layout.state.blocks);
    let mut plain = Decoder::new(cpu, layers.clone(), config, &layout, blocks, CONTEXT).unwrap();
    let expected = run(&mut plain, checkpoint, &layout, &adapter);
    for size in 2..=layout.groups[0].heads.query_heads.min(4) {
        let ranks = ranks(size, precision);
        ranks.survey(checkpoint, &layout).unwrap();
        let adapter = ranks.load_adapter(&weights, &layers.modules).unwrap();
        let mut split = ranks.load(checkpoint).unwrap().decoder(config, &layout, blocks, CONTEXT).unwrap();
        assert!(run(&mut *split, checkpoint, &layout, &adapter) == expected, "{checkpoint:?} differs on {size} ranks");
    }
}

#[test]
fn every_family_and_format_has_the_bits_of_one_rank() {
    let names = Vec::from_iter(fixtures().read_dir().unwrap().map(|entry| entry.unwrap().file_name()));
    assert!(names.len() > 30);
    for checkpoint in names.iter().map(|name| open(name.to_str().unwrap())) {
        let format = if checkpoint.wants_fp8_cache { CacheFormat::Fp8 } else { CacheFormat::Native };
        assert_same_bits(&checkpoint, Precision::Int16, format);
    }
}

#[test]
fn so_do_floats_and_weights_that_are_made_up_or_quantised_as_they_load() {
    let options = CheckpointOptions { dummy_weights: true, ..Default::default() };
    assert_same_bits(
        &Checkpoint::open(&fixtures().join("llama3"), &options).unwrap(),
        Precision::Int16,
        CacheFormat::Native,
    );
    assert_same_bits(&open("qwen3-moe"), Precision::F32, CacheFormat::Native);
    let options = CheckpointOptions { quantizer: Some(tokenmill_model::Quantizer::Int8), ..Default::default() };
    let checkpoint = Checkpoint::open(&fixtures().join("llama3"), &options).unwrap();
    assert_same_bits(&checkpoint, Precision::Int16, CacheFormat::Fp8);
}

#[test]
fn the_shares_of_a_real_shape_add_up_to_little_more_than_the_whole() {
    let options = CheckpointOptions { dummy_weights: true, ..Default::default() };
    for name in ["qwen2.5-7b-fp8", "qwen3-30b-a3b-w4a16"] {
        let checkpoint = Checkpoint::open(&fixtures().with_file_name("shapes").join(name), &options).unwrap();
        let (layout, cpu) =
            (checkpoint.spec.cache_layout(16, CacheFormat::Native), Core(Precision::Int16).backend(0).unwrap());
        let (ranks, whole) = (ranks(4, Precision::Int16), checkpoint.measure(&cpu).unwrap());
        let split = ranks.survey(&checkpoint, &layout).unwrap().bytes;
        assert!(split.abs_diff(whole) < whole / 100, "{name}: {split} of {whole}");
        assert_eq!(ranks.block_bytes(&layout), cpu.block_bytes(&layout));
    }
}

#[test]
fn a_refusal_names_its_cause_and_leaves_the_ranks_usable() {
    let checkpoint = open("llama3");
    let layout = checkpoint.spec.cache_layout(16, CacheFormat::Native);
    let error =
        ranks(layout.groups[0].heads.query_heads + 1, Precision::Int16).survey(&checkpoint, &layout).err().unwrap();
    assert!(
        error.to_string().ends_with(&format!("more than the model's {} heads", layout.groups[0].heads.query_heads)),
        "{error}"
    );

    let (ranks, mut weights) = (ranks(2, Precision::Int16), random_adapter(&checkpoint));
    let modules = ranks.survey(&checkpoint, &layout).unwrap().modules;
    let sound = weights.clone();
    *weights.modules.get_mut("lm_head").unwrap().b.last_mut().unwrap() = f32::NAN;
    let error = ranks.load_adapter(&weights, &modules).unwrap_err().to_string();
    assert!(error.starts_with("on rank 1: cannot load the adapter's `lm_head`"), "{error}");
    ranks.load_adapter(&sound, &modules).unwrap();
}

#[test]
fn an_adapter_of_several_messages_arrives_whole() {
    /// Each module comes so often that the first and the last are in different messages.
    struct Repeated(AdapterWeights);
    impl AdapterModules for Repeated {
        fn for_each_module(&self, visit: &mut ModuleVisitor) -> Result<()> {
            let copies = (80 << 20) / self.0.modules.values().map(ModuleWeights::bytes).sum::<usize>();
            let mut visits = self.0.modules.iter().flat_map(|module| std::iter::repeat_n(module, copies));
            visits.try_for_each(|(name, weights)| visit(name, Cow::Borrowed(weights)))
        }
    }

    let checkpoint = open("llama3");
    let layout = checkpoint.spec.cache_layout(16, CacheFormat::Native);
    let (ranks, weights) = (ranks(2, Precision::Int16), random_adapter(&checkpoint));
    let modules = ranks.survey(&checkpoint, &layout).unwrap().modules;
    let mut decoder = ranks.load(&checkpoint).unwrap().decoder(&checkpoint.spec, &layout, 4, CONTEXT).unwrap();
    let mut bits_with = |weights: &dyn AdapterModules| {
        run(&mut *decoder, &checkpoint, &layout, &ranks.load_adapter(weights, &modules).unwrap())
    };
    assert!(bits_with(&weights) == bits_with(&Repeated(weights)));
}

#[test]
fn a_first_rank_that_hangs_up_is_an_error() {
    let (near, _) = UnixStream::pair().unwrap();
    let policy = FailurePolicy { step_timeout: Duration::from_secs(120), on_loss: || {}, on_end: || {} };
    assert!(Ranks::connect(near, policy).unwrap_err().to_string().starts_with("the ranks are lost"));
}
