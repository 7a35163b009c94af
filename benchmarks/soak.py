"""Puts a server with a tight cache under mixed traffic, and compares every answer with a quiet server's.

    python benchmarks/soak.py tiny --requests 150000
    python benchmarks/soak.py recurrent --requests 150000
    python benchmarks/soak.py images --requests 50000
    python benchmarks/soak.py smollm2 --minutes 20

The seed fixes what is asked. How the requests interleave is up to the machine. See CONTRIBUTING.md.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random

from soaking.cases import BASE
from soaking.control import Fault, Operator
from soaking.judge import FEWEST_ROUNDS, OUTCOMES, Inspector, compare
from soaking.subjects import CONTEXT, SUBJECTS, Subject
from soaking.traffic import HANG_UPS, QUEUE, STALLED, Round
from support import TimedServer

COUNTERS = {
    "preemption": "num_preemptions_total",
    "drafted token": "spec_decode_num_draft_tokens_total",
    "accepted draft token": "spec_decode_num_accepted_tokens_total",
}
EVENTS = [
    *["sent", "requests", "equal to its twin", "aborted, a prefix of its twin", *OUTCOMES.values()],
    *["broken JSON", "503 from a full queue", "plain", "streamed", "completion", "chat", "several samples", "greedy"],
    *["logprobs", "prompt logprobs", "adapter", "cache salt", "grammar", "cache hit", "eviction", *COUNTERS],
    *STALLED.values(),
    *[f"hang-up {stage}" for stage in HANG_UPS],
]
# A run goes on for at most this many rounds more, for the sake of an event that has yet to happen.
SPARE_ROUNDS = 30


async def soak(server: TimedServer, quiet: TimedServer, subject: Subject, options: argparse.Namespace) -> None:
    rng, tally = Random(options.seed), Counter[str]()
    operator = Operator(server.port, Random(rng.random()), subject, tally)
    inspector = Inspector(server, operator)
    events = EVENTS + ["tools"] * subject.has_tools + list(operator.repertoire)
    events += ["images", "token from disk"] * subject.has_images
    await operator.prepare()
    seconds, spare_rounds = 0.0, SPARE_ROUNDS
    while True:
        began = time.monotonic()
        visits = await Round(operator, Random(rng.random()), is_calm=len(inspector.memory) % 5 == 4).run()
        seconds += time.monotonic() - began
        await inspector.inspect()
        await compare(visits, quiet, subject, tally)
        inspector.check_share()
        await inspector.weigh()
        metrics = await operator.metrics()
        for event, name in COUNTERS.items():
            tally[event] = int(metrics[name])
        tally["token from disk"] = int(metrics["external_prefix_cache_hits_total"])
        print(f"{seconds:.0f} s: {tally['requests']} requests, {inspector.memory[-1] / 2**20:.1f} MiB", file=sys.stderr)
        is_long_enough = not options.minutes or (
            seconds >= 60 * options.minutes and len(inspector.memory) >= FEWEST_ROUNDS
        )
        if is_long_enough and tally["requests"] >= options.requests:
            missing = [event for event in events if not tally[event]]
            if not missing or (spare_rounds := spare_rounds - 1) < 0:
                break
    print("\n".join(f"{tally[event]:>10,}  {event}" for event in events))
    print(
        f"{len(inspector.memory)} rounds, {seconds:.0f} s under load, {server.cpu_seconds():.0f} s of the server's CPU"
    )
    if missing:
        raise Fault(f"these never happened: {missing}")
    print(f"Memory: {inspector.judge_memory()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=SUBJECTS)
    parser.add_argument(
        "--requests", type=int, default=0, help="at least this many are answered, with anything but 503"
    )
    parser.add_argument("--minutes", type=float, default=0, help="at least this long under load")
    parser.add_argument("--threads", default="1", help="for the server under load")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(VLLM_SERVER_DEV_MODE="1", VLLM_ALLOW_RUNTIME_LORA_UPDATING="1", TOKENMILL_CACHE_DIR=folder)
        subject = SUBJECTS[options.model](Path(folder))
        common = [subject.model, *subject.flags, "--served-model-name", BASE, "--max-model-len", str(CONTEXT)]
        common += ["--enable-lora", "--enable-prompt-tokens-details"]
        tight = (
            f"--num-gpu-blocks-override {subject.blocks} --max-num-seqs 12 --max-num-batched-tokens 64 --max-loras 2"
        )
        busy = f"--max-num-queued-reqs {QUEUE} --enable-sleep-mode --threads {options.threads}"
        busy += f" --spec-method {subject.spec_method}"
        plain = "--no-enable-prefix-caching --num-gpu-blocks-override 256 --threads 1 --lora-modules"
        versions = [f"{name}={path}" for name, path in subject.adapters.items()]
        with (
            TimedServer(*common, *tight.split(), *busy.split(), *subject.busy_flags, metrics=True) as server,
            TimedServer(*common, *plain.split(), *versions) as quiet,
        ):
            # The warnings of the start are no faults.
            server.lines.clear()
            try:
                asyncio.run(soak(server, quiet, subject, options))
            except (Fault, OSError, EOFError) as fault:
                log = "".join(server.lines[-20:])
                raise SystemExit(f"{log}FAILED (server's exit status: {server.process.poll()}): {fault!r}") from None


if __name__ == "__main__":
    main()
