//! Several copies of a model behind one engine.

use std::collections::BTreeSet;

use tokenmill_engine::{EngineOptions, Lifecycle, PauseMode, ReplicaOptions, Request, SamplingParams};

use crate::support::{Fixture, adapted, options, random_adapter, retrained, sampling, watch};

fn replicated() -> EngineOptions {
    let replica = || ReplicaOptions {
        device: None,
        machine: options().machine().unwrap(),
        cores: tokenmill_common::cores::allowed(),
    };
    EngineOptions { replicas: vec![replica(), replica(), replica()], seed: Some(0), ..options() }
}

#[test]
fn every_replica_gives_the_bits_of_one_through_a_sleep_and_an_update() {
    let fixture = Fixture::named("qwen3-moe");
    let [one, three] = [options(), replicated()].map(|options| fixture.start(&options));
    let adapters = [&one, &three].map(|engine| random_adapter(engine, 1));
    let (steps, update) = (watch(&three), retrained(&fixture));
    let compare = || {
        let requests = |adapter| {
            Vec::from_iter((0..9).map(|at| adapted(&fixture.prompt[at..at + 70], sampling(at as i64, 9), adapter)))
        };
        assert!(three.generate(requests(&adapters[1])).unwrap() == one.generate(requests(&adapters[0])).unwrap());
        let busy = steps.try_iter().filter(|step| step.generated_tokens > 0).map(|step| step.replica);
        assert_eq!(busy.collect::<BTreeSet<_>>().len(), 3);
    };
    compare();
    for engine in [&one, &three] {
        engine.sleep(PauseMode::Wait).unwrap();
        engine.wake().unwrap();
    }
    compare();
    for engine in [&one, &three] {
        engine.update_weights_as(update.path(), Some("next".into())).unwrap();
    }
    compare();
}

#[test]
fn equal_requests_without_a_seed_get_other_samples_on_each_replica() {
    let engine = Fixture::named("llama3").start(&replicated());
    let request = |replica| Request {
        replica: Some(replica),
        ..Request::new(vec![1], SamplingParams { seed: None, ..sampling(0, 30) })
    };
    let outputs = engine.generate((0..3).map(request).collect()).unwrap();
    assert_eq!(BTreeSet::from_iter(outputs.iter().map(|output| output.samples[0].ids())).len(), 3);
    assert!(engine.generate(vec![request(3)]).unwrap_err().to_string().contains("must be below 3"));
}
