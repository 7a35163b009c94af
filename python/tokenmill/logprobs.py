"""Scores, by position and token id."""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


SampleLogprobs: TypeAlias = list[dict[int, Logprob]]
PromptLogprobs: TypeAlias = list[dict[int, Logprob] | None]
