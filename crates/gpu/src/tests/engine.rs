//! What only shows from inside an engine. The server's tests hold whole models against Transformers.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use tokenmill_backend::{PENDING_TOKEN, SampledToken, SamplerBatch, SamplerError, Step};
use tokenmill_cpu::Precision;
use tokenmill_engine::{
    Checkpoint, Control, DraftMethod, Engine, EngineOptions, Finish, Lifecycle, PauseMode, Request, SamplingParams,
    Speculation,
};
use tokenmill_model::{Device, Model};

use super::{device, machine};
use crate::GpuDevice;
use crate::open::Found;
use crate::queue::Queue;

fn recorded(path: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../engine/tests").join(path)
}

fn options(device: &GpuDevice) -> EngineOptions {
    let device = Some(Arc::new(device.clone()) as Arc<dyn Device>);
    EngineOptions { device, machine: Some(machine()), num_blocks: Some(64), ..Default::default() }
}

fn checkpoint() -> Checkpoint {
    Checkpoint::open(&recorded("fixtures/llama3"), &Default::default()).unwrap()
}

fn request(max_tokens: usize) -> Request {
    Request::new(
        vec![5; 10],
        SamplingParams { max_tokens, seed: Some(1), ignore_eos: true, logprobs: Some(1), ..Default::default() },
    )
}

fn private_device() -> (GpuDevice, Arc<Queue>) {
    let found = Found::new(0).unwrap();
    let queue = Arc::new(found.new_queue().unwrap());
    (GpuDevice::on(found, queue.clone(), machine(), Precision::F32), queue)
}

#[test]
fn memory_goes_back_to_the_device_and_a_lost_device_fails_requests() {
    let (device, queue) = private_device();
    let engine = Engine::start(&checkpoint(), &options(&device)).unwrap();
    let adapter = engine.load_adapter(&engine.model().open_adapter(&recorded("adapters/llama-head")).unwrap()).unwrap();
    let answer = || engine.generate(vec![Request { adapter: Some(adapter.clone()), ..request(3) }]).unwrap().remove(0);
    let before = answer();
    assert!(queue.reserved_bytes().unwrap() > engine.info().cache_bytes);
    engine.sleep(PauseMode::Wait).unwrap();
    assert_eq!(queue.reserved_bytes().unwrap(), 0);
    engine.wake().unwrap();
    assert_eq!(answer().samples, before.samples);

    let held = queue.reserved_bytes().unwrap();
    engine.update_weights(&recorded("fixtures/llama3")).unwrap();
    assert_eq!(answer().samples, before.samples);
    assert!(queue.reserved_bytes().unwrap() <= held, "the old cache or the old weights are still there");
    let other = Engine::start(&checkpoint(), &options(&device)).unwrap();
    other.generate(vec![request(2)]).unwrap();
    drop(other);
    assert!(queue.reserved_bytes().unwrap() <= held, "a dropped engine's memory is still there");

    assert!(engine.is_healthy(std::time::Duration::MAX));
    queue.launch(super::faults::Greedy, [1, 1, 1], &[&queue.scratch(1)], &[1]);
    let finish = answer().samples.remove(0).finish;
    assert!(matches!(&finish, Finish::Error(cause) if cause.contains("has failed, and needs a restart")), "{finish:?}");
    assert!(!engine.is_healthy(std::time::Duration::MAX));
}

/// Counts the steps that are submitted only once their tokens are known, and refuses to give logits.
struct Counting(Box<dyn Model>, Arc<AtomicUsize>);

impl Model for Counting {
    fn submit(&mut self, step: &Step) -> Result<()> {
        if step.tokens()[0] < PENDING_TOKEN {
            self.1.fetch_add(1, Relaxed);
        }
        self.0.submit(step)
    }

    fn wait(&mut self) -> Result<Vec<bool>> {
        self.0.wait()
    }

    fn logits(&mut self, _: &[usize]) -> Result<Vec<&[f32]>> {
        panic!("logits stay on the device")
    }

    fn has_sampler(&mut self) -> bool {
        self.0.has_sampler()
    }

    fn start_sampling(&mut self, rows: &[usize], batch: &SamplerBatch) -> Result<()> {
        self.0.start_sampling(rows, batch)
    }

    fn finish_sampling(&mut self) -> Result<Vec<Result<SampledToken, SamplerError>>> {
        self.0.finish_sampling()
    }

    fn sampled_logits(&mut self, rows: &[usize]) -> Result<Vec<&[f32]>> {
        self.0.sampled_logits(rows)
    }
}

#[test]
fn decoding_steps_begin_before_their_tokens_are_known() {
    let waits = Arc::new(AtomicUsize::new(0));
    let count = |model| Box::new(Counting(model, waits.clone())) as Box<dyn Model>;
    let engine = Engine::start_wrapped(&checkpoint(), &options(&device(Precision::F32)), count).unwrap();
    let outputs = engine.generate(vec![request(40), request(25), request(9)]).unwrap();
    assert_eq!(Vec::from_iter(outputs.iter().map(|output| output.samples[0].ids().len())), [40, 25, 9]);
    // The three cross into new blocks together. Only the prompts and the step after them are waited for.
    assert_eq!(waits.load(Relaxed), 2);
}

#[test]
fn a_draft_model_draws_with_the_targets_noise() {
    let plain = options(&device(Precision::F32));
    let twin = Speculation { adaptive: false, ..Speculation::new(DraftMethod::Model(checkpoint().into()), 3) };
    let drafting = Engine::start(&checkpoint(), &EngineOptions { speculation: Some(twin), ..plain.clone() }).unwrap();
    let (sender, steps) = std::sync::mpsc::channel();
    drafting
        .control(Control::Observe(Box::new(move |stats| sender.send(stats.speculation.clone()).unwrap_or_default())))
        .unwrap();
    let expected = Engine::start(&checkpoint(), &plain).unwrap().generate(vec![request(13)]).unwrap();
    assert_eq!(drafting.generate(vec![request(13)]).unwrap(), expected);
    let counts =
        steps.try_iter().fold((0, 0), |sums, step| (sums.0 + step.draft_tokens, sums.1 + step.accepted_tokens));
    assert_eq!(counts, (9, 9));
}
