"""What a request gives."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from tokenmill.logprobs import PromptLogprobs, SampleLogprobs
from tokenmill.lora.request import LoRARequest
from tokenmill.v1.metrics.stats import RequestStateStats

Pooled = TypeVar("Pooled")


def _show(output: object, names: str, quoted: str) -> str:
    values = ((name, getattr(output, name)) for name in names.split())
    shown = (f"{name}={value!r}" if name == quoted else f"{name}={value}" for name, value in values)
    return f"{type(output).__name__}({', '.join(shown)})"


@dataclass(repr=False)
class CompletionOutput:
    """One sample. If `finish_reason` is `error`, `stop_reason` has the cause."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: SampleLogprobs | None
    # With `enable_return_routed_experts`: a NumPy array of tokens by layers by experts.
    routed_experts: Any = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: LoRARequest | None = None
    sampling_mask: None = None
    weight_versions: None = None

    def finished(self) -> bool:
        return self.finish_reason is not None

    def __repr__(self) -> str:
        return _show(self, "index text token_ids cumulative_logprob logprobs finish_reason stop_reason", "text")


@dataclass(repr=False)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: PromptLogprobs | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestStateStats | None = None
    lora_request: LoRARequest | None = None
    encoder_prompt: None = None
    encoder_prompt_token_ids: None = None
    num_cached_tokens: int | None = None
    num_cache_creation_tokens: None = None
    kv_transfer_params: None = None
    multi_modal_placeholders: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        names = """request_id prompt prompt_token_ids encoder_prompt encoder_prompt_token_ids prompt_logprobs outputs
            finished metrics lora_request num_cached_tokens multi_modal_placeholders"""
        return _show(self, names, "prompt")


@dataclass
class PoolingOutput:
    """A vector, or one for each token."""

    data: list[float] | list[list[float]]


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[Pooled]):
    request_id: str
    outputs: Pooled
    prompt_token_ids: list[int]
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    pass


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    pass


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    pass
