"""The engine for asyncio: each request is a stream of outputs."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenmill.engine.arg_utils import EngineArgs
from tokenmill.engine.core import Core, new_request_id, request_ids
from tokenmill.engine.tracker import Tracker
from tokenmill.inputs import PromptType
from tokenmill.lora.request import LoRARequest
from tokenmill.outputs import RequestOutput
from tokenmill.sampling_params import SamplingParams
from tokenmill.tokenizers import Tokenizer
from tokenmill.v1.metrics.loggers import StatLoggerFactory, StepCallback
from tokenmill.v1.metrics.reader import Metric, read_metrics


@dataclass(eq=False)
class _Stream:
    news: asyncio.Event = field(default_factory=asyncio.Event)
    # None while the request is being checked.
    tracker: Tracker | None = None
    aborted: bool = False


class AsyncLLMEngine:
    """It serves one event loop at a time."""

    def __init__(
        self,
        engine_args: EngineArgs,
        *,
        stat_loggers: Sequence[StatLoggerFactory] | None = None,
        on_step: StepCallback | None = None,
    ) -> None:
        self._core = Core(engine_args, stat_loggers, on_step)
        # The open streams; by id those that were not aborted, and by number those that have started.
        self._streams: set[_Stream] = set()
        self._named: dict[str, _Stream] = {}
        self._started: dict[int, _Stream] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._failure: RuntimeError | None = None

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, **observers: Any) -> "AsyncLLMEngine":
        return cls(engine_args, **observers)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """A slow reader gets fewer and larger outputs. Closing or cancelling the stream aborts the request."""
        request_id = new_request_id(request_id, self._named)
        self._listen()
        stream = self._named[request_id] = _Stream()
        self._streams.add(stream)
        try:
            # Tokenising a long prompt, or reading an adapter, would stall the other streams.
            tracker = await asyncio.to_thread(
                self._core.prepare, request_id, prompt, sampling_params, lora_request, priority, tokenization_kwargs
            )
            self._core.start([tracker])
            stream.tracker, self._started[tracker.number] = tracker, stream
            if stream.aborted:
                self._core.abort([tracker])
            finished = False
            while not finished:
                await stream.news.wait()
                stream.news.clear()
                if failure := self._failure or tracker.error:
                    raise RuntimeError(str(failure))
                output = tracker.take()
                if finished := output.finished:
                    # The id is free again, even if the reader never asks for more.
                    self._close(request_id, stream)
                yield output
        finally:
            self._close(request_id, stream)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each stream gets a last output, with the reason `abort`. Unknown ids are passed over."""
        streams = [self._named.pop(name) for name in request_ids("request_id", request_id) if name in self._named]
        for stream in streams:
            stream.aborted = True
        self._core.abort(stream.tracker for stream in streams if stream.tracker)

    def get_tokenizer(self) -> Tokenizer:
        return self._core.tokenizer()

    async def check_health(self) -> None:
        if self._failure:
            raise self._failure
        self._core.native.check_health()

    @property
    def errored(self) -> bool:
        try:
            self._core.native.check_health()
        except RuntimeError:
            return True
        return self._failure is not None

    def get_metrics(self) -> list[Metric]:
        return read_metrics(self._core.native.metrics())

    async def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        return self._core.reset_prefix_cache(reset_running_requests, reset_connector)

    async def sleep(self, level: int = 1, mode: str = "abort") -> None:
        await asyncio.to_thread(self._core.sleep, level, mode)

    async def wake_up(self, tags: list[str] | None = None) -> bool:
        return await asyncio.to_thread(self._core.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return self._core.native.is_sleeping()

    def shutdown(self) -> None:
        """Frees the model. Streams that are still open raise `RuntimeError`."""
        self._failure = RuntimeError("The engine has been shut down.")
        self._core.native.shutdown()

    def _listen(self) -> None:
        loop = asyncio.get_running_loop()
        if self._loop is not loop:
            if self._loop is not None and not self._loop.is_closed():
                raise RuntimeError("This engine has open streams on another event loop.")
            loop.add_reader(self._core.native.fileno(), self._receive)
            self._loop = loop

    def _receive(self) -> None:
        try:
            if not self._failure:
                self._core.receive()
        finally:
            news = self._core.take_news()
            for tracker in news:
                if stream := self._started.get(tracker.number):
                    stream.news.set()
            for stream in self._streams if self._failure else ():
                stream.news.set()
            self._rest_if_idle()

    def _close(self, request_id: str, stream: _Stream) -> None:
        if stream in self._streams:
            self._streams.remove(stream)
            if not stream.aborted:
                del self._named[request_id]
            if stream.tracker:
                del self._started[stream.tracker.number]
            if stream.tracker and not stream.tracker.output.finished and not self._failure:
                self._core.abort([stream.tracker])
            self._rest_if_idle()

    def _rest_if_idle(self) -> None:
        """Leaves the loop, which would otherwise keep the model alive."""
        if self._loop is not None and (self._failure or not self._streams):
            self._loop.remove_reader(self._core.native.fileno())
            self._loop = None
