"""How a model's output for an input is to be finished."""

from dataclasses import dataclass
from typing import Any

from tokenmill import _arguments as check

TASKS = ("embed", "classify", "token_embed", "token_classify")


@dataclass(kw_only=True)
class PoolingParams:
    """What is left out comes from the model's files and from `pooler_config`."""

    # Whether to normalise an embedding, or to make probabilities of logits. `normalize` is its older name.
    use_activation: bool | None = None
    normalize: bool | None = None
    dimensions: int | None = None
    # -1 is as many as fit.
    truncate_prompt_tokens: int | None = None
    # One of the prompts that sentence-transformers saved with the model.
    prompt_name: str | None = None

    def __post_init__(self) -> None:
        self._fields()

    def _fields(self) -> dict[str, Any]:
        asked = check.optional(check.switch, "use_activation", self.use_activation)
        keep = check.optional(check.integer, "truncate_prompt_tokens", self.truncate_prompt_tokens, -1)
        return {
            "use_activation": check.optional(check.switch, "normalize", self.normalize) if asked is None else asked,
            "dimensions": check.optional(check.integer, "dimensions", self.dimensions, 1),
            "truncate_prompt_tokens": keep,
            "prompt_name": self.prompt_name,
        }
