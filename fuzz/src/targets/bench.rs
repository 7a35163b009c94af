//! What `bench` and `report` read.

use serde_json::{Value, json};

use super::owned;

fn lines(values: &[Value]) -> String {
    values.iter().map(|value| format!("{value}\n")).collect()
}

pub fn chunk_seeds() -> Vec<Vec<u8>> {
    let delta = |delta| json!({"choices": [{"delta": delta, "finish_reason": null}], "error": null, "message": "m"});
    let usage = json!({"prompt_tokens": 9, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 4}});
    let chat = [
        delta(json!({"role": "assistant", "content": ""})),
        delta(json!({"reasoning": "hm"})),
        delta(json!({"content": "é", "tool_calls": [{"function": {"arguments": "{}"}}]})),
        json!({"choices": [], "usage": usage}),
    ];
    owned([lines(&chat) + "[DONE]", json!({"choices": [{"text": "abort", "finish_reason": "length"}]}).to_string()])
}

pub fn data_set_seeds() -> Vec<Vec<u8>> {
    let entries = [
        json!({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": " "}]}),
        json!({"body": {"messages": [{"role": "system", "content": "s"}, {"role": "user", "content": [{"text": "é"}]}]}}),
        json!({"question": "q", "id": 1}),
        json!("plain"),
    ];
    owned([lines(&entries), json!(entries).to_string()])
}

pub fn report_seeds() -> Vec<Vec<u8>> {
    const HOSTILE: &str = "=<script>\n\"|";
    let step = |id: &str, users: u32, rate: Option<f64>| {
        let times = json!({"p50": 2 * users, "p99": 90 * users, "avg": 3.5});
        json!({
            "id": id, "executor_type": "ConstantVUs", "config": {"max_vus": users, "duration_secs": 1.0, "rate": rate},
            "total_requests": 5, "successful_requests": 4, "failed_requests": 1, "total_tokens": 40,
            "total_tokens_sent": 80, "token_throughput_secs": 40 * users, "request_rate": 4.0, "duration_ms": 1100,
            "time_to_first_token_ms": times, "inter_token_latency_ms": {}, "e2e_latency_ms": times,
            "dropped_requests": 1, "errors": {HOSTILE: 1},
        })
    };
    let run = |steps: &[Value]| json!({"config": {"run_id": HOSTILE, "meta": {"a": [1.5]}}, "results": steps, "status": "failed"});
    let runs = [run(&[step("a", 1, None), step(HOSTILE, 8, None)]), run(&[step("a", 2, Some(0.5))])];
    let line = |kind: &str, ok: bool| {
        json!({
            "kind": kind, "case_idx": 0, "repeat": u8::from(ok), "n_prompts": 1, "n_samples": 2, "prompt_logprobs": 1,
            "prompt_reuse": "same_prompt", "ok": ok, "error": HOSTILE, "batch_wall_s": 0.5, "output_tokens": 8,
            "prompt_len": 16, "cached_tokens": 4,
        })
    };
    let sweep =
        [json!({"kind": "meta", "label": "l"}), line("case", true), line("request", true), line("request", false)];
    owned([lines(&runs), lines(&sweep) + "{\"kind"])
}
