"""One request's outputs, gathered until its reader takes them."""

from __future__ import annotations

import io
from dataclasses import replace

from tokenmill import _native
from tokenmill.logprobs import Logprob, PromptLogprobs
from tokenmill.lora.request import LoRARequest
from tokenmill.outputs import CompletionOutput, RequestOutput
from tokenmill.sampling_params import RequestOutputKind, SamplingParams
from tokenmill.v1.metrics.stats import RequestStateStats


class Tracker:
    def __init__(
        self, checked: _native.Checked, params: SamplingParams, lora_request: LoRARequest | None, caption: str | None
    ) -> None:
        self.checked = checked
        self.error: str | None = None
        # What it is called is settled when it starts.
        self.number = -1
        self.output = RequestOutput("", caption, [], None, [], False, lora_request=lora_request)
        self._samples: dict[int, CompletionOutput] = {}
        self._started = (0.0, 0.0)
        # The caller may change its parameters while this runs.
        self._scored, self._detokenize = params.logprobs is not None, params.detokenize
        self._deltas = params.output_kind is RequestOutputKind.DELTA
        self._sums: dict[int, float] = {}

    def start(self, number: int, unix_time: float, monotonic_time: float) -> None:
        self.number, self._started = number, (unix_time, monotonic_time)
        self.output.request_id = self.output.request_id or str(number)

    def absorb(self, update: _native.Update) -> None:
        _, prompt, samples, finished, timings, self.error = update
        output = self.output
        if prompt is not None:
            text, output.prompt_token_ids, positions, output.num_cached_tokens = prompt
            output.prompt = output.prompt if text is None else text
            if positions is not None:
                first: PromptLogprobs = [None]
                output.prompt_logprobs = first + [self._scores(position) for position in positions]
        for sample in samples:
            self._absorb_sample(*sample)
        output.finished, output.metrics = finished, self._metrics(*timings)

    def take(self) -> RequestOutput:
        """Later outputs leave it as it is."""
        output, samples = self.output, [self._samples[index] for index in sorted(self._samples)]
        if output.finished:
            output.outputs = samples
            return output
        if not self._deltas:
            return replace(output, outputs=[_copy(sample) for sample in samples])
        taken, output.prompt_logprobs, self._samples = replace(output, outputs=samples), None, {}
        return taken

    def _absorb_sample(
        self,
        index: int,
        text: str,
        ids: list[int],
        positions: list[_native.Position],
        finish_reason: str | None,
        stop_reason: str | int | None,
        routed_experts: bytes | None,
    ) -> None:
        sample = self._samples.get(index)
        if sample is None:
            sample = self._samples[index] = CompletionOutput(index, "", [], None, [] if self._scored else None)
            sample.lora_request = self.output.lora_request
        sample.text += text if self._detokenize else ""
        sample.token_ids += ids
        if sample.logprobs is not None:
            sample.logprobs += map(self._scores, positions)
            # One by one, so that the sum does not depend on how a stream was cut.
            total = self._sums.get(index, 0.0)
            for position in positions:
                total += position[0][1]
            sample.cumulative_logprob = self._sums[index] = total
        if routed_experts is not None:
            import numpy as np

            sample.routed_experts = np.load(io.BytesIO(routed_experts))
        sample.finish_reason = finish_reason
        sample.stop_reason = self.error if finish_reason == "error" else stop_reason

    def _scores(self, position: _native.Position) -> dict[int, Logprob]:
        return {
            token: Logprob(value, rank, text if self._detokenize else None) for token, value, rank, text in position
        }

    def _metrics(self, tokens: int, preemptions: int, *times: float | None) -> RequestStateStats:
        arrival, queued = self._started
        scheduled, first, last = (0.0 if time is None else queued + time for time in times)
        return RequestStateStats(tokens, preemptions, arrival, queued, scheduled, first, last, times[1] or 0.0)


def _copy(sample: CompletionOutput) -> CompletionOutput:
    logprobs = None if sample.logprobs is None else sample.logprobs.copy()
    return replace(sample, token_ids=sample.token_ids.copy(), logprobs=logprobs)
