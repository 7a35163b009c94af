"""The statistics of requests and steps, and the metrics."""

import time

import pytest
from tokenmill import SamplingParams
from tokenmill.v1.metrics.loggers import StatLoggerBase
from tokenmill.v1.metrics.reader import Counter, Gauge, Histogram, Vector

import toy

FULL = {"ignore_eos": True, "seed": 1}


def test_a_request_has_its_times_on_pythons_clocks(make_llm):
    llm = make_llm(max_num_seqs=1)
    before = time.time(), time.monotonic()
    first, second = (output.metrics for output in llm.generate(["a", "b"], SamplingParams(max_tokens=30, **FULL)))
    assert before[0] <= first.arrival_time <= time.time()
    times = [before[1], first.queued_ts, first.scheduled_ts, first.first_token_ts, first.last_token_ts]
    times += [second.scheduled_ts, second.first_token_ts, second.last_token_ts, time.monotonic()]
    assert times == sorted(set(times))
    assert second.first_token_latency == pytest.approx(second.first_token_ts - second.queued_ts, abs=1e-6)
    assert first.num_generation_tokens == 30


def test_the_steps_add_up_to_the_batch(make_llm):
    class Logger(StatLoggerBase):
        def __init__(self, vllm_config, engine_index=0):
            assert (vllm_config.load_format, engine_index) == ("dummy", 0)

        def record(self, scheduler_stats, iteration_stats):
            logged.append((scheduler_stats, iteration_stats))

    steps, logged = [], []
    llm = make_llm(on_step=lambda *stats: steps.append(stats), stat_loggers=[Logger])
    for _ in range(2):
        llm.generate("x" * 40, SamplingParams(n=2, max_tokens=5, **FULL))
    assert steps == logged
    schedulers, iterations = zip(*steps, strict=True)
    assert [scheduler.step_counter for scheduler in schedulers] == list(range(len(steps)))
    lookups = [scheduler.prefix_cache_stats for scheduler in schedulers if scheduler.prefix_cache_stats.requests]
    assert [(lookup.queries, lookup.hits) for lookup in lookups] == [(40, 0), (40, 32)]
    assert max(s.num_running_reqs for s in schedulers) == 2 and schedulers[-1].num_running_reqs == 0
    assert max(s.kv_cache_usage for s in schedulers) > 0 == schedulers[-1].kv_cache_usage
    assert sum(i.num_generation_tokens for i in iterations) == 20
    assert sum(i.prompt_token_stats.computed for i in iterations) == 48
    assert sum(len(i.time_to_first_tokens_iter) for i in iterations) == 4
    assert sum(len(i.time_per_output_tokens_iter) for i in iterations) == 16
    assert [end.finish_reason for i in iterations for end in i.finished_requests] == ["length"] * 4
    assert repr(schedulers[-1]) == (
        f"SchedulerStats(num_running_reqs=0, num_waiting_reqs=0, step_counter={len(steps) - 1}, current_wave=0, "
        "kv_cache_usage=0.0, prefix_cache_stats=PrefixCacheStats(reset=False, requests=0, queries=0, hits=0, "
        "preempted_requests=0, preempted_queries=0, preempted_hits=0), spec_decoding_stats=None, "
        "kv_connector_stats=None, num_corrupted_reqs=0)"
    )


def test_preemptions_are_counted_for_each_request(make_llm):
    steps = []
    llm = make_llm(num_gpu_blocks_override=40, max_model_len=600, on_step=lambda _, step: steps.append(step))
    outputs = llm.generate(list("abcdef"), SamplingParams(max_tokens=400, **FULL))
    assert sum(o.metrics.num_preemptions for o in outputs) == sum(step.num_preempted_reqs for step in steps) > 0


def test_a_callback_that_raises_ends_the_batch_and_not_the_model(make_llm):
    def watch(*_):
        if armed:
            raise LookupError

    armed, llm = True, make_llm(on_step=watch, max_num_seqs=1)
    with pytest.raises(LookupError):
        llm.generate("a", SamplingParams(**toy.ENDLESS))
    armed = False
    assert llm.generate("b")[0].finished


def test_metrics_are_objects(make_llm):
    def named(name):
        (metric,) = [metric for metric in metrics if metric.name == f"vllm:{name}"]
        return metric

    name, steps = 'a "name" \\ {with}\nsigns', []
    speculation = {"method": "ngram", "num_speculative_tokens": 3}
    llm = make_llm(served_model_name=name, speculative_config=speculation, on_step=lambda step, _: steps.append(step))
    llm.generate("aaaaaaaa", SamplingParams(temperature=0, logit_bias=toy.favour("a"), max_tokens=40))
    metrics, labels = llm.get_metrics(), {"engine": "0", "model_name": name}
    assert named("generation_tokens") == Counter("vllm:generation_tokens", labels, 40)
    assert named("num_requests_running") == Gauge("vllm:num_requests_running", labels, 0.0)
    lengths = named("request_prompt_tokens")
    assert isinstance(lengths, Histogram) and (lengths.count, lengths.sum) == (1, 8.0)
    assert (lengths.buckets["5.0"], lengths.buckets["10.0"], lengths.buckets["+Inf"]) == (0, 1, 1)
    accepted = named("spec_decode_num_accepted_tokens_per_pos")
    drafts = [step.spec_decoding_stats.num_accepted_tokens_per_pos for step in steps if step.spec_decoding_stats]
    assert isinstance(accepted, Vector) and accepted.values == [sum(at) for at in zip(*drafts, strict=True)]
    assert len(accepted.values) == 3 and accepted.values[0] > 0
