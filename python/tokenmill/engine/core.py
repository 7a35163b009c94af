"""What `LLM`, `LLMEngine` and `AsyncLLMEngine` have in common: one model, and the requests that it runs."""

import json
import select
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from typing import Any

from tokenmill import _arguments as check
from tokenmill import _native
from tokenmill.engine.adapters import USUAL_CAPACITY, Adapters
from tokenmill.engine.arg_utils import EngineArgs, with_keywords
from tokenmill.engine.prompts import Prompt, read_prompt, tokenization_fields
from tokenmill.engine.tracker import Tracker
from tokenmill.lora.request import LoRARequest
from tokenmill.sampling_params import RequestOutputKind, SamplingParams
from tokenmill.tokenizers import Tokenizer
from tokenmill.v1.metrics.loggers import StatLoggerFactory, StepCallback, step_callbacks
from tokenmill.v1.metrics.stats import read_step

# A signal that another thread receives does not end a wait.
SIGNAL_INTERVAL_MS = 50


class Core:
    def __init__(
        self, args: EngineArgs, stat_loggers: Sequence[StatLoggerFactory] | None, on_step: StepCallback | None
    ) -> None:
        check.instance("engine_args", args, EngineArgs)
        capacity = check.optional(check.integer, "max_cpu_loras", getattr(args, "max_cpu_loras", None), 1)
        self._callbacks = step_callbacks(args, stat_loggers, on_step)
        self.native = args._load()
        if self._callbacks:
            self.native.record_steps()
        self._facts = json.loads(self.native.describe())
        self._tokenizer = Tokenizer(self.native, self._facts) if self._facts["tokenizer_size"] else None
        self._adapters = Adapters(self.native, capacity or USUAL_CAPACITY)
        # By number: the requests that have not ended, and those with output that nobody has been told of.
        self.running: dict[int, Tracker] = {}
        self._news: dict[int, Tracker] = {}
        self.pooling_ids = count()

    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError("There is no tokenizer, because of skip_tokenizer_init.")
        return self._tokenizer

    def default_params(self) -> SamplingParams:
        defaults = {name: value for name, value in self._facts["sampling_defaults"].items() if value is not None}
        return SamplingParams(max_tokens=defaults.pop("max_new_tokens", 16), **defaults)

    @staticmethod
    def encode(name: str, params: object, tokenization_kwargs: object) -> bytes:
        fields = check.instance(name, params, SamplingParams)._fields()
        tokenization = tokenization_fields(tokenization_kwargs)
        fields["add_special_tokens"] = tokenization.pop("add_special_tokens")
        fields["sampling"] |= tokenization
        return check.to_json(f"{name}.structured_outputs", fields)

    def adapter(self, lora_request: LoRARequest | None) -> AbstractContextManager[str | None]:
        return nullcontext() if lora_request is None else self._adapters.loaded(lora_request)

    def check(self, prompt: Prompt, params: bytes, **rest: Any) -> _native.Checked:
        """`rest` has the other fields of the Rust API's `Request`."""
        others = json.dumps(rest | {"cache_salt": prompt.cache_salt}).encode()
        try:
            return self.native.check(
                b'{"prompt":%b,"params":%b,%b' % (prompt.json, params, others[1:]), prompt.content_format
            )
        except ValueError as error:
            raise ValueError(f"{prompt.name}: {with_keywords(str(error))}") from None

    def prepare(
        self,
        request_id: str,
        prompt: object,
        params: SamplingParams,
        lora_request: LoRARequest | None,
        priority: int,
        tokenization_kwargs: dict[str, Any] | None,
    ) -> Tracker:
        """One request that may stream."""
        read, encoded = read_prompt("prompt", prompt), self.encode("sampling_params", params, tokenization_kwargs)
        stream, priority = params.output_kind is not RequestOutputKind.FINAL_ONLY, check.integer("priority", priority)
        with self.adapter(check.optional(check.instance, "lora_request", lora_request, LoRARequest)) as adapter:
            checked = self.check(read, encoded, adapter=adapter, priority=priority, stream=stream, label=request_id)
        tracker = Tracker(checked, params, lora_request, read.caption)
        tracker.output.request_id = request_id
        return tracker

    def start(self, trackers: list[Tracker]) -> None:
        now = time.time(), time.monotonic()
        first = self.native.start([tracker.checked for tracker in trackers])
        for number, tracker in enumerate(trackers, first):
            tracker.start(number, *now)
            self.running[number] = tracker

    def abort(self, trackers: Iterable[Tracker]) -> None:
        self.native.abort({tracker.number for tracker in trackers})

    def clear(self) -> None:
        """Aborts every request, and forgets it."""
        self.running.clear()
        self._news.clear()
        self.native.clear()

    def wait(self) -> None:
        """Until there may be news."""
        bell = select.poll()
        bell.register(self.native, select.POLLIN)
        bell.poll(SIGNAL_INTERVAL_MS)

    def receive(self) -> None:
        """Takes in what has come, and calls the callbacks. No output is lost if one of them raises."""
        updates, steps = self.native.poll()
        for update in updates:
            tracker = self._news[update[0]] = self.running[update[0]]
            tracker.absorb(update)
            if tracker.output.finished:
                del self.running[tracker.number]
        for step in json.loads(steps) if steps else ():
            stats = read_step(step)
            for callback in self._callbacks:
                callback(*stats)

    def take_news(self) -> list[Tracker]:
        news, self._news = self._news, {}
        return list(news.values())

    def sleep(self, level: object, mode: object) -> None:
        self.native.sleep(check.integer("level", level, 0, 2), check.one_of("mode", mode, ("abort", "wait", "keep")))

    def wake_up(self, tags: object) -> bool:
        known = ("weights", "kv_cache", "scheduling")
        check.optional(check.items, "tags", tags, lambda name, tag: check.one_of(name, tag, known))
        self.native.wake()
        return True

    def reset_prefix_cache(self, reset_running_requests: object, reset_connector: object) -> bool:
        # Running requests would compute the same bits again.
        check.switch("reset_running_requests", reset_running_requests)
        self.native.reset_prefix_cache(check.switch("reset_connector", reset_connector))
        return True


def request_ids(name: str, ids: object) -> list[str]:
    return [ids] if isinstance(ids, str) else check.items(name, ids, check.text)


def new_request_id(request_id: object, in_use: Iterable[str]) -> str:
    name = check.text("request_id", request_id)
    if not name or name in in_use:
        raise ValueError(f"request_id {name!r} is {'in use' if name else 'empty'}.")
    return name
