"""Statistics of one request and of one step. Times are in seconds, and a step's counts are its own, not totals."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class RequestStateStats:
    """Of the sample that ended last. `arrival_time` is from `time.time`, and each `_ts` from `time.monotonic`."""

    num_generation_tokens: int = 0
    num_preemptions: int = 0
    arrival_time: float = 0.0
    queued_ts: float = 0.0
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    first_token_latency: float = 0.0
    is_corrupted: bool = False


@dataclass
class PrefixCacheStats:
    reset: bool = False
    requests: int = 0
    queries: int = 0
    hits: int = 0
    preempted_requests: int = 0
    preempted_queries: int = 0
    preempted_hits: int = 0


@dataclass
class SpecDecodingStats:
    num_spec_tokens: int
    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_accepted_tokens_per_pos: list[int] = field(default_factory=list)


@dataclass
class SchedulerStats:
    num_running_reqs: int = 0
    num_waiting_reqs: int = 0
    num_skipped_waiting_reqs: int = field(default=0, repr=False)
    step_counter: int = 0
    current_wave: int = 0
    kv_cache_usage: float = 0.0
    prefix_cache_stats: PrefixCacheStats = field(default_factory=PrefixCacheStats)
    spec_decoding_stats: SpecDecodingStats | None = None
    kv_connector_stats: None = None
    num_corrupted_reqs: int = 0


@dataclass
class PromptTokenStats:
    computed: int = 0
    local_cache_hit: int = 0
    external_kv_transfer: int = 0
    cached_tokens: int = 0
    total: int = 0


@dataclass
class FinishedRequestStats:
    """One for each sample."""

    finish_reason: str
    e2e_latency: float = 0.0
    num_prompt_tokens: int = 0
    num_generation_tokens: int = 0
    max_tokens_param: int | None = None
    queued_time: float = 0.0
    prefill_time: float = 0.0
    inference_time: float = 0.0
    decode_time: float = 0.0
    mean_time_per_output_token: float = 0.0
    is_corrupted: bool = False
    num_cached_tokens: int = 0


@dataclass
class IterationStats:
    iteration_timestamp: float = 0.0
    num_prompt_tokens: int = 0
    prompt_token_stats: PromptTokenStats = field(default_factory=PromptTokenStats)
    num_generation_tokens: int = 0
    num_preempted_reqs: int = 0
    finished_requests: list[FinishedRequestStats] = field(default_factory=list)
    time_to_first_tokens_iter: list[float] = field(default_factory=list)
    inter_token_latencies_iter: list[float] = field(default_factory=list)
    n_params_iter: list[int] = field(default_factory=list)
    max_num_generation_tokens_iter: list[int] = field(default_factory=list)

    @property
    def time_per_output_tokens_iter(self) -> list[float]:
        """The older name."""
        return self.inter_token_latencies_iter


def read_step(record: dict[str, Any]) -> tuple[SchedulerStats, IterationStats]:
    """From a step's record, as the server also writes it."""
    scheduler, iteration = dict(record["scheduler_stats"]), dict(record["iteration_stats"])
    scheduler["prefix_cache_stats"] = PrefixCacheStats(**scheduler["prefix_cache_stats"])
    if drafts := scheduler["spec_decoding_stats"]:
        scheduler["spec_decoding_stats"] = SpecDecodingStats(**drafts)
    iteration["prompt_token_stats"] = PromptTokenStats(**iteration["prompt_token_stats"])
    iteration["finished_requests"] = [FinishedRequestStats(**end) for end in iteration["finished_requests"]]
    return SchedulerStats(**scheduler), IterationStats(**iteration)
