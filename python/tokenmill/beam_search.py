"""The parameters and results of `LLM.beam_search`."""

from dataclasses import dataclass
from typing import Any

from tokenmill import _arguments as check
from tokenmill.logprobs import SampleLogprobs
from tokenmill.outputs import RequestOutput
from tokenmill.sampling_params import BeamSearchParams, SamplingParams


@dataclass
class BeamSearchSequence:
    """Both `tokens` and `text` start with the prompt."""

    tokens: list[int]
    logprobs: SampleLogprobs
    cum_logprob: float
    text: str
    finish_reason: str | None
    stop_reason: int | str | None


@dataclass
class BeamSearchOutput:
    """Best first."""

    sequences: list[BeamSearchSequence]

    @classmethod
    def of(cls, output: RequestOutput) -> "BeamSearchOutput":
        return cls(
            [
                BeamSearchSequence(
                    [*output.prompt_token_ids, *beam.token_ids],
                    beam.logprobs or [],
                    beam.cumulative_logprob or 0.0,
                    (output.prompt or "") + beam.text,
                    beam.finish_reason,
                    beam.stop_reason,
                )
                for beam in output.outputs
            ]
        )


class SearchingParams(SamplingParams):
    """A search, as the engine takes it."""

    def __init__(self, params: BeamSearchParams) -> None:
        width = check.integer("beam_width", check.instance("params", params, BeamSearchParams).beam_width, 1)
        self._length_penalty = check.number("length_penalty", params.length_penalty)
        super().__init__(
            width,
            max_tokens=params.max_tokens,
            ignore_eos=params.ignore_eos,
            include_stop_str_in_output=params.include_stop_str_in_output,
            logprobs=2 * width,
        )

    def _fields(self) -> dict[str, Any]:
        return super()._fields() | {"beam_search": {"use_beam_search": True, "length_penalty": self._length_penalty}}
