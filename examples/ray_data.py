"""Completes every prompt of a JSON Lines file, on as many engines as a Ray cluster has room for.

pip install '.[ray]'
python examples/ray_data.py HuggingFaceTB/SmolLM2-135M-Instruct prompts.jsonl answers/ --engines 2

Each line has a `prompt`. The folder gets the same lines, each with its `text` and `finish_reason`, in any order.
"""

import argparse
from pathlib import Path
from typing import Any

import ray
from tokenmill import LLM, SamplingParams


class Completer:
    """Ray makes one for each engine, and hands it batch after batch."""

    def __init__(self, model: str, threads: int, max_tokens: int) -> None:
        self.llm = LLM(model, threads=threads)
        self.sampling = SamplingParams(temperature=0, max_tokens=max_tokens)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        outputs = self.llm.generate(batch["prompt"].tolist(), self.sampling, use_tqdm=False)
        samples = [output.outputs[0] for output in outputs]
        return batch | {"text": [s.text for s in samples], "finish_reason": [s.finish_reason for s in samples]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--engines", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="cores for each engine")
    parser.add_argument("--max-tokens", type=int, default=64)
    flags = parser.parse_args()

    # An engine takes whole blocks, and one small file is one block. Reading first frees its cores for the engines.
    prompts = ray.data.read_json(str(flags.prompts.absolute())).repartition(4 * flags.engines).materialize()
    answers = prompts.map_batches(
        Completer,
        fn_constructor_args=(flags.model, flags.threads, flags.max_tokens),
        compute=ray.data.ActorPoolStrategy(size=flags.engines),
        num_cpus=flags.threads,
        batch_size=64,
    )
    answers.write_json(str(flags.answers.absolute()), ray_remote_args={"num_cpus": 0})


if __name__ == "__main__":
    main()
