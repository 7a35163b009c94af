"""The base of `LLM`: its methods for embedders, classifiers and rerankers."""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import groupby, islice
from typing import Any, TypeAlias

from tokenmill import _arguments as check
from tokenmill import _native
from tokenmill.engine.adapters import Choice, adapter_for_each
from tokenmill.engine.arg_utils import with_keywords
from tokenmill.engine.controls import Controls
from tokenmill.engine.core import Core
from tokenmill.engine.prompts import Prompt, read_prompts, tokenization_fields
from tokenmill.entrypoints.progress import Progress, bar_maker
from tokenmill.inputs import PromptType
from tokenmill.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from tokenmill.pooling_params import TASKS, PoolingParams

Prompts: TypeAlias = PromptType | Sequence[PromptType]
Params: TypeAlias = PoolingParams | Sequence[PoolingParams] | None
Bar: TypeAlias = bool | Callable[..., Any]
# A request's id, its token ids, and its vector or vectors.
Result: TypeAlias = tuple[str, list[int], Any]

# Inputs that the engine gets at once. The progress bar moves between them, and Ctrl-C leaves no more to finish.
SLICE = 256


class Pooling(Controls):
    def __init__(self, core: Core) -> None:
        self._core, self._turn, self._is_running = core, threading.RLock(), False

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Calls from several threads take turns."""
        if self.is_sleeping():
            raise RuntimeError("The model is asleep, and this call would wait for ever. Call wake_up() first.")
        with self._turn:
            if self._is_running:
                raise RuntimeError("A callback cannot generate with the model that called it.")
            try:
                self._is_running = True
                yield
            finally:
                self._is_running = False

    def embed(
        self,
        prompts: Prompts,
        *,
        use_tqdm: Bar = True,
        pooling_params: Params = None,
        lora_request: Choice = None,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """One output for each prompt, in order. Parameters and adapters are one for all, or lists."""
        read = read_prompts("prompts", prompts)
        results = self._pool("embed", read, None, use_tqdm, pooling_params, lora_request, tokenization_kwargs)
        return [EmbeddingRequestOutput(name, EmbeddingOutput(values), ids) for name, ids, values in results]

    def classify(
        self,
        prompts: Prompts,
        *,
        use_tqdm: Bar = True,
        pooling_params: Params = None,
        lora_request: Choice = None,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> list[ClassificationRequestOutput]:
        read = read_prompts("prompts", prompts)
        results = self._pool("classify", read, None, use_tqdm, pooling_params, lora_request, tokenization_kwargs)
        return [ClassificationRequestOutput(name, ClassificationOutput(values), ids) for name, ids, values in results]

    def encode(
        self,
        prompts: Prompts,
        pooling_params: Params = None,
        *,
        use_tqdm: Bar = True,
        lora_request: Choice = None,
        pooling_task: str | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """The model's own task, or `token_embed` or `token_classify` for a result for each token."""
        task, read = check.optional(check.one_of, "pooling_task", pooling_task, TASKS), read_prompts("prompts", prompts)
        results = self._pool(task, read, None, use_tqdm, pooling_params, lora_request, tokenization_kwargs)
        return [PoolingRequestOutput(name, PoolingOutput(values), ids) for name, ids, values in results]

    def score(
        self,
        data_1: Prompts,
        data_2: Prompts,
        /,
        *,
        use_tqdm: Bar = True,
        pooling_params: Params = None,
        lora_request: Choice = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """Scores each of `data_2` against the one of `data_1`, or against that of its own index."""
        queries, documents = read_prompts("data_1", data_1), read_prompts("data_2", data_2)
        if len(queries) not in (1, len(documents)):
            raise ValueError(f"data_1 must have 1 entry or as many as data_2, got {len(queries)} and {len(documents)}.")
        scoring = queries, {"chat_template": check.optional(check.text, "chat_template", chat_template)}
        results = self._pool(None, documents, scoring, use_tqdm, pooling_params, lora_request, tokenization_kwargs)
        return [ScoringRequestOutput(name, ScoringOutput(values[0]), ids) for name, ids, values in results]

    def _pool(
        self,
        task: str | None,
        prompts: list[Prompt],
        scoring: tuple[list[Prompt], dict[str, Any]] | None,
        use_tqdm: object,
        pooling_params: Params,
        lora_request: Choice,
        tokenization_kwargs: object,
    ) -> list[Result]:
        """`scoring` has the queries for which the prompts are documents. All is checked before anything runs."""
        core, maker, tokenization = self._core, bar_maker(use_tqdm), tokenization_fields(tokenization_kwargs)

        def read_params(name: str, params: object) -> dict[str, Any]:
            return check.instance(name, params, PoolingParams)._fields() | tokenization

        given = PoolingParams() if pooling_params is None else pooling_params
        params = check.for_each("pooling_params", given, len(prompts), read_params)
        adapters = adapter_for_each(lora_request, len(prompts))

        def check_alike(indices: list[int]) -> _native.CheckedPooling:
            first, inputs = indices[0], _inputs([prompts[at] for at in indices])
            fields = {"task": task, "params": params[first], "cache_salt": prompts[first].cache_salt}
            if scoring is not None:
                queries, fields["score"] = scoring
                chosen = queries if len(queries) == 1 else [queries[at] for at in indices]
                inputs = b'%b,"documents":%b' % (_inputs(chosen), inputs)
            with core.adapter(adapters[first]) as adapter:
                rest = json.dumps(fields | {"adapter": adapter}).encode()
                try:
                    return core.native.check_pooling(b'{"inputs":%b,%b' % (inputs, rest[1:]))
                except ValueError as error:
                    raise ValueError(with_keywords(str(error))) from None

        def check_slice(indices: list[int]) -> list[_native.CheckedPooling]:
            runs = groupby(indices, lambda at: (params[at], adapters[at], prompts[at].cache_salt))
            return [check_alike(list(run)) for _, run in runs]

        slices, results = [check_slice(indices) for indices in _slices(len(prompts))], list[Result]()
        with self._alone(), closing(Progress(maker, len(prompts))) as progress:
            for checked in slices:
                done = core.native.pool(checked)
                results += [(str(next(core.pooling_ids)), *result) for result in done]
                core.receive()
                progress.add(len(done), sum(len(ids) for ids, _ in done), 0)
        return results


def _inputs(prompts: list[Prompt]) -> bytes:
    return b"[%b]" % b",".join(b'{"name":%b,"prompt":%b}' % (json.dumps(p.name).encode(), p.json) for p in prompts)


def _slices(count: int) -> Iterator[list[int]]:
    indices = iter(range(count))
    return iter(lambda: list(islice(indices, SLICE)), [])
