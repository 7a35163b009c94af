"""The engine for programs that add requests and take outputs in a loop of their own."""

import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tokenmill import _arguments as check
from tokenmill.engine.arg_utils import EngineArgs
from tokenmill.engine.controls import Controls
from tokenmill.engine.core import Core, new_request_id, request_ids
from tokenmill.engine.tracker import Tracker
from tokenmill.inputs import PromptType
from tokenmill.lora.request import LoRARequest
from tokenmill.outputs import RequestOutput
from tokenmill.sampling_params import SamplingParams
from tokenmill.v1.metrics.loggers import StatLoggerFactory, StepCallback


@contextmanager
def _interrupt_at_the_end() -> Iterator[None]:
    """Ctrl-C in the middle would drop outputs that come only once."""
    handler, caught = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda _, frame: caught.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(signal.SIGINT, caught[0])


class LLMEngine(Controls):
    """The model runs on by itself between calls, so one `step` may bring several steps' tokens."""

    def __init__(
        self,
        engine_args: EngineArgs,
        *,
        stat_loggers: Sequence[StatLoggerFactory] | None = None,
        on_step: StepCallback | None = None,
    ) -> None:
        self._core = Core(engine_args, stat_loggers, on_step)
        self._requests: dict[str, Tracker] = {}
        # Those whose id may be used again, and outputs that `step` has yet to return.
        self._aborted: set[str] = set()
        self._outputs: list[RequestOutput] = []

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, **observers: Any) -> "LLMEngine":
        return cls(engine_args, **observers)

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        priority: int = 0,
    ) -> str:
        is_freed = check.text("request_id", request_id) in self._aborted
        request_id = new_request_id(request_id, () if is_freed else self._requests)
        tracker = self._core.prepare(request_id, prompt, params, lora_request, priority, tokenization_kwargs)
        self._core.start([tracker])
        self._requests[request_id] = tracker
        self._aborted.discard(request_id)
        return request_id

    def abort_request(self, request_id: str | Iterable[str]) -> None:
        """Each gets a last output with the reason `abort`, unless its id is reused first. Unknown ids are ignored."""
        names = [name for name in request_ids("request_id", request_id) if name in self._requests]
        self._aborted.update(names)
        self._core.abort(self._requests[name] for name in names)

    def get_num_unfinished_requests(self) -> int:
        return len(self._requests) + sum(output.finished for output in self._outputs)

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests or self._outputs)

    def step(self) -> list[RequestOutput]:
        """The outputs that have come since the last call. It waits briefly for some, and may give none."""
        if self._core.running:
            self._core.wait()
        with _interrupt_at_the_end():
            self._core.receive()
            for tracker in self._core.take_news():
                name = tracker.output.request_id
                if self._requests.get(name) is tracker:
                    self._outputs.append(tracker.take())
                    if tracker.output.finished:
                        del self._requests[name]
                        self._aborted.discard(name)
        outputs, self._outputs = self._outputs, []
        return outputs
