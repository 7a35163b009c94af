"""Times the KV cache on disk. Run it on a quiet machine:

python3 benchmarks/disk_cache.py restart [MODEL [ROUNDS]]    a stored prompt against computing it, and writing's cost
python3 benchmarks/disk_cache.py split [MODEL]               streams beside long prompts, prefilled elsewhere or not
"""

import itertools
import os
import statistics
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from support import TimedServer, at_once, random_prompt

TOKENS = 4000


def drop_from_memory(folder: str) -> None:
    for path in Path(folder).glob("*/*/*"):
        with path.open() as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct", rounds: str = "3") -> None:
    def first_token(prompt: list[int], *flags: str) -> float:
        with TimedServer(model, "--kv-cache-memory-bytes", "2G", *flags) as server:
            server.complete([1], 1)
            # The time includes the last write.
            return server.time(prompt, 1, kv_transfer_params={"do_remote_decode": bool(flags)})

    rows = []
    for _ in range(int(rounds)):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            prompt, flags = random_prompt(TOKENS), ["--kv-cache-dir", folder]
            row = [first_token(prompt), first_token(prompt, *flags), first_token(prompt, *flags)]
            drop_from_memory(folder)
            rows.append([*row, first_token(prompt, *flags)])
    for index, name in enumerate(["Computed", "Computed and written", "From the file cache", "From the disk"]):
        ratio = statistics.median(row[index] / row[0] for row in rows)
        print(f"{name}: {', '.join(f'{row[index]:.2f}' for row in rows)} s, or {ratio:.3f} of the first")


def gaps_beside(server: TimedServer, work: Callable[[], object]) -> list[float]:
    worker = threading.Thread(target=work)
    streams = [server.token_times(random_prompt(16), 4000) for _ in range(4)]
    for stream in streams:
        next(stream)
    worker.start()
    times = at_once(
        [lambda stream=stream: [*itertools.takewhile(lambda _: worker.is_alive(), stream)] for stream in streams]
    )
    worker.join()
    return sorted(after - before for stream in times for before, after in itertools.pairwise(stream))


def split(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory(dir=".") as folder:

        def start(role: str, own: list[int]) -> TimedServer:
            flags = ["--kv-cache-memory-bytes", "2G", "--kv-cache-dir", folder, "--kv-transfer-config.kv_role", role]
            return TimedServer(model, *flags, cores=own)

        with start("kv_producer", cores[::2]) as prefiller, start("kv_consumer", cores[1::2]) as decoder:

            def long_prompts(servers: list[TimedServer]) -> None:
                for prompt in [random_prompt(TOKENS) for _ in range(2)]:
                    for server in servers:
                        server.complete(prompt, 1, kv_transfer_params={"do_remote_decode": server is prefiller})

            for name, servers in [("On the same server", [decoder]), ("Prefilled by the other", [prefiller, decoder])]:
                gaps = gaps_beside(decoder, lambda servers=servers: long_prompts(servers))  # type: ignore[misc]
                shown = (f"{1000 * gaps[int(share * (len(gaps) - 1))]:.0f}" for share in (0.5, 0.99, 1))
                print(f"{name}: gaps of {', '.join(shown)} ms at the median, the 99th percentile and the most")


if __name__ == "__main__":
    {"restart": restart, "split": split}[sys.argv[1]](*sys.argv[2:])  # type: ignore[operator]
