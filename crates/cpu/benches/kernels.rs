//! Each kernel's rate as a share of the machine's limit: `cargo bench -p tokenmill-cpu [-- ISA] [FILTER]`.
//!
//! The limit is whichever takes longer, the multiply-adds at their peak rate or the bytes at the memory's.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokenmill_backend::{
    Attention, Backend, CacheFormat, CacheGroup, CacheLayout, Encoding, Float, HeadShape, Input, Linear, MatrixSource,
    RowBlock, Step, Storage,
};
use tokenmill_cpu::{Cpu, Isa, Machine, Pool, Precision, Rows};

/// Enough that no weight or key is still in a cache when its turn comes again.
const WORKING_SET: usize = 400 << 20;
const SHAPE: (usize, usize) = (4096, 2048);
const ROWS: [usize; 9] = [1, 2, 3, 4, 6, 8, 16, 32, 384];
const FORMATS: [(&str, Encoding); 8] = [
    ("bf16", Encoding::Dense(Float::Bf16)),
    ("f16", Encoding::Dense(Float::F16)),
    ("fp8", Encoding::Fp8 { group: SHAPE.1 }),
    ("int8", Encoding::Int { bits: 8, group: 256, offsets: false }),
    ("int4", Encoding::Int { bits: 4, group: 128, offsets: false }),
    ("q4_k", Encoding::Int { bits: 4, group: 32, offsets: true }),
    ("q6_k", Encoding::Int { bits: 6, group: 16, offsets: false }),
    ("mxfp4", Encoding::Table { levels: Encoding::FP4_LEVELS, group: 32 }),
];

struct Noise(Encoding);

impl MatrixSource for Noise {
    fn shape(&self) -> (usize, usize) {
        SHAPE
    }

    fn encoding(&self) -> Encoding {
        self.0
    }

    fn read(&self, rows: Range<usize>, block: &mut RowBlock) -> Result<()> {
        block.bytes.resize(rows.len() * SHAPE.1 * 2, 0);
        fastrand::fill(&mut block.bytes);
        // Finite in every format.
        block.bytes.iter_mut().for_each(|byte| *byte = *byte & 0x87 | 0x38);
        if let Encoding::Table { .. } = self.0 {
            block.bytes.iter_mut().for_each(|code| *code &= 15);
        }
        block.scales.resize(rows.len() * SHAPE.1 / 16, 0.01);
        block.offsets.clone_from(&block.scales);
        Ok(())
    }
}

struct Bench {
    machine: Machine,
    bandwidth: f64,
}

impl Bench {
    /// `pass` does that many multiply-adds on that many bytes. The peak is taken between passes, as the clock drifts.
    fn report(&self, name: &str, multiplies: usize, bytes: usize, mut pass: impl FnMut()) {
        let (began, mut rounds) = (Instant::now(), Vec::new());
        while rounds.len() < 3 || began.elapsed() < Duration::from_millis(500) {
            let (peak, start) = (self.machine.peak_multiplies(), Instant::now());
            pass();
            let seconds = start.elapsed().as_secs_f64();
            rounds.push(((multiplies as f64 / peak).max(bytes as f64 / self.bandwidth) / seconds, seconds));
        }
        rounds.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (share, seconds) = rounds[rounds.len() / 2];
        let [rate, traffic] = [multiplies, bytes].map(|count| count as f64 / seconds / 1e9);
        println!("{name:<40} {rate:>7.1} G multiply-adds/s {traffic:>6.1} GB/s {:>4.0}%", share * 100.0);
    }

    fn linear(&self, name: &str, encoding: Encoding, wanted: impl Fn(&str) -> bool) -> Result<()> {
        let mut cpu = Cpu::new(self.machine.clone(), Precision::Int16);
        let bytes = cpu.matrix_bytes(Noise(encoding).info());
        let load = |_| Ok(Linear { id: 0, matrix: cpu.load_matrix(&Noise(encoding))?, bias: None });
        let layers: Vec<Linear<Cpu>> = (0..WORKING_SET / bytes).map(load).collect::<Result<_>>()?;
        for rows in ROWS {
            if !wanted(&format!("{name}, {rows} rows")) {
                continue;
            }
            let (input, mut out) = (random_rows(&mut cpu, rows, SHAPE.1), Rows::default());
            let layers = &layers[..if rows > 32 { 12 } else { layers.len() }];
            self.report(
                &format!("{name}, {rows} rows"),
                layers.len() * rows * SHAPE.0 * SHAPE.1,
                layers.len() * bytes,
                || {
                    layers.iter().for_each(|layer| {
                        cpu.linear(Input::Plain(&input), &mut [layer.store_in(&mut out)], &Default::default())
                    });
                },
            );
        }
        Ok(())
    }

    /// `tokens` at the end of a sequence of 4,096.
    fn attention(&self, name: &str, [query_heads, kv_heads, head_size]: [usize; 3], format: CacheFormat) -> Result<()> {
        const DEPTH: usize = 4096;
        let mut cpu = Cpu::new(self.machine.clone(), Precision::Int16);
        let layers_per_block = WORKING_SET / (DEPTH * kv_heads * head_size * 4);
        let heads = HeadShape { query_heads, kv_heads, head_size };
        let groups = vec![CacheGroup { layers: layers_per_block, window: None, heads }];
        let layout = CacheLayout { block_size: 16, format, groups, state: Default::default() };
        let table: Vec<u32> = (0..DEPTH as u32 / 16).collect();
        let (mut cache, bytes) = (cpu.new_cache(&layout, table.len())?, table.len() * cpu.block_bytes(&layout));
        let mut pass = |tokens: Range<usize>, layers: usize, label: Option<String>| {
            let mut step = Step::default();
            step.push(&vec![0; tokens.len()], tokens.start, std::slice::from_ref(&table));
            let widths = [query_heads, kv_heads, kv_heads, 1].map(|heads| heads * head_size);
            let [q, k, v, rotations] = widths.map(|width| random_rows(&mut cpu, tokens.len(), width));
            let (plan, mut out) = (cpu.plan(&cache, &step), Rows::default());
            let mut run = || {
                for slot in 0..layers {
                    let fp8_scales = vec![[0.01; 2]; kv_heads];
                    let layer = Attention { fp8_scales, ..Attention::plain(0, slot, 0.1) };
                    cpu.attention(&layer, &plan, [&q, &k, &v], &rotations, &mut cache, &mut out);
                }
            };
            let multiplies = layers * 2 * query_heads * head_size * tokens.map(|position| position + 1).sum::<usize>();
            match label {
                Some(label) => self.report(&label, multiplies, bytes / layers_per_block * layers, run),
                None => run(),
            }
        };
        pass(0..DEPTH, layers_per_block, None);
        pass(DEPTH - 1..DEPTH, layers_per_block, Some(format!("{name}, 1 row")));
        pass(DEPTH - 384..DEPTH, layers_per_block / 8, Some(format!("{name}, 384 rows")));
        Ok(())
    }
}

fn random_rows(cpu: &mut Cpu, len: usize, width: usize) -> Rows {
    let mut rows = Rows::default();
    cpu.write(&(0..len * width).map(|_| fastrand::f32() - 0.5).collect::<Vec<_>>(), width, &mut rows);
    rows
}

fn main() -> Result<()> {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let isa = words.iter().find_map(|word| word.parse().ok()).unwrap_or_else(Isa::best);
    let wanted = |name: &str| words.iter().all(|word| word.parse::<Isa>().is_ok() || name.contains(word));
    let machine = Machine::new(isa, Pool::default_threads())?;
    let bench = Bench { bandwidth: machine.peak_bandwidth()?, machine };
    let (threads, peak) = (bench.machine.pool.threads(), bench.machine.peak_multiplies());
    println!("{isa} on {threads} threads: {:.0} G multiply-adds/s, {:.1} GB/s", peak / 1e9, bench.bandwidth / 1e9);

    for (name, encoding) in FORMATS.map(|(name, encoding)| (format!("linear {name}"), encoding)) {
        if ROWS.iter().any(|rows| wanted(&format!("{name}, {rows} rows"))) {
            bench.linear(&name, encoding, wanted)?;
        }
    }
    for (name, heads, format) in [
        ("attention 9/3 heads of 64", [9, 3, 64], CacheFormat::Native),
        ("attention 32/8 heads of 128", [32, 8, 128], CacheFormat::Native),
        ("attention 32/8 of 128, fp8", [32, 8, 128], CacheFormat::Fp8),
    ] {
        if wanted(name) {
            bench.attention(name, heads, format)?;
        }
    }
    Ok(())
}
