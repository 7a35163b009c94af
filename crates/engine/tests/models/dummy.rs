//! `--load-format dummy`.

use std::num::NonZeroUsize;

use tokenmill_cpu::{Cpu, Machine};
use tokenmill_engine::{Checkpoint, CheckpointOptions, Engine, Finish, Isa, Precision};

use crate::support::{Fixture, generate, options, sampling, tests_folder};

fn dummy() -> CheckpointOptions {
    CheckpointOptions { dummy_weights: true, ..Default::default() }
}

#[test]
fn a_config_alone_runs_and_takes_the_memory_that_its_weights_would() {
    // Dummy weights take the first format for every layer.
    for fixture in Fixture::all().iter().filter(|it| !it.name.starts_with("gguf") && it.name != "mixed-precision") {
        let folder = tempfile::tempdir().unwrap();
        std::fs::copy(fixture.folder().join("config.json"), folder.path().join("config.json")).unwrap();
        let engine = Engine::start(&Checkpoint::open(folder.path(), &dummy()).unwrap(), &options()).unwrap();
        assert_eq!(engine.info().weight_bytes, fixture.start(&options()).info().weight_bytes, "{}", fixture.name);
        let output = generate(&engine, &fixture.prompt[..20], sampling(1, 4));
        assert_eq!(output.samples[0].finish, Finish::Length, "{}", fixture.name);
    }
}

#[test]
fn real_shapes_stay_compact() {
    let backend = Cpu::new(Machine::new(Isa::best(), NonZeroUsize::MIN).unwrap(), Precision::Int16);
    // Weights in bf16, which pack into 12 bits, and quantised ones with their bits each, scales included.
    let shapes = [
        ("qwen3-0.6b", 596e6, 0.0, 0.0),
        ("gemma3-1b", 1000e6, 0.0, 0.0),
        ("qwen2.5-7b-fp8", 1090e6, 6525e6, 8.0),
        ("qwen3-30b-a3b-w4a16", 635e6, 29_897e6, 4.125),
    ];
    for (name, plain, quantized, bits) in shapes {
        let checkpoint = Checkpoint::open(&tests_folder().join("shapes").join(name), &dummy()).unwrap();
        let ratio = checkpoint.measure(&backend).unwrap() as f64 / (1.5 * plain + quantized * bits / 8.0);
        println!("{name}: {ratio:.3}");
        assert!((1.0..1.1).contains(&ratio), "{name} takes {ratio} times its bits");
    }
}
