"""What the load generator sends."""

import json
import random

import pytest

from harness import SMOL, until


def burst(count):
    return ["-b", "throughput", "-m", count, "-d", "1us", "-w", 0]


def test_synthetic_prompts_differ_from_their_start_and_from_other_runs(bench, mock):
    server = mock()
    for seed in [[], [], ["--seed", 5], ["--seed", 5]]:
        bench(server.url, *burst(40), "--prompt-options", "min_tokens=20,max_tokens=23", *seed).end()
    prompts = server.prompts()
    assert len({prompt[:8] for prompt in prompts[:120]}) == 120 and set(prompts[80:120]) == set(prompts[120:])
    assert {len(prompt) for prompt in prompts} == {20, 21, 22, 23}


def test_prompts_have_exactly_the_tokens_that_the_server_counts(bench, mock, smol, tmp_path):
    draw, pieces = random.Random(1), ["naïve", " ", "\n\n", "模型", "🙂", " the", "12", "=>", "\t", "don't", "Ω"]
    texts = ["".join(draw.choices(pieces, k=200)) for _ in range(30)]
    (tmp_path / "texts.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in [*texts, "Too short."]))
    server, flags = mock(), [*burst(40), "--prompt-options", "num_tokens=64"]
    bench(server.url, *flags, tokenizer=SMOL).end()
    bench(server.url, *flags, "--dataset-file", tmp_path / "texts.jsonl", tokenizer=SMOL).end()
    prompts = server.prompts()
    assert {len(smol.tokenize(prompt)) for prompt in prompts} == {64} and len(set(prompts)) == 80
    assert all(any(text.startswith(prompt[8:30]) for text in texts) for prompt in prompts[40:])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_sharegpt_file_is_filtered_and_reused_only_when_asked(bench, mock, tmp_path, encoding):
    texts = ["Où est la gare ?", "What is a mill?", "Hi", "Far too long. " * 9]
    entries = [{"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "No."}]} for text in texts]
    saved = json.dumps([*entries, {"conversations": []}], ensure_ascii=False, indent=1)
    (tmp_path / "chats.json").write_text(saved, encoding, newline="\r\n")
    server, flags = mock(), [*burst(6), "--dataset", tmp_path, "--dataset-file", "chats.json", "--prompt-options"]

    assert "1 of the 5 entries" in bench(server.url, *flags, "min_tokens=10,max_tokens=40").end().said
    assert "only" not in bench(server.url, *flags, "min_tokens=10,max_tokens=40", "--reuse-prompts", 2).end().said
    tagged, reused = server.prompts()[:6], server.prompts()[6:]
    assert len(set(tagged)) == 6 and sorted(prompt[8:] for prompt in tagged) == sorted(reused) == sorted(texts[:2] * 3)
    assert "has only 2" in bench(server.url, *flags, "min_tokens=10,max_tokens=40", "--reuse-prompts", 3).end().said
    assert "no prompt in the file has 500 tokens or more" in bench(server.url, *flags, "num_tokens=500").end(1).said


@pytest.mark.parametrize(("text", "cause"), [('{"prompt": "a"}\n{"prompt" "b"}', "line 2"), ('{"q": "a"}', "`prompt`")])
def test_an_unusable_file_is_refused_with_the_cause(bench, mock, tmp_path, text, cause):
    (tmp_path / "prompts.jsonl").write_text(text)
    assert cause in bench(mock().url, "--dataset", tmp_path / "prompts.jsonl").end(1).said


def test_a_later_turn_holds_the_reply_to_the_earlier_one(bench, mock):
    server = mock(script=["ok", "ok", "ok", "hang"])
    flags = ["-b", "throughput", "-m", 1, "-w", 0, "--turns", 2, "--prompt-options", "num_tokens=10"]
    running = bench(server.url, *flags, "--extra-body", '{"temperature": 0.5, "stream_options": null}')
    until(lambda: len(server.seen()) == 4)
    running.process.terminate()
    assert running.end(143).steps[0]["total_tokens_sent"] == 10 + (10 + 4 + 10) + 10
    first, second, third, _ = (request["body"] for request in server.seen())
    assert second["messages"][:2] == [*first["messages"], {"role": "assistant", "content": "aaaa"}]
    assert len(third["messages"]) == 1 and first.keys() == {"model", "messages", "temperature", "stream"}
    assert first["temperature"] == 0.5
