//! The Rust API. The Python package's tests compare its results with the server's.

use std::collections::BTreeSet;

use tokenmill::{Error, Llm, Options, Output, Params, Request, Sampling};

fn options() -> Options {
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../engine/tests/fixtures/llama3");
    Options::new(model).set("skip_tokenizer_init", true).set("threads", 1).set("load_format", "dummy")
}

fn request(token: u32, max_tokens: i64) -> Request {
    let sampling = Sampling { seed: Some(1), max_tokens: Some(max_tokens), ignore_eos: true, ..Sampling::default() };
    Request::new(vec![token; 3], Params { logprobs: Some(1), ..sampling.into() })
}

#[test]
fn outputs_come_in_the_order_of_the_requests() {
    let llm = options().load().unwrap();
    let outputs = llm.generate([request(1, 9), request(2, 1), request(3, 4)]).unwrap();
    let shape = |output: &Output| (output.id, output.prompt.ids[0], output.samples[0].tokens.len());
    assert_eq!(outputs.iter().map(shape).collect::<Vec<_>>(), [(0, 1, 9), (1, 2, 1), (2, 3, 4)]);
}

#[test]
fn one_wrong_request_keeps_all_from_starting() {
    let llm = options().load().unwrap();
    let refused = llm.generate([request(1, 1), Request { adapter: Some("absent".into()), ..request(1, 1) }]);
    assert!(matches!(refused, Err(Error::Invalid { param: Some(param), .. }) if param == "adapter"));
    assert_eq!(llm.generate([request(1, 1)]).unwrap()[0].id, 0);
}

#[test]
fn a_wrong_flag_is_named() {
    for (flag, message) in [("max_num_seqs", "'many' for '--max-num-seqs"), ("port", "`port` is not a flag")] {
        let error = options().set(flag, "many").load().err().unwrap().to_string();
        assert!(error.contains(message) && !error.contains('\n'), "{error}");
    }
}

#[test]
fn settings_fill_the_typed_configuration() {
    let options = options().set("hf_overrides.a.b", "2k").set("hf-overrides", r#"{"a": {"c": 1}}"#);
    let options = options.set("max-num-scheduled-tokens", "1K").set("served_model_name", ["a", "--seed=1"]);
    let options = options.set("enable_prefix_caching", false).set("no_tensor_cores", "yes");
    let config = options.set("enable_log_requests", true).set("disable_log_requests", true).config().unwrap();
    assert_eq!(config.model.hf_overrides.unwrap()["a"], serde_json::json!({"c": 1, "b": 2000}));
    assert_eq!((config.engine.max_num_batched_tokens, config.engine.seed), (Some(1024), None));
    assert_eq!(config.api.served_model_name, ["a", "--seed=1"]);
    assert!(config.engine.no_enable_prefix_caching && config.device.no_tensor_cores && !config.log.enable_log_requests);
}

async fn finish(llm: &Llm, requests: Vec<Request>, aborted: BTreeSet<u64>) -> Vec<Output> {
    let (mut session, mut outputs) = (llm.session(), Vec::new());
    session.start(requests.into_iter().map(|request| llm.check(request).unwrap()).collect());
    session.abort(&aborted);
    while let Some(output) = session.next().await {
        outputs.push(output);
    }
    outputs
}

#[tokio::test]
async fn a_stream_adds_up_to_the_whole_output() {
    let llm = options().load().unwrap();
    let whole = finish(&llm, vec![request(1, 20)], BTreeSet::new()).await;
    let pieces = finish(&llm, vec![Request { stream: true, ..request(1, 20) }], BTreeSet::new()).await;
    let tokens: Vec<_> = pieces.iter().flat_map(|piece| piece.samples[0].tokens.clone()).collect();
    assert_eq!((whole.len(), &tokens), (1, &whole[0].samples[0].tokens));
    assert_eq!(pieces.iter().position(|piece| piece.finished), Some(pieces.len() - 1));
}

#[tokio::test]
async fn every_request_of_a_long_batch_ends_once_when_it_is_aborted() {
    let llm = options().set("max_num_seqs", 1).load().unwrap();
    let outputs = finish(&llm, vec![request(1, i64::MAX); 2100], (0..2100).collect()).await;
    assert_eq!((outputs.len(), outputs.iter().map(|output| output.id).collect()), (2100, BTreeSet::from_iter(0..2100)));
    assert_eq!(outputs.iter().find(|output| output.id == 2099).unwrap().samples[0].finish_reason, Some("abort"));
}
