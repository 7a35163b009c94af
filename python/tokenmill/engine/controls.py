"""The methods that `LLM` and `LLMEngine` share."""

from tokenmill.engine.core import Core
from tokenmill.tokenizers import Tokenizer
from tokenmill.v1.metrics.reader import Metric, read_metrics


class Controls:
    _core: Core

    def get_tokenizer(self) -> Tokenizer:
        return self._core.tokenizer()

    def get_metrics(self) -> list[Metric]:
        """The server's `vllm:` metrics, for this model alone."""
        return read_metrics(self._core.native.metrics())

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        return self._core.reset_prefix_cache(reset_running_requests, reset_connector)

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Gives memory back until `wake_up`. `mode` is what becomes of running requests: abort, wait or keep."""
        self._core.sleep(level, mode)

    def wake_up(self, tags: list[str] | None = None) -> bool:
        """Restores everything, whichever `tags` are given."""
        return self._core.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._core.native.is_sleeping()

    def shutdown(self) -> None:
        """Frees the model now. Otherwise that happens with the last reference to this object and its tokenizer."""
        self._core.native.shutdown()
