"""Times the first token for one image against Transformers and llama.cpp, and the gaps in a stream beside an image.

python3 benchmarks/images.py [--llama-server PROGRAM --gguf MODEL MMPROJ]      (needs: torchvision, transformers)

Every side starts from a JPEG file's bytes, which are new in each round. Run it on a quiet machine.
"""

import argparse
import base64
import http.client
import io
import itertools
import json
import os
import socket
import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, logging

from support import TimedServer, random_prompt

QUESTION = {"type": "text", "text": "Describe this image."}
THREADS = len(os.sched_getaffinity(0))
# Takes a file, and returns the prompt's tokens.
Side = Callable[[bytes], int]


def photo(size: tuple[int, int]) -> bytes:
    file = io.BytesIO()
    Image.frombytes("RGB", (32, 24), os.urandom(32 * 24 * 3)).resize(size).save(file, "JPEG")
    return file.getvalue()


def ask(port: int, file: bytes) -> int:
    image = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(file).decode()}"}}
    body = {"messages": [{"role": "user", "content": [image, QUESTION]}], "max_tokens": 1, "temperature": 0}
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
    return int(json.load(connection.getresponse())["usage"]["prompt_tokens"])


def transformers(name: str, dtype: str) -> Side:
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=getattr(torch, dtype))
    processor = AutoProcessor.from_pretrained(name)

    @torch.inference_mode()
    def side(file: bytes) -> int:
        messages = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=prompt, images=[Image.open(io.BytesIO(file))], return_tensors="pt").to(model.dtype)
        model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return int(inputs["input_ids"].shape[1])

    return side


@contextmanager
def llama_cpp(program: str, model: str, mmproj: str) -> Iterator[Side]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--host", "127.0.0.1", "--port", str(port), "--threads", str(THREADS), "--offline", "--log-disable"]
    with subprocess.Popen([program, "--model", model, "--mmproj", mmproj, *flags]) as server:
        try:
            while server.poll() is None and not is_healthy(port):
                time.sleep(0.2)
            yield partial(ask, port)
        finally:
            server.kill()


def is_healthy(port: int) -> bool:
    with suppress(ConnectionError):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def timed(side: Side, file: bytes) -> tuple[float, int]:
    # The other sides' threads spin for a while before they sleep.
    time.sleep(0.5)
    began = time.perf_counter()
    tokens = side(file)
    return time.perf_counter() - began, tokens


def longest_gap(server: TimedServer, file: bytes) -> float:
    """In a stream that runs from before the image arrives until its answer has come."""
    asker = threading.Thread(target=ask, args=[server.port, file])
    times = server.token_times(random_prompt(16), 8000)
    seen = [next(times)]
    asker.start()
    seen += itertools.takewhile(lambda _: asker.is_alive(), times)
    if asker.is_alive():
        raise SystemExit("The stream ended before the image was encoded.")
    return max(after - before for before, after in itertools.pairwise(seen))


def main(options: Any) -> None:
    logging.set_verbosity_error()
    torch.set_num_threads(THREADS)
    with ExitStack() as stack:
        server = stack.enter_context(TimedServer(options.model))
        print(f"Longest gap beside a first image of 4000x3000: {longest_gap(server, photo((4000, 3000))):.3f} s")
        sides: dict[str, Side] = {"Tokenmill": partial(ask, server.port)}
        sides |= {f"Transformers, {dtype}": transformers(options.model, dtype) for dtype in options.dtypes}
        if options.llama_server:
            sides["llama.cpp"] = stack.enter_context(llama_cpp(options.llama_server, *options.gguf))
        rounds = []
        for _ in range(options.rounds):
            file = photo(options.size)
            rounds.append({name: timed(side, file) for name, side in sides.items()})
        print("| Engine | Prompt tokens | Seconds | Our lead |\n|---|---|---|---|")
        for name in sides:
            seconds = statistics.median(times[name][0] for times in rounds)
            lead = statistics.median(times[name][0] / times["Tokenmill"][0] for times in rounds)
            print(f"| {name} | {rounds[0][name][1]} | {seconds:.2f} | {lead:.2f}x |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--size", nargs=2, type=int, default=[1024, 768])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtypes", nargs="*", default=["float32", "bfloat16"])
    parser.add_argument("--llama-server")
    parser.add_argument("--gguf", nargs=2)
    main(parser.parse_args())
