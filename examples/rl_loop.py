"""Teaches a small model to answer without the letter e, by reinforcement learning through the Tinker SDK.

tokenmill serve HuggingFaceTB/SmolLM2-135M-Instruct --enable-tinker
pip install tinker==0.43.0 jinja2
python examples/rl_loop.py
"""

import argparse
import os
import statistics
import time

import tinker
from tinker import types

TOPICS = ["a garden", "a storm", "a city at night", "an old ship"]
SAMPLES, TOKENS = 8, 24


def reward(text: str) -> float:
    """The share of the words that have no e. Saying little or the same word again earns nothing."""
    words = text.lower().split()
    return len({word for word in words if "e" not in word and word.isalpha()}) / max(len(words), TOKENS / 2)


def datum(prompt: list[int], sample: types.SampledSequence, advantage: float) -> types.Datum:
    """Each position's target is the token after it, and the prompt's positions count for nothing."""
    tokens, ignored = prompt + sample.tokens, [0.0] * (len(prompt) - 1)
    inputs = {
        "target_tokens": tokens[1:],
        "logprobs": ignored + sample.logprobs,
        "advantages": ignored + [advantage] * len(sample.tokens),
    }
    return types.Datum(model_input=types.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=15)
    args = parser.parse_args()
    os.environ["TINKER_TELEMETRY"] = "0"

    address = {"base_url": args.url, "api_key": os.environ.get("VLLM_API_KEY", "tml-local")}
    service = tinker.ServiceClient(**address)
    model = tinker.RestClient(**address).get_server_capabilities().result().supported_models[0].model_name
    trainer = service.create_lora_training_client(model, rank=16, seed=1).result()
    tokenizer = trainer.get_tokenizer()
    chats = [[{"role": "user", "content": f"Describe {topic}."}] for topic in TOPICS]
    texts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) for chat in chats]
    prompts = [tokenizer.encode(text, add_special_tokens=False) for text in texts]

    began = time.monotonic()
    for step in range(args.steps):
        sampler = trainer.save_weights_and_get_sampling_client().result()
        params = types.SamplingParams(max_tokens=TOKENS, seed=step)
        groups = [sampler.sample(types.ModelInput.from_ints(prompt), SAMPLES, params) for prompt in prompts]
        batch, rewards = [], []
        for prompt, group in zip(prompts, groups, strict=True):
            samples = group.result().sequences
            answers = [tokenizer.decode(sample.tokens, skip_special_tokens=True) for sample in samples]
            scores = [reward(answer) for answer in answers]
            baseline = statistics.mean(scores)
            batch += [datum(prompt, sample, score - baseline) for sample, score in zip(samples, scores, strict=True)]
            rewards += scores
        gradients = trainer.forward_backward(batch, "importance_sampling")
        update = trainer.optim_step(types.AdamParams(learning_rate=1e-3))
        gradients.result()
        update.result()
        elapsed = time.monotonic() - began
        print(
            f"step {step:2}  {elapsed:4.0f} s  reward {statistics.mean(rewards):.2f}  {answers[0][:70]!r}", flush=True
        )
    print("saved as", trainer.save_state("no-e").result().path)


if __name__ == "__main__":
    main()
