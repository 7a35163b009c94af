"""`LLM`: its results are the server's, bit for bit."""

import json
import random
import re
import threading
from functools import partial

import pytest
from tokenmill import LLM, SamplingParams, TextPrompt, TokensPrompt
from tokenmill.lora.request import LoRARequest
from tokenmill.sampling_params import GuidedDecodingParams, StructuredOutputsParams

import tensors
import toy
from harness import CHAT, MESSAGES, PROMPT, SMOL, SMOL_CONTEXT, at_once, until

PLAIN = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0, "max_tokens": 16}
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def smol_llm():
    llm = LLM(SMOL, max_model_len=SMOL_CONTEXT)
    yield llm
    llm.shutdown()


def ours(output):
    def values(positions):
        return positions and [{f"token_id:{id}": max(e.logprob, -9999) for id, e in p.items()} for p in positions]

    samples = [(s.text, s.token_ids, s.finish_reason, s.stop_reason, values(s.logprobs)) for s in output.outputs]
    scores = output.prompt_logprobs and [p and {str(k): vars(e) for k, e in p.items()} for p in output.prompt_logprobs]
    return output.prompt_token_ids, scores, samples


def theirs(server, prompt, **fields):
    choices = server.answer(prompt=prompt, return_token_ids=True, return_tokens_as_token_ids=True, **PLAIN | fields)
    samples = [
        (c["text"], c["token_ids"], c["finish_reason"], c["stop_reason"], (c["logprobs"] or {}).get("top_logprobs"))
        for c in choices["choices"]
    ]
    return choices["choices"][0]["prompt_token_ids"], choices["choices"][0]["prompt_logprobs"], samples


def test_the_real_model_gives_the_servers_bits(smol, smol_llm):
    cases = [
        ("The president of the United States is", {"n": 2, "seed": 7, "stop": ["is", " the"], "logprobs": 3}),
        (PROMPT, {"temperature": 0, "logprobs": 0, "prompt_logprobs": 2}),
        ("Ünïcödé 日本語 🙂", {"temperature": 0.7, "top_p": 0.9, "seed": 1, "bad_words": ["the"], "logprobs": 1}),
    ]
    outputs = smol_llm.generate([case[0] for case in cases], [SamplingParams(**case[1]) for case in cases])
    assert [ours(output) for output in outputs] == [theirs(smol, prompt, **fields) for prompt, fields in cases]
    assert [output.prompt for output in outputs] == [case[0] for case in cases]
    sample = outputs[1].outputs[0]
    assert sample.cumulative_logprob == pytest.approx(
        sum(p[id].logprob for id, p in zip(sample.token_ids, sample.logprobs, strict=True))
    )
    assert "".join(next(iter(position.values())).decoded_token for position in sample.logprobs) == sample.text


def test_a_chat_gives_the_servers_bits(smol, smol_llm):
    fields = {"seed": 3, "temperature": 0.8, "max_tokens": 20}
    for structure in (None, {"json": toy.SWITCH}):
        params = SamplingParams(
            **fields, logprobs=0, structured_outputs=structure and StructuredOutputsParams(**structure)
        )
        (output,) = smol_llm.chat(MESSAGES, params)
        reply = smol.answer(CHAT, **fields, logprobs=True, return_token_ids=True, structured_outputs=structure)
        choice, sample = reply["choices"][0], output.outputs[0]
        assert (output.prompt_token_ids, sample.token_ids) == (reply["prompt_token_ids"], choice["token_ids"])
        assert sample.text == choice["message"]["content"]
        scores = [position[id].logprob for id, position in zip(sample.token_ids, sample.logprobs, strict=True)]
        assert scores == [entry["logprob"] for entry in choice["logprobs"]["content"]]


def test_the_tokenizer_agrees_with_transformers(smol_llm):
    from transformers import AutoTokenizer

    mine, reference = smol_llm.get_tokenizer(), AutoTokenizer.from_pretrained(SMOL)
    for text in ["", " two  spaces\r\n", "<|im_start|>user 日本語 🙂<|im_end|>", "it 's 12345 ."]:
        ids = reference.encode(text)
        assert mine.encode(text) == mine(text).input_ids == ids
        assert mine.convert_ids_to_tokens(ids) == reference.convert_ids_to_tokens(ids)
        assert mine.convert_tokens_to_ids(reference.tokenize(text)) == ids
        for skip in (False, True):
            assert mine.decode(ids, skip_special_tokens=skip) == reference.decode(ids, skip_special_tokens=skip)
    for name in ["eos_token", "eos_token_id", "bos_token_id", "pad_token_id", "chat_template"]:
        assert getattr(mine, name) == getattr(reference, name)
    assert (len(mine), mine.decode(500)) == (len(reference), reference.decode(500))
    reply = [*MESSAGES, {"role": "assistant", "content": "It has"}]
    for conversation, options in [
        (MESSAGES, {"tokenize": False}),
        (MESSAGES, {"add_generation_prompt": True}),
        ([MESSAGES, reply], {}),
        (reply, {"continue_final_message": True, "tokenize": False}),
        (MESSAGES, {"chat_template": "{{ word }} {{ documents[0].t }}", "word": "w", "documents": [{"t": "x"}]}),
    ]:
        expected = reference.apply_chat_template(conversation, return_dict=False, **options)
        assert mine.apply_chat_template(conversation, **options) == expected


def random_fields(rng):
    choices = {
        "n": rng.randint(1, 3),
        "temperature": rng.uniform(0.1, 2),
        "top_p": rng.uniform(0.1, 1),
        "top_k": rng.randint(-1, 30),
        "min_p": rng.uniform(0, 0.3),
        "presence_penalty": rng.uniform(-2, 2),
        "frequency_penalty": rng.uniform(-2, 2),
        "repetition_penalty": rng.uniform(0.5, 2),
        "max_tokens": rng.randint(4, 30),
        "min_tokens": rng.randint(0, 4),
        "stop": rng.sample("abcdefghijklmnopqrstuvwxyz", 12),
        "stop_token_ids": rng.sample(range(256), 20),
        "include_stop_str_in_output": True,
        "ignore_eos": True,
        "skip_special_tokens": False,
        "logit_bias": {rng.randrange(toy.TOKENS): rng.uniform(-5, 5) for _ in range(9)},
        "allowed_token_ids": rng.sample(range(toy.VOCABULARY), 99),
        "bad_words": ["a", "Z"],
        "logprobs": rng.randint(0, 4),
        "prompt_logprobs": rng.randint(0, 2),
        "truncate_prompt_tokens": rng.randint(1, 9),
    }
    return {name: value for name, value in choices.items() if rng.random() < 0.4} | {"seed": rng.getrandbits(60)}


def test_any_parameters_give_the_servers_bits(serve, make_llm):
    rng, server = random.Random(9), serve()
    cases = [([rng.randrange(256) for _ in range(rng.randint(1, 40))], random_fields(rng)) for _ in range(80)]
    llm = make_llm(max_num_seqs=7)
    outputs = llm.generate([case[0] for case in cases], [SamplingParams(**case[1]) for case in cases])
    for output, (prompt, fields) in zip(outputs, cases, strict=True):
        assert ours(output) == theirs(server, prompt, **fields), fields


def test_a_batch_beyond_any_queue_keeps_its_order(make_llm):
    llm, prompts = make_llm(), [str(number) for number in range(5000)]
    outputs = llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
    assert [(o.request_id, o.prompt, bytes(o.prompt_token_ids).decode()) for o in outputs] == [
        (p,) * 3 for p in prompts
    ]
    assert llm.generate("next")[0].request_id == "5000"


def test_every_form_of_a_prompt(make_llm):
    llm, ids = make_llm(), list(b"a prompt that fills more than one block")
    text = bytes(ids).decode()
    forms = [text, ids, tuple(ids), TextPrompt(prompt=text), TokensPrompt(prompt_token_ids=ids)]
    alone = [ours(llm.generate(form, GREEDY)[0]) for form in forms]
    assert alone == [alone[0]] * 5 == [ours(output) for output in llm.generate(iter(forms), GREEDY)]
    salted, captioned = llm.generate([{"prompt": text, "cache_salt": "s"}, {"prompt_token_ids": ids, "prompt": "c"}])
    assert (salted.num_cached_tokens, captioned.num_cached_tokens, captioned.prompt) == (0, 32, "c")
    assert llm.reset_prefix_cache() is True and llm.generate(text)[0].num_cached_tokens == 0
    assert llm.generate([]) == llm.chat([]) == []
    for truncation, kept in [(True, ids[:3]), (None, ids[:3]), (False, ids), ("do_not_truncate", ids)]:
        (output,) = llm.generate(text, tokenization_kwargs={"truncation": truncation, "max_length": 3})
        assert output.prompt_token_ids == kept


def test_the_models_defaults_apply_only_without_parameters(make_llm, tmp_path):
    llm = make_llm(toy.write(tmp_path, {"temperature": 0.7, "top_k": 1, "max_new_tokens": 5}), max_model_len=40)
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.7, top_k=1, max_tokens=5)
    first, second = llm.generate(["x", "x"])
    assert first.outputs == second.outputs and len(first.outputs[0].token_ids) == 5
    for limit in (None, 1000):
        first, second = llm.generate(["x", "x"], SamplingParams(max_tokens=limit, ignore_eos=True))
        assert first.outputs != second.outputs and len(first.outputs[0].token_ids) == 39


def test_a_script_repeats_itself_unless_its_seed_changes(make_llm):
    runs = [[o.outputs for o in make_llm(**flags).generate(["a", "a"])] for flags in ({}, {}, {"seed": 1})]
    assert runs[0] == runs[1] != runs[2] and runs[0][0] != runs[0][1]


def test_structured_outputs(make_llm):
    def text(**fields):
        params = SamplingParams(max_tokens=60, logit_bias=toy.BRIEF, **fields)
        return llm.generate("x", params)[0].outputs[0].text

    llm = make_llm()
    for schema in (toy.SWITCH, json.dumps(toy.SWITCH)):
        assert text(structured_outputs=StructuredOutputsParams(schema, disable_any_whitespace=True)) == '{"on": true}'
    assert re.fullmatch(r"\d{5}", text(structured_outputs=StructuredOutputsParams(regex="[0-9]{5}")))
    assert text(guided_decoding=GuidedDecodingParams(choice=["to", "from"])) == "to"
    assert text(structured_outputs=StructuredOutputsParams(grammar='root ::= "a" "b"')) == "ab"


def test_a_request_that_fails_midway_fails_alone(make_llm):
    doomed = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["ab"]), allowed_token_ids=[ord("a")])
    with pytest.warns(RuntimeWarning, match=r"1 of 2 .* prompts\[0\]: The request cannot be met"):
        failed, fine = make_llm().generate(["x", "y"], [doomed, GREEDY])
    assert (failed.outputs[0].text, failed.outputs[0].finish_reason, failed.finished) == ("a", "error", True)
    assert "cannot be met" in failed.outputs[0].stop_reason and fine.outputs[0].finish_reason == "length"


def test_chat_options_reach_the_template(make_llm):
    def prompt(messages=MESSAGES, **options):
        return llm.chat(messages, GREEDY, **options)[0].prompt

    llm = make_llm(chat_template=toy.template("hermes"))
    assert prompt(tools=[toy.LAMP]) == "tool set_lamp\nuser: Describe a garden.;assistant: "
    assert prompt(chat_template="{{ word }}", chat_template_kwargs={"word": "w"}) == "w"
    assert prompt(chat_template=toy.TEMPLATE, add_generation_prompt=False) == "user: Describe a garden.\n"
    assert prompt(add_generation_prompt=False, continue_final_message=True) == "user: Describe a garden."
    assert "'type': 'text'" in prompt(chat_template_content_format="openai")
    assert [o.prompt[:7] for o in llm.chat([MESSAGES, [{"role": "system", "content": "s"}]])] == ["user: D", "system:"]


def test_adapters_give_the_servers_bits_however_few_are_kept(serve, make_llm, tmp_path):
    a, b = (LoRARequest(name, id, tensors.adapter(tmp_path / name, name)) for id, name in enumerate("ab", 1))
    server, llm = serve("--lora-modules", f"a={a.path}", f"b={b.path}"), make_llm(enable_lora=True, max_cpu_loras=1)
    fields = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 0}
    expected = {name: theirs(server, PROMPT, model=name, **fields) for name in ["a", "b", "toy"]}
    assert expected["a"] != expected["b"] != expected["toy"]
    outputs = llm.generate([PROMPT] * 4, GREEDY, lora_request=[a, b, None, a])
    assert [ours(output) for output in outputs] == [expected[name] for name in ["a", "b", "toy", "a"]]
    assert [output.lora_request for output in outputs] == [a, b, None, a]

    def run(*request, **options):
        return ours(llm.generate(PROMPT, GREEDY, lora_request=LoRARequest(*request, **options))[0])

    assert run("a", 1, b.path) == expected["b"]
    tensors.adapter(tmp_path / "b", "a")
    assert run("a", 1, b.path) == expected["b"]
    assert run("a", 1, b.path, load_inplace=True) == expected["a"]


def test_priorities_decide_the_order_of_work(make_llm):
    llm = make_llm(scheduling_policy="priority", max_num_seqs=1)
    outputs = llm.generate(["a", "b", "c"], GREEDY, priority=[2, 0, 1])
    assert [o.prompt for o in sorted(outputs, key=lambda o: o.metrics.last_token_ts)] == ["b", "c", "a"]


def test_without_text(make_llm):
    sample = make_llm().generate("x", SamplingParams(detokenize=False, logprobs=0, ignore_eos=True))[0].outputs[0]
    assert (sample.text, len(sample.token_ids), sample.logprobs[0][sample.token_ids[0]].decoded_token) == ("", 16, None)
    llm = make_llm(skip_tokenizer_init=True)
    assert len(llm.generate([1, 2], GREEDY)[0].outputs[0].token_ids) == 8
    with pytest.raises(ValueError, match="skip_tokenizer_init"):
        llm.get_tokenizer()


def test_threads_share_a_model(make_llm):
    llm, prompts = make_llm(), [[f"{thread} {at}" for at in range(20)] for thread in range(4)]
    together = at_once([partial(llm.generate, batch, GREEDY, use_tqdm=False) for batch in prompts])
    assert [list(map(ours, outputs)) for outputs in together] == [
        list(map(ours, llm.generate(b, GREEDY))) for b in prompts
    ]


def test_other_threads_run_during_a_batch_and_can_end_it(make_llm):
    def stop_it():
        until(lambda: any(m.name == "vllm:generation_tokens" and m.value for m in llm.get_metrics()))
        llm.shutdown()

    llm = make_llm()
    thread = threading.Thread(target=stop_it)
    thread.start()
    with pytest.raises(RuntimeError, match="shut down"):
        llm.generate("x", SamplingParams(**toy.ENDLESS))
    thread.join()


def test_the_progress_bar(make_llm, capsys):
    from tqdm import tqdm

    llm = make_llm()
    llm.generate(["a", "b"], use_tqdm=False)
    assert capsys.readouterr().err == ""
    llm.generate(["a", "b"])
    assert re.search(r"Processed prompts: 100%.* 2/2 .*est. speed input: [\d.]+ toks/s", capsys.readouterr().err)
    llm.generate("a", use_tqdm=partial(tqdm, unit="question"))
    assert "question" in capsys.readouterr().err


@pytest.mark.parametrize("level", [0, 1, 2])
def test_sleep_changes_no_bit(make_llm, tmp_path, level):
    llm, adapters = make_llm(), [None, LoRARequest("a", 1, tensors.adapter(tmp_path, "a"))]
    before = llm.generate([PROMPT] * 2, GREEDY, lora_request=adapters)
    llm.sleep(level=level)
    assert llm.is_sleeping()
    with pytest.raises(RuntimeError, match="wake_up"):
        llm.generate(PROMPT)
    assert llm.wake_up(tags=["weights"]) and llm.wake_up(tags=["kv_cache"]) and not llm.is_sleeping()
    after = llm.generate([PROMPT] * 2, GREEDY, lora_request=adapters)
    assert list(map(ours, after)) == list(map(ours, before))
    assert [output.num_cached_tokens for output in after] == [0 if level else 32] * 2


def test_a_greedy_call_leaves_the_callers_parameters_alone(make_llm):
    params = SamplingParams(top_p=0.5, top_k=5)
    params.temperature = 0
    make_llm().generate("ab", params)
    assert (params.top_p, params.top_k) == (0.5, 5)


def test_a_servers_queue_limits_fail_no_prompt(make_llm):
    llm = make_llm(max_num_seqs=2, max_num_queued_reqs=2, max_num_queued_tokens=4)
    assert {output.outputs[0].finish_reason for output in llm.generate(["abc"] * 50, GREEDY)} == {"length"}


def test_a_callback_cannot_generate_and_the_call_goes_on(make_llm):
    def nested(*_):
        with pytest.raises(RuntimeError, match="callback"):
            llm.generate("x")

    llm = make_llm(on_step=nested)
    assert len(llm.generate("ab", GREEDY)[0].outputs[0].token_ids) == 8
    tokenizer = llm.get_tokenizer()
    assert [tokenizer.get_vocab()[piece] for piece in tokenizer.tokenize("ab")] == tokenizer(
        "ab", padding=False
    ).input_ids
