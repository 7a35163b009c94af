//! One request's failure, cancellation or refusal leaves the others alone.

use tokenmill_engine::{EngineOptions, Finish, Refusal, Request, SamplingParams};

use crate::doubles::{Fault, start_faulty, start_gated, submit};
use crate::support::{Fixture, generate, options, sampling, watch};

/// Only the longest request gets this far.
const FAULTY_POSITION: usize = 70;

#[test]
fn a_panic_or_nan_fails_its_request_alone() {
    let fixture = Fixture::named("gemma3");
    // The fault strikes while sampling, while sampling greedily without logprobs, and while scoring a prompt.
    let victims = [
        (66, sampling(9, 20)),
        (66, SamplingParams { temperature: 0.0, logprobs: None, ..sampling(9, 20) }),
        (90, SamplingParams { prompt_logprobs: Some(0), n: 2, ..sampling(9, 20) }),
    ];
    for (len, params) in victims {
        let requests = || {
            vec![
                Request::new(fixture.prompt[..40].to_vec(), sampling(1, 20)),
                Request::new(fixture.prompt[..len].to_vec(), params.clone()),
                Request::new(fixture.prompt[100..133].to_vec(), SamplingParams { n: 2, ..sampling(2, 20) }),
            ]
        };
        let healthy = fixture.start(&options()).generate(requests()).unwrap();
        for fault in Fault::ALL {
            let engine = start_faulty(&fixture, &options(), fault, |_, position| position == FAULTY_POSITION);
            let steps = watch(&engine);
            for _ in 0..2 {
                let outputs = engine.generate(requests()).unwrap();
                let cause = if matches!(fault, Fault::NanState | Fault::NanLogits) { "NaN" } else { "a planted fault" };
                assert_eq!(outputs[1].samples.len(), params.n);
                for sample in &outputs[1].samples {
                    let finish = &sample.finish;
                    assert!(matches!(finish, Finish::Error(said) if said.contains(cause)), "{fault:?}: {finish:?}");
                }
                assert!([0, 2].iter().all(|&i| outputs[i].samples == healthy[i].samples), "{fault:?}");
                assert_eq!(steps.try_iter().last().unwrap().cache_usage, 0.0);
            }
        }
    }
}

#[test]
fn cancelling_frees_the_blocks_and_spares_a_follower() {
    let fixture = Fixture::named("gemma3");
    let prompt = &fixture.prompt[..100];
    let alone = generate(&fixture.start(&options()), prompt, sampling(2, 30));
    // In the middle of the prompt, and among the output.
    for steps_taken in [1, 6] {
        let (engine, gate) = start_gated(&fixture, &EngineOptions { max_num_batched_tokens: 32, ..options() });
        let steps = watch(&engine);
        let (leader, cancelled) = submit(&engine, prompt, SamplingParams { n: 2, ..sampling(1, 300) }).unwrap();
        let (_follower, followed) = submit(&engine, prompt, sampling(2, 30)).unwrap();
        let held = gate.iter().nth(steps_taken).unwrap();
        assert!(steps.try_iter().last().unwrap().cache_usage > 0.0);
        drop((leader, gate, held));

        assert_eq!(cancelled.recv().unwrap().finishes, [Finish::Abort, Finish::Abort]);
        assert!(followed.recv().unwrap().tokens == alone.samples[0].tokens);
        let last = steps.try_iter().last().unwrap();
        assert_eq!((last.running, last.waiting, last.cache_usage), (0, 0, 0.0));
    }
}

#[test]
fn a_full_queue_refuses_until_there_is_room() {
    let fixture = Fixture::named("llama3");
    let bounds = [
        (EngineOptions { max_queued_requests: 2, ..options() }, "max_num_queued_reqs"),
        (EngineOptions { max_queued_tokens: 25, ..options() }, "max_num_queued_tokens"),
    ];
    for (options, limit) in bounds {
        let (engine, gate) = start_gated(&fixture, &EngineOptions { max_num_seqs: 1, ..options });
        let offer = || submit(&engine, &fixture.prompt[..10], sampling(1, 3));
        let running = offer().unwrap();
        let held = gate.recv().unwrap();
        let queued = [offer().unwrap(), offer().unwrap()];
        assert_eq!(offer().err(), Some(Refusal::QueueFull { limit }));

        drop((gate, held));
        for (_submission, outcome) in [running].into_iter().chain(queued) {
            assert_eq!(outcome.recv().unwrap().finishes, [Finish::Length]);
        }
        let (_submission, outcome) = offer().unwrap();
        assert_eq!(outcome.recv().unwrap().finishes, [Finish::Length]);
    }
}

#[test]
fn an_invalid_request_is_refused_with_its_cause() {
    let engine = Fixture::named("llama3").start(&options());
    let cases = [
        (vec![], sampling(1, 1), "The prompt is empty"),
        (vec![3; 513], sampling(1, 1), "maximum context length is 512 tokens"),
        (vec![3; 512], sampling(1, 1), "leaves no room"),
        (vec![3, 101], sampling(1, 1), "Token id 101 is out of vocabulary"),
        (vec![3], SamplingParams { top_p: 1.5, ..sampling(1, 1) }, "top_p must be"),
    ];
    for (prompt, params, cause) in cases {
        let refusal = engine.generate(vec![Request::new(prompt, params)]).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
    assert_eq!(generate(&engine, &[3; 510], sampling(1, 9)).samples[0].tokens.len(), 2);
}
