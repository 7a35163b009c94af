"""The two ways to hear of each step: a function, or a logger in vLLM's form."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

from tokenmill import _arguments as check
from tokenmill.v1.metrics.stats import IterationStats, SchedulerStats


class StatLoggerBase(ABC):
    @abstractmethod
    def __init__(self, vllm_config: Any, engine_index: int = 0) -> None:
        """`vllm_config` is the engine's `EngineArgs`."""

    @abstractmethod
    def record(self, scheduler_stats: SchedulerStats, iteration_stats: IterationStats) -> None: ...


StepCallback: TypeAlias = Callable[[SchedulerStats, IterationStats], object]
StatLoggerFactory: TypeAlias = Callable[[Any, int], StatLoggerBase]


def step_callbacks(engine_args: object, stat_loggers: object, on_step: object) -> list[StepCallback]:
    def function(name: str, value: object) -> Callable[..., Any]:
        if not callable(value):
            raise check.wrong_type(name, "callable", value)
        return value

    factories = check.optional(check.items, "stat_loggers", stat_loggers, function) or []
    own = [] if on_step is None else [function("on_step", on_step)]
    return [factory(engine_args, 0).record for factory in factories] + own
