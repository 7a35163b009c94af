"""The progress bar of a batch."""

import time
from collections.abc import Callable
from typing import Any

from tokenmill import _arguments as check
from tokenmill.outputs import RequestOutput


def bar_maker(use_tqdm: object) -> Callable[..., Any] | None:
    if callable(use_tqdm):
        return use_tqdm
    if not check.switch("use_tqdm", use_tqdm):
        return None
    # It takes longer to import than all the rest.
    from tqdm.auto import tqdm

    maker: Callable[..., Any] = tqdm
    return maker


class Progress:
    def __init__(self, maker: Callable[..., Any] | None, total: int) -> None:
        self._began, self._prompt_tokens, self._output_tokens = time.monotonic(), 0, 0
        self._bar = None if maker is None else maker(total=total, desc="Processed prompts", dynamic_ncols=True)

    def count(self, outputs: list[RequestOutput]) -> None:
        prompt_tokens = sum(len(output.prompt_token_ids) for output in outputs)
        self.add(len(outputs), prompt_tokens, sum(len(sample.token_ids) for o in outputs for sample in o.outputs))

    def add(self, requests: int, prompt_tokens: int, output_tokens: int) -> None:
        if self._bar is None or not requests:
            return
        self._prompt_tokens += prompt_tokens
        self._output_tokens += output_tokens
        seconds = time.monotonic() - self._began
        rates = f"input: {self._prompt_tokens / seconds:.2f} toks/s, output: {self._output_tokens / seconds:.2f} toks/s"
        self._bar.postfix = f"est. speed {rates}"
        self._bar.update(requests)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
