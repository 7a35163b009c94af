"""Tells how much of Granite MoE's error from Transformers is arithmetic, and how much is near-ties among experts.

python3 benchmarks/routing.py RECORDING.json [SERVER FLAG...]      (needs: torch, transformers)

The recording is from scripts/record_references.py. Transformers runs again in float32, on the server's choices.
"""

import base64
import io
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from support import TimedServer


def served(server: TimedServer, tokens: list[int]) -> tuple[Any, Any]:
    """The logprobs of all tokens but the first, and the experts of all but the last, by token and layer."""
    choice = server.complete(tokens, 1, prompt_logprobs=0)
    logprobs = [
        scores[str(token)]["logprob"] for token, scores in zip(tokens[1:], choice["prompt_logprobs"][1:], strict=True)
    ]
    experts = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    return torch.tensor(logprobs), torch.tensor(experts[:-1].astype(np.int64))


@torch.no_grad()
def replayed(model: Any, tokens: list[int], experts: Any) -> tuple[Any, Any]:
    """The logprobs with these experts, and for each choice how far another expert's logit is above its lowest."""
    gaps: list[Any] = []

    def impose(_router: Any, _inputs: Any, outputs: Any) -> tuple[Any, Any, Any]:
        logits, chosen = outputs[0], experts[:, len(gaps)]
        own = logits.gather(1, chosen)
        gaps.append(logits.scatter(1, chosen, -torch.inf).amax(1) - own.amin(1))
        return logits, own.softmax(-1), chosen

    hooks = [layer.block_sparse_moe.router.register_forward_hook(impose) for layer in model.model.layers]
    logprobs = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
    for hook in hooks:
        hook.remove()
    return logprobs.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0], torch.stack(gaps, 1)


def summary(errors: list[Any]) -> str:
    joined = torch.cat(errors).abs()
    return f"mean {joined.mean():.4f}, 99th percentile {joined.quantile(0.99):.4f}"


def main(path: str, *flags: str) -> None:
    recording = json.loads(Path(path).read_text())
    model = AutoModelForCausalLM.from_pretrained(recording["model"], dtype=torch.float32)
    free, imposed = [], []
    with TimedServer(recording["model"], "--enable-return-routed-experts", *flags) as server:
        for index, case in enumerate(recording["cases"]):
            tokens = case["prompt"] + case["greedy"]
            ours, experts = served(server, tokens)
            theirs, gaps = replayed(model, tokens, experts)
            free.append(ours - torch.tensor(case["logprobs"]))
            imposed.append(ours - theirs)
            print(
                f"Case {index}, {gaps.numel()} choices: {summary(free[-1:])}; with our experts, {summary(imposed[-1:])}"
            )
            for token, layer in (gaps > 0).nonzero().tolist():
                print(
                    f"  Token {token}, layer {layer}: Transformers prefers another expert by {gaps[token, layer]:.6f}"
                )
    print(f"All: {summary(free)}; with our experts, {summary(imposed)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
