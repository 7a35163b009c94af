"""The engine for programs that add requests and take outputs in a loop of their own."""

from collections.abc import Iterable, Sequence
from typing import Any

from tokenmill.engine.arg_utils import EngineArgs
from tokenmill.engine.controls import Controls
from tokenmill.engine.core import Core, new_request_id, request_ids
from tokenmill.engine.tracker import Tracker
from tokenmill.inputs import PromptType
from tokenmill.lora.request import LoRARequest
from tokenmill.outputs import RequestOutput
from tokenmill.sampling_params import SamplingParams
from tokenmill.v1.metrics.loggers import StatLoggerFactory, StepCallback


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
        request_id = new_request_id(request_id, self._requests)
        tracker = self._core.prepare(request_id, prompt, params, lora_request, priority, tokenization_kwargs)
        self._core.start([tracker])
        self._requests[request_id] = tracker
        return request_id

    def abort_request(self, request_id: str | Iterable[str]) -> None:
        """Each gets a last output, with the reason `abort`. Unknown ids are passed over."""
        names = request_ids("request_id", request_id)
        self._core.abort(self._requests[name] for name in names if name in self._requests)

    def get_num_unfinished_requests(self) -> int:
        return len(self._requests)

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests)

    def step(self) -> list[RequestOutput]:
        """The outputs that have come since the last call. It waits briefly for some, and may give none."""
        if self._core.running:
            self._core.wait()
        self._core.receive()
        outputs = [tracker.take() for tracker in self._core.take_news()]
        for output in outputs:
            if output.finished:
                del self._requests[output.request_id]
        return outputs
