"""What each sampling field does."""

import json
from functools import partial

import pytest

import toy
from harness import CHAT, COMPLETIONS, PROMPT, at_once, choices_of, text_of

TWO_LETTERS = {"allowed_token_ids": [ord("a"), ord("b")], "prompt": "xyz"}


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_every_choice_ends_exactly_once(serve, route):
    server, prompts = serve(), ["one", "another"] if route == COMPLETIONS else ["unused"]
    fields = {"prompt": prompts, "n": 3, "temperature": 1, "return_token_ids": True, "max_tokens": 100}
    for seed in range(10):
        whole, chunks = server.answer(route, seed=seed, **fields), server.stream(route, seed=seed, **fields)
        assert [choice["index"] for choice in whole["choices"]] == list(range(3 * len(prompts)))
        assert whole["usage"]["completion_tokens"] == sum(len(choice["token_ids"]) for choice in whole["choices"])
        for index, choice in enumerate(whole["choices"]):
            pieces = choices_of(chunks, index)
            assert text_of(*pieces) == text_of(choice)
            assert [piece["finish_reason"] for piece in pieces if piece["finish_reason"]] == [choice["finish_reason"]]
            if route == COMPLETIONS:
                assert bytes(choice["prompt_token_ids"]).decode() == prompts[index // 3]
                assert whole["usage"]["prompt_tokens"] == len("".join(prompts))


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_a_seed_decides_the_sample(serve, route):
    server = serve()
    sample = partial(server.ids, route, temperature=1)
    samples = [tuple(sample(seed=seed)) for seed in [*range(8), 2**63 - 1]]
    assert samples == [tuple(sample(seed=seed)) for seed in [*range(8), 2**63 - 1]]
    assert len(set(samples)) == 9
    assert len({tuple(sample(seed=-1)) for _ in range(3)}) > 1
    assert len({text_of(choice) for choice in server.answer(route, temperature=1, seed=1, n=4)["choices"]}) == 4
    assert server.refusal(route, seed=2**64)["param"] == "body.seed"


def test_the_seed_flag_makes_a_run_repeatable(serve):
    first, second, other = (serve("--seed", seed).ids(temperature=1) for seed in (3, 3, 4))
    assert first == second != other


def test_neither_neighbours_nor_the_cache_change_an_answer(smol):
    ask = partial(smol.choice, prompt=list(range(2000, 2300)), logprobs=5, max_tokens=6)
    cold = ask()
    assert ask() == cold
    for crowd in (7, 63):
        others = [partial(smol.choice, prompt=[500 + at] * (1 + at % 13), max_tokens=1 + at % 9) for at in range(crowd)]
        assert at_once([partial(ask, cache_salt=f"crowd {crowd}"), *others])[0] == cold


def test_the_output_limit_is_exact(smol):
    text = smol.text()
    for limit in (0, 1, 2, 3):
        answer = smol.answer(max_tokens=limit)
        assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (limit, "length")
        assert text.startswith(answer["choices"][0]["text"])
    assert len(smol.ids(CHAT, max_tokens=None, max_completion_tokens=2)) == 2
    assert len(smol.ids(CHAT, max_tokens=5, max_completion_tokens=2)) == 2
    assert len(smol.ids(max_tokens=None)) == 16


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_the_narrowest_truncation_is_greedy(serve, narrow):
    sample = partial(serve().ids, seed=1)
    assert sample(temperature=2, **narrow) == sample() != sample(temperature=2)


def test_penalties_follow_their_formulas(serve):
    server = serve("--logprobs-mode", "processed_logits")

    def logit_of_a(prompt, limit, **penalty):
        choice = server.choice(prompt=prompt, max_tokens=limit, logit_bias=toy.favour("a"), logprobs=0, **penalty)
        return choice["logprobs"]["token_logprobs"][-1]

    fourth, first = logit_of_a("a", 4), logit_of_a("a", 1)
    assert logit_of_a("a", 4, presence_penalty=1.5) == pytest.approx(fourth - 1.5)
    assert logit_of_a("a", 4, frequency_penalty=1.5) == pytest.approx(fourth - 4.5)
    assert logit_of_a("a", 1, presence_penalty=2, frequency_penalty=2) == first
    assert logit_of_a("a", 1, repetition_penalty=2) == pytest.approx(first / 2)


def test_logit_bias_moves_only_its_own_request(smol):
    usual = smol.ids()
    biases = [{"1000": 100}, {"1000": 1e9}, {str(usual[0]): -100}, {}]
    forced, clamped, banned, neighbour = at_once([partial(smol.ids, logit_bias=bias) for bias in biases])
    assert forced == clamped == [1000] * 12
    assert banned[0] != usual[0]
    assert neighbour == usual


def test_allowed_tokens_and_bad_words(serve):
    text = partial(serve().text, logit_bias=toy.favour("c", "a", "b"), max_tokens=6, **TWO_LETTERS)
    assert text() == "aaaaaa"
    assert text(bad_words=["aaa"]) == "aabaab"
    assert text(bad_words=["a"]) == "bbbbbb"


def test_what_ends_an_output(serve):
    server = serve()

    def ending(*favoured, **fields):
        choice = server.choice(logit_bias=toy.favour(*favoured), max_tokens=4, return_token_ids=True, **fields)
        return choice["text"], len(choice["token_ids"]), choice["finish_reason"], choice["stop_reason"]

    assert ending("<end>") == ("", 1, "stop", None)
    assert ending("<end>", "a", min_tokens=2) == ("aa", 3, "stop", None)
    assert ending("<end>", ignore_eos=True) == ("", 4, "length", None)
    assert ending("<end>", ignore_eos=True, skip_special_tokens=False) == ("<end>" * 4, 4, "length", None)
    assert ending("a", stop_token_ids=[97], ignore_eos=True) == ("", 1, "stop", 97)
    assert ending("a", stop_token_ids=[97], include_stop_str_in_output=True) == ("a", 1, "stop", 97)
    assert ending("a", "b", stop_token_ids=[97], min_tokens=1) == ("b", 2, "stop", 97)
    assert ending("a", stop="aa", include_stop_str_in_output=True) == ("aa", 2, "stop", "aa")


def test_a_prompt_is_truncated_on_request(serve):
    server = serve("--max-model-len", 16)

    def kept(**fields):
        return bytes(server.choice(return_token_ids=True, **fields)["prompt_token_ids"]).decode()

    assert kept(truncate_prompt_tokens=3) == PROMPT[-3:]
    assert kept(truncate_prompt_tokens=3, truncation_side="right") == PROMPT[:3]
    assert kept(truncate_prompt_tokens=-1, max_tokens=5) == PROMPT[-11:]


def test_text_is_left_out_or_spaced_on_request(serve):
    server, ends = serve(), {"logit_bias": toy.favour("<end>"), "ignore_eos": True, "skip_special_tokens": False}
    assert server.text(max_tokens=2, spaces_between_special_tokens=True, **ends) == "<end> <end>"
    assert server.text(max_tokens=2, spaces_between_special_tokens=False, **ends) == "<end><end>"
    bare = server.choice(detokenize=False, return_token_ids=True)
    assert (bare["text"], bare["token_ids"]) == ("", server.ids())
    assert server.refusal(detokenize=False, stop="a")["param"] == "stop"


def test_tokens_that_only_the_tokenizers_config_lists_are_known(serve, tmp_path):
    model = toy.write(tmp_path)
    config = json.loads((model / "tokenizer_config.json").read_text())
    config["added_tokens_decoder"] = {str(toy.TOKENS): {"content": "<late>", "special": True}}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    assert serve(model=model).tokenize("a<late>") == [ord("a"), toy.TOKENS]


def test_only_equal_salts_share_the_cache(serve):
    server = serve("--enable-prompt-tokens-details")
    usages = [server.answer(prompt="x" * 40, cache_salt=salt)["usage"] for salt in ("a", "a", "b", None)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 32, 0, 0]


def test_the_models_generation_config_gives_defaults(serve, tmp_path):
    model = toy.write(tmp_path, {"top_k": 1, "max_new_tokens": 5, "eos_token_id": [toy.token("<end>"), 300]})
    own, plain = serve(model=model), serve("--generation-config", "vllm", model=model)
    fields = {"temperature": None, "max_tokens": None, "seed": 1, "ignore_eos": True}
    assert own.ids(CHAT, **fields) == plain.ids(CHAT, max_tokens=5, ignore_eos=True)
    assert own.ids(CHAT, **fields | {"top_k": 0, "max_tokens": 9}) == plain.ids(CHAT, **fields | {"max_tokens": 9})
    assert own.choice(logit_bias={"300": 100})["stop_reason"] == 300


def test_tokens_that_the_model_suppresses_are_never_drawn(serve, tmp_path):
    model = toy.write(tmp_path, {"suppress_tokens": [300]})
    fields = {"max_tokens": 1, "logit_bias": {"300": 100, "301": 50}, "bad_words": ["x"]}
    assert serve(model=model).ids(**fields) == [301]
    assert serve("--generation-config", "vllm", model=model).ids(**fields) == [300]


def test_the_operators_output_limit_is_a_cap(serve, tmp_path):
    limit = {"max_new_tokens": 5}
    for flags in [
        ("--override-generation-config", json.dumps(limit)),
        ("--generation-config", toy.write(tmp_path, limit)),
    ]:
        assert len(serve(*flags).ids(ignore_eos=True)) == 5
