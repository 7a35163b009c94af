"""`LLM`: a batch of prompts in, their outputs out."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any, TypeAlias

from tokenmill import _arguments as check
from tokenmill.beam_search import BeamSearchOutput, SearchingParams
from tokenmill.engine.adapters import Choice, adapter_for_each
from tokenmill.engine.arg_utils import EngineArgs
from tokenmill.engine.core import Core
from tokenmill.engine.prompts import Message, Prompt, chat_fields, conversations, processor_fields, read_prompts
from tokenmill.engine.tracker import Tracker
from tokenmill.entrypoints.pooling import Pooling
from tokenmill.entrypoints.progress import Progress, bar_maker
from tokenmill.inputs import PromptType
from tokenmill.outputs import RequestOutput
from tokenmill.sampling_params import BeamSearchParams, SamplingParams
from tokenmill.v1.metrics.loggers import StatLoggerFactory, StepCallback

Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
Priorities: TypeAlias = int | Sequence[int] | None


class LLM(Pooling):
    """A model in this process. Its keywords are the flags of `tokenmill serve`, with underscores.

    `on_step` is called with each step's `SchedulerStats` and `IterationStats`, on the thread that generates.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        disable_log_stats: bool = True,
        stat_loggers: Sequence[StatLoggerFactory] | None = None,
        on_step: StepCallback | None = None,
        **flags: Any,
    ) -> None:
        super().__init__(Core(EngineArgs(model, disable_log_stats=disable_log_stats, **flags), stat_loggers, on_step))

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLM":
        return cls(**vars(check.instance("engine_args", engine_args, EngineArgs)))

    def get_default_sampling_params(self) -> SamplingParams:
        """From the model's generation config. They apply when a call gives no `SamplingParams` at all."""
        return self._core.default_params()

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: Choice = None,
        priority: Priorities = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. Parameters, adapters and priorities are one for all, or lists."""
        read = read_prompts("prompts", prompts, mm_processor_kwargs)
        return self._run(read, sampling_params, use_tqdm, lora_request, priority, tokenization_kwargs)

    def beam_search(
        self,
        prompts: PromptType | Sequence[PromptType],
        params: BeamSearchParams,
        lora_request: Choice = None,
        use_tqdm: bool | Callable[..., Any] = False,
    ) -> list[BeamSearchOutput]:
        outputs = self.generate(prompts, SearchingParams(params), use_tqdm=use_tqdm, lora_request=lora_request)
        for output in outputs:
            if output.prompt is None and any(beam.text for beam in output.outputs):
                output.prompt = self.get_tokenizer().decode(output.prompt_token_ids)
        return [BeamSearchOutput.of(output) for output in outputs]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: Choice = None,
        priority: Priorities = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or many. Tool calls and reasoning stay in the text."""
        fields = chat_fields(chat_template, add_generation_prompt, continue_final_message, tools, chat_template_kwargs)
        fields |= processor_fields(mm_processor_kwargs)
        formats = ("auto", "string", "openai")
        form = check.one_of("chat_template_content_format", chat_template_content_format, formats)
        named, _ = conversations("messages", messages)
        read = [
            Prompt(name, check.to_json(name, {"chat": fields | {"messages": turns}}), content_format=form)
            for name, turns in named
        ]
        return self._run(read, sampling_params, use_tqdm, lora_request, priority, tokenization_kwargs)

    def _run(
        self,
        prompts: list[Prompt],
        sampling_params: Params,
        use_tqdm: object,
        lora_request: Choice,
        priority: Priorities,
        tokenization_kwargs: object,
    ) -> list[RequestOutput]:
        core, maker = self._core, bar_maker(use_tqdm)
        trackers = self._check(prompts, sampling_params, lora_request, priority, tokenization_kwargs)
        with self._alone(), closing(Progress(maker, len(trackers))) as progress:
            try:
                core.start(trackers)
                while core.running:
                    core.wait()
                    core.receive()
                    progress.count([tracker.take() for tracker in core.take_news()])
            except BaseException:
                # That fails only if the engine is gone, which is then the error in flight.
                with suppress(RuntimeError):
                    core.clear()
                raise
        if failed := [(prompt, tracker) for prompt, tracker in zip(prompts, trackers, strict=True) if tracker.error]:
            first = f"{failed[0][0].name}: {failed[0][1].error}"
            message = f"{len(failed)} of {len(trackers)} requests ended with finish_reason 'error'. {first}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return [tracker.output for tracker in trackers]

    def _check(
        self,
        prompts: list[Prompt],
        sampling_params: Params,
        lora_request: Choice,
        priority: Priorities,
        tokenization_kwargs: object,
    ) -> list[Tracker]:
        """Every request is checked before the first one starts."""
        core, count = self._core, len(prompts)

        def read_params(name: str, params: Any) -> tuple[SamplingParams, bytes]:
            return params, core.encode(name, params, tokenization_kwargs)

        given = core.default_params() if sampling_params is None else sampling_params
        params = check.for_each("sampling_params", given, count, read_params)
        adapters = adapter_for_each(lora_request, count)
        priorities = check.for_each("priority", 0 if priority is None else priority, count, check.integer)

        # By adapter, so that each is read once however many there are.
        groups: dict[object, list[int]] = {}
        for index, adapter in enumerate(adapters):
            key = adapter and (adapter.lora_name, adapter.lora_int_id, adapter.lora_path, adapter.load_inplace)
            groups.setdefault(key, []).append(index)
        trackers = {}
        for indices in groups.values():
            with core.adapter(adapters[indices[0]]) as name:
                for at in indices:
                    checked = core.check(
                        prompts[at], params[at][1], adapter=name, priority=priorities[at], stream=False
                    )
                    trackers[at] = Tracker(checked, params[at][0], adapters[at], prompts[at].caption)
        return [trackers[index] for index in range(count)]
