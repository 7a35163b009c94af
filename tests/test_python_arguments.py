"""The package's types, and what wrong arguments get."""

import copy
import pickle
import re
from dataclasses import fields

import numpy
import pytest
from tokenmill import LLM, AsyncEngineArgs, EngineArgs, LoRARequest, SamplingParams, StructuredOutputsParams, _native

import toy
from harness import MESSAGES


@pytest.mark.parametrize(
    ("name", "wrong_type", "wrong_value"),
    [
        ("n", 1.0, 0),
        ("n", True, 10**6),
        ("temperature", "0.5", -1),
        ("temperature", None, float("nan")),
        ("top_p", [1], 0),
        ("top_k", 0.5, -2),
        ("min_p", "", 1.5),
        ("presence_penalty", 1j, 3),
        ("repetition_penalty", None, float("inf")),
        ("seed", "7", 2**63),
        ("max_tokens", 1e3, -1),
        ("min_tokens", None, 17),
        ("stop", 5, ""),
        ("stop", [b"a"], ["\ud800"]),
        ("stop_token_ids", 2, [-1]),
        ("bad_words", "word", [""]),
        ("logprobs", "5", -2),
        ("logit_bias", [1], {1: float("nan")}),
        ("logit_bias", {"a": 1}, {-1: 1}),
        ("structured_outputs", {"regex": "a"}, None),
        ("ignore_eos", "False", None),
        ("output_kind", 1, None),
        ("temprature", 1, None),
        ("logits_processors", None, [print]),
        ("best_of", None, 3),
    ],
)
def test_wrong_sampling_parameters_are_named(name, wrong_type, wrong_value):
    for kind, value in [(TypeError, wrong_type), (ValueError, wrong_value)]:
        if value is not None:
            with pytest.raises(kind, match=rf"\b{name}\b"):
                SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        (TypeError, {"max_model_length": 5}, "max_model_length"),
        (TypeError, {"port": None}, "port"),
        (TypeError, {"hf_overrides": lambda config: config}, "hf_overrides"),
        (TypeError, {"on_step": 1}, "on_step"),
        (ValueError, {"max_model_len": "long"}, "'long' for 'max_model_len"),
        (ValueError, {"max_num_seqs": -1}, "max_num_seqs"),
        (ValueError, {"max_num_seqs": 0}, "max_num_seqs"),
        (ValueError, {"gpu_memory_utilization": 2}, "gpu_memory_utilization"),
        (ValueError, {"dtype": "int3"}, "dtype"),
        (ValueError, {"enforce_eager": "maybe"}, "enforce_eager"),
        (ValueError, {"pipeline_parallel_size": 2}, "^pipeline_parallel_size 2 is not supported"),
        (ValueError, {"enable_prompt_embeds": True}, "enable_prompt_embeds"),
    ],
)
def test_wrong_keywords_are_named(make_llm, kind, flags, message):
    with pytest.raises(kind, match=message):
        make_llm(**flags)


def test_a_wrong_model_is_named(tmp_path):
    with pytest.raises(ValueError, match=re.escape(str(tmp_path))):
        LLM(tmp_path)
    with pytest.raises(TypeError, match="model"):
        LLM(None)


def test_the_keywords_of_a_gpu_script_are_taken(make_llm):
    llm = make_llm(
        tensor_parallel_size=1,
        dtype="bfloat16",
        quantization=None,
        trust_remote_code=True,
        enforce_eager=False,
        gpu_memory_utilization=0.9,
        swap_space=4,
        enable_prefix_caching=False,
        enable_chunked_prefill=True,
        max_model_len=numpy.int64(64),
        hf_token=True,
        hf_overrides={"rope_theta": 1e6},
        compilation_config={"level": 3},
        limit_mm_per_prompt={"image": 0},
        allowed_local_media_path="",
        enable_sleep_mode=True,
    )
    outputs = [llm.generate("x" * 40, SamplingParams(max_tokens=None, ignore_eos=True))[0] for _ in range(2)]
    assert [(len(output.outputs[0].token_ids), output.num_cached_tokens) for output in outputs] == [(24, 0)] * 2


def test_one_wrong_argument_stops_the_batch_before_any_work(make_llm, tmp_path):
    steps, changed = [], SamplingParams()
    changed.top_p = 7
    llm, fine = make_llm(max_model_len=64, on_step=lambda *stats: steps.append(stats)), ["a", "b"]
    impossible = SamplingParams(structured_outputs=StructuredOutputsParams(regex="("))
    for kind, message, call in [
        (TypeError, r"prompts\[2\]", lambda: llm.generate([*fine, None])),
        (TypeError, "prompts", lambda: llm.generate(b"bytes")),
        (TypeError, r"prompts\[2\]\[1\]", lambda: llm.generate([*fine, [1, 2.0]])),
        (ValueError, r"prompts\[2\].* empty", lambda: llm.generate([*fine, ""])),
        (ValueError, r"prompts\[2\].* surrogate", lambda: llm.generate([*fine, "\udc80"])),
        (ValueError, r"prompts\[2\].* maximum context length is 64", lambda: llm.generate([*fine, "x" * 65])),
        (ValueError, r"prompts\[2\].* out of vocabulary", lambda: llm.generate([*fine, [toy.VOCABULARY]])),
        (TypeError, "multi_modal_data", lambda: llm.generate({"prompt": "a", "multi_modal_data": {"image": 1}})),
        (ValueError, "cache_salt", lambda: llm.generate({"prompt": "a", "cache_salt": ""})),
        (TypeError, "sampling_params", lambda: llm.generate(fine, {"temperature": 0})),
        (ValueError, "sampling_params has 1 entries, for 2", lambda: llm.generate(fine, [SamplingParams()])),
        (ValueError, "top_p", lambda: llm.generate(fine, [SamplingParams(), changed])),
        (ValueError, "logprobs .* max_logprobs", lambda: llm.generate(fine, SamplingParams(logprobs=21))),
        (ValueError, r"prompts\[1\].*structured_outputs", lambda: llm.generate(fine, [SamplingParams(), impossible])),
        (ValueError, "exactly one .* regex and choice", lambda: StructuredOutputsParams(regex="a", choice=["a"])),
        (TypeError, "lora_request", lambda: llm.generate(fine, lora_request="name")),
        (ValueError, "lora_path", lambda: llm.generate(fine, lora_request=[None, LoRARequest("a", 1, tmp_path)])),
        (ValueError, "lora_int_id", lambda: LoRARequest("a", 0, "path")),
        (TypeError, r"priority\[1\]", lambda: llm.generate(fine, priority=[0, "high"])),
        (TypeError, "use_tqdm", lambda: llm.generate(fine, use_tqdm="no")),
        (ValueError, "padding", lambda: llm.generate(fine, tokenization_kwargs={"padding": True})),
        (TypeError, "messages", lambda: llm.chat("hello")),
        (TypeError, r"messages\[1\]\[0\]", lambda: llm.chat([MESSAGES, ["hello"]])),
        (ValueError, r"messages\[1\].*role", lambda: llm.chat([MESSAGES, [{"content": "hello"}]])),
        (TypeError, r"tools\[0\]", lambda: llm.chat(MESSAGES, tools=[print])),
        (ValueError, "chat_template", lambda: llm.chat(MESSAGES, chat_template="{% if")),
        (ValueError, "continue_final_message", lambda: llm.chat(MESSAGES, continue_final_message=True)),
        (ValueError, "level", lambda: llm.sleep(level=3)),
        (ValueError, "mode", lambda: llm.sleep(mode="nap")),
        (ValueError, r"tags\[0\]", lambda: llm.wake_up(["everything"])),
        (TypeError, "text", lambda: llm.get_tokenizer().encode(["a"])),
        (ValueError, r"token_ids\[0\]", lambda: llm.get_tokenizer().decode([-100])),
        (ValueError, "return_tensors", lambda: llm.get_tokenizer().apply_chat_template(MESSAGES, return_tensors="pt")),
    ]:
        with pytest.raises(kind, match=message):
            call()
    assert llm.generate("a", SamplingParams(max_tokens=1))[0].request_id == "0"
    assert sum(iteration.num_prompt_tokens for _, iteration in steps) == 1


def test_any_value_in_any_field_works_or_is_refused_by_name(make_llm):
    odd = [None, True, -1, 0, 1, 2, 2**31, 2**64, 10**400, 0.5, 1e300, float("nan"), "", "a", "\0", b"a", object()]
    odd += [[], [None], [1], ["a"], [2**32], {}, {1: 1}, {"a": []}, {2**31: 1}, numpy.float32(0.5), numpy.arange(3)]
    llm = make_llm(max_model_len=8)
    for name in [field.name for field in fields(SamplingParams)]:
        for value in odd:
            try:
                (output,) = llm.generate("a", SamplingParams(**{name: value}), use_tqdm=False)
                assert output.outputs[0].finish_reason in ("stop", "length")
            except (TypeError, ValueError) as error:
                assert name in str(error), (value, error)


def test_numpy_values_are_numbers(make_llm):
    llm, ids = make_llm(), [5, 4, 3]
    plain = llm.generate([ids], SamplingParams(seed=1, top_p=0.5, max_tokens=3))
    params = SamplingParams(seed=numpy.int64(1), top_p=numpy.float32(0.5), max_tokens=numpy.int32(3))
    for prompts in (
        numpy.array([ids]),
        numpy.array(ids),
        list(numpy.array(ids)),
        {"prompt_token_ids": numpy.array(ids)},
    ):
        assert [output.outputs for output in llm.generate(prompts, params)] == [plain[0].outputs]


def test_parameters_and_outputs_pickle(make_llm):
    structure = StructuredOutputsParams(json=toy.SWITCH)
    params = SamplingParams(n=2, stop="is", logprobs=1, prompt_logprobs=1, structured_outputs=structure)
    outputs = make_llm().generate("ab", params)
    for value in [params, outputs, LoRARequest("a", 1, "path"), EngineArgs("m", seed=1), AsyncEngineArgs("m")]:
        for again in (pickle.loads(pickle.dumps(value)), copy.deepcopy(value)):
            assert again == value and repr(again) == repr(value) and again is not value


def test_they_print_as_in_vllm(make_llm):
    params = SamplingParams(temperature=0, top_p=0.5, stop="b", logit_bias=toy.favour("a", "b"), bad_words=["aaa"])
    assert repr(params) == (
        "SamplingParams(n=1, presence_penalty=0.0, frequency_penalty=0.0, repetition_penalty=1.0, temperature=0.0, "
        "watermarking=None, top_p=1.0, top_k=0, min_p=0.0, seed=None, stop=['b'], stop_token_ids=[], "
        "bad_words=['aaa'], thinking_token_budget=None, include_stop_str_in_output=False, ignore_eos=False, "
        "max_tokens=16, min_tokens=0, logprobs=None, prompt_logprobs=None, skip_special_tokens=True, "
        "spaces_between_special_tokens=None, structured_outputs=None, extra_args=None)"
    )
    assert re.sub(r"\d+\.\d+(e-\d+)?", "T", repr(make_llm().generate("x", params)[0])) == (
        "RequestOutput(request_id=0, prompt='x', prompt_token_ids=[120], encoder_prompt=None, "
        "encoder_prompt_token_ids=None, prompt_logprobs=None, outputs=[CompletionOutput(index=0, text='aa', "
        "token_ids=[97, 97, 98], cumulative_logprob=None, logprobs=None, finish_reason=stop, stop_reason=b)], "
        "finished=True, metrics=RequestStateStats(num_generation_tokens=3, num_preemptions=0, arrival_time=T, "
        "queued_ts=T, scheduled_ts=T, first_token_ts=T, last_token_ts=T, first_token_latency=T, is_corrupted=False), "
        "lora_request=None, num_cached_tokens=0, multi_modal_placeholders={})"
    )


@pytest.mark.parametrize("on_a_thread", [False, True])
def test_a_panic_is_an_ordinary_exception(make_llm, on_a_thread):
    llm = make_llm()
    with pytest.raises(RuntimeError, match="internal error: on purpose"):
        _native.panic_on_purpose(on_a_thread)
    assert llm.generate("a")[0].finished
