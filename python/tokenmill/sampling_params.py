"""How tokens are drawn, and what they must look like."""

import copy
import enum
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tokenmill import _arguments as check
from tokenmill import _native

_CONSTRAINTS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
_NUMBERS = ("presence_penalty", "frequency_penalty", "repetition_penalty", "temperature", "top_p", "min_p")
_SWITCHES = ("include_stop_str_in_output", "ignore_eos", "skip_special_tokens")
_UNSUPPORTED = ("extra_args", "watermarking", "logits_processors", "logprob_token_ids", "repetition_detection")
_SHOWN = """n presence_penalty frequency_penalty repetition_penalty temperature watermarking top_p top_k min_p seed stop
    stop_token_ids bad_words thinking_token_budget include_stop_str_in_output ignore_eos max_tokens min_tokens logprobs
    prompt_logprobs skip_special_tokens spaces_between_special_tokens structured_outputs extra_args"""


class RequestOutputKind(enum.Enum):
    """What each output of a stream holds: all so far, only what is new, or all at the end."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass
class StructuredOutputsParams:
    """Exactly one of `json`, `regex`, `choice`, `grammar`, `json_object` and `structural_tag`."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None

    def __post_init__(self) -> None:
        self._fields()

    def _fields(self) -> dict[str, Any]:
        if not isinstance(self.json, str | dict | None):
            raise check.wrong_type("json", "a JSON schema, as a dict or a string", self.json)
        fields: dict[str, Any] = {
            "json": self.json,
            "choice": check.optional(check.items, "choice", self.choice, check.text),
            "json_object": check.optional(check.switch, "json_object", self.json_object) or None,
        }
        for name in ("regex", "grammar", "whitespace_pattern", "structural_tag"):
            fields[name] = check.optional(check.text, name, getattr(self, name))
        for name in ("disable_any_whitespace", "disable_additional_properties"):
            fields[name] = check.switch(name, getattr(self, name))
        given = [name for name in _CONSTRAINTS if fields[name] is not None]
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise ValueError(f"structured_outputs needs exactly one of {', '.join(_CONSTRAINTS)}, got {found}.")
        return {name: value for name, value in fields.items() if value is not None}


GuidedDecodingParams = StructuredOutputsParams


@dataclass(repr=False)
class SamplingParams:
    """vLLM's fields and defaults. They are checked when it is made, and again when it is used."""

    n: int = 1
    _: KW_ONLY
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    # Unset, there are none, which is what vLLM gives with a fast tokenizer.
    spaces_between_special_tokens: bool | None = None
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    stream_interval: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    thinking_token_budget: int | None = None
    routed_experts_prompt_start: int = 0
    # From older releases of vLLM.
    guided_decoding: StructuredOutputsParams | None = None
    truncate_prompt_tokens: int | None = None
    best_of: int | None = None
    # These change nothing here.
    skip_reading_prefix_cache: bool | None = None
    flat_logprobs: bool = False
    skip_clone: bool = False
    # These are refused unless they are empty.
    extra_args: dict[str, Any] | None = None
    watermarking: bool | None = None
    logits_processors: list[Any] | None = None
    logprob_token_ids: list[int] | None = None
    repetition_detection: Any = None

    def __post_init__(self) -> None:
        self._normalize()

    @classmethod
    def from_optional(cls, **fields: Any) -> "SamplingParams":
        """`None` stands for a field's default, except in `max_tokens`."""
        return cls(**{name: value for name, value in fields.items() if value is not None or name == "max_tokens"})

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        return f"SamplingParams({', '.join(f'{name}={getattr(self, name)}' for name in _SHOWN.split())})"

    def _normalize(self) -> None:
        check.refuse(**{name: getattr(self, name) for name in _UNSUPPORTED})
        for name in _NUMBERS:
            setattr(self, name, check.number(name, getattr(self, name)))
        for name in (*_SWITCHES, "detokenize"):
            setattr(self, name, check.switch(name, getattr(self, name)))
        self._normalize_counts()
        self._normalize_lists()
        check.instance("output_kind", self.output_kind, RequestOutputKind)
        if self.guided_decoding is not None:
            if self.structured_outputs is not None:
                raise ValueError("guided_decoding is the older name of structured_outputs; give only one of them.")
            self.structured_outputs = check.instance("guided_decoding", self.guided_decoding, StructuredOutputsParams)
            self.guided_decoding = None
        check.optional(check.instance, "structured_outputs", self.structured_outputs, StructuredOutputsParams)
        _native.check_ranges(self)
        if self.temperature == 0:
            self.top_p, self.top_k, self.min_p = 1.0, 0, 0.0

    def _normalize_counts(self) -> None:
        for name, least in [("n", 1), ("top_k", -1), ("min_tokens", 0), ("routed_experts_prompt_start", 0)]:
            setattr(self, name, check.integer(name, getattr(self, name), least))
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(self, name)
            setattr(self, name, check.optional(check.integer, name, int(count) if type(count) is bool else count, -1))
        floors = {"max_tokens": 0, "stream_interval": 1, "thinking_token_budget": -1, "truncate_prompt_tokens": -1}
        for name, least in floors.items():
            setattr(self, name, check.optional(check.integer, name, getattr(self, name), least))
        seed = check.optional(check.integer, "seed", self.seed)
        self.seed = None if seed == -1 else seed
        check.refuse(best_of=check.optional(check.integer, "best_of", self.best_of) not in (None, self.n))

    def _normalize_lists(self) -> None:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        self.stop = check.optional(check.items, "stop", stop, _filled) or []
        if self.stop and not self.detokenize:
            raise ValueError("stop needs detokenize=True.")
        self.bad_words = check.optional(check.items, "bad_words", self.bad_words, _filled) or []
        stop_ids = check.optional(check.token_ids, "stop_token_ids", self.stop_token_ids)
        self.stop_token_ids = list(dict.fromkeys(stop_ids or []))
        self.allowed_token_ids = check.optional(check.token_ids, "allowed_token_ids", self.allowed_token_ids)
        self.logit_bias = check.optional(_biases, "logit_bias", self.logit_bias)

    def _fields(self) -> dict[str, Any]:
        """As the Rust API's `Params` reads them."""
        # A greedy call would otherwise wipe out the caller's top_p and top_k.
        own = copy.copy(self)
        own._normalize()
        return own._normalized_fields()

    def _normalized_fields(self) -> dict[str, Any]:
        lists = ("stop", "stop_token_ids", "bad_words", "allowed_token_ids")
        counts = ("n", "top_k", "seed", "min_tokens", "prompt_logprobs", "truncate_prompt_tokens")
        sampling = {name: getattr(self, name) for name in (*_NUMBERS, *_SWITCHES, *lists, *counts)}
        sampling["max_tokens"] = check.LARGEST if self.max_tokens is None else self.max_tokens
        spaces = check.optional(check.switch, "spaces_between_special_tokens", self.spaces_between_special_tokens)
        sampling["spaces_between_special_tokens"] = bool(spaces)
        sampling["routed_experts_prompt_start"] = self.routed_experts_prompt_start
        sampling["logit_bias"] = self.logit_bias or {}
        return {
            "sampling": sampling,
            "structured_outputs": self.structured_outputs and self.structured_outputs._fields(),
            **{name: getattr(self, name) for name in ("logprobs", "thinking_token_budget", "stream_interval")},
        }


@dataclass
class BeamSearchParams:
    """For `LLM.beam_search`. Beams are ranked by the model's own logprobs, so `temperature` changes nothing."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False


def _filled(name: str, value: object) -> str:
    string = check.text(name, value)
    if not string:
        raise ValueError(f"{name} cannot be an empty string.")
    return string


def _biases(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise check.wrong_type(name, "a dict from token id to bias", value)
    biases = {}
    for key, given in value.items():
        token = check.token_id(f"each key of {name}", int(key) if isinstance(key, str) and key.isdecimal() else key)
        bias = check.number(f"{name}[{token}]", given)
        if math.isnan(bias):
            raise ValueError(f"{name}[{token}] must not be NaN.")
        biases[token] = max(-100.0, min(bias, 100.0))
    return biases
