"""The engine's settings: the flags of `tokenmill serve`, with underscores."""

import json
import os
import re
from types import SimpleNamespace
from typing import Any

from tokenmill import _arguments as check
from tokenmill import _native

# Keywords of vLLM's that are no flags here. They are taken as long as they ask for nothing.
_ABSENT = (
    "disable_sliding_window",
    "enable_prompt_embeds",
    "fully_sharded_loras",
    "profiler_config",
    "worker_extension_cls",
)


class EngineArgs(SimpleNamespace):
    """Each keyword is an attribute, and may be changed until an engine is made from it."""

    def __init__(self, model: str | os.PathLike[str], **flags: Any) -> None:
        super().__init__(**{"model": model, "seed": 0, "disable_log_stats": False} | flags)
        self._settings()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model,), vars(self)

    def _settings(self) -> dict[str, Any]:
        settings = {}
        for name, value in vars(self).items():
            if name in _ABSENT:
                check.refuse(**{name: value})
            elif not _native.has_flag(name):
                raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {name!r}.")
            # For `hf_token`, True means the stored token, which is the default.
            elif not (name == "hf_token" and isinstance(value, bool)):
                settings[name] = _plain(name, value)
        if not check.text("model", settings["model"]):
            raise ValueError("model cannot be empty.")
        return settings

    def _load(self) -> _native.Engine:
        settings = self._settings()
        # Outputs and `get_metrics` always have statistics, so this only silences their line.
        quiet = check.switch("disable_log_stats", settings.pop("disable_log_stats"))
        try:
            return _native.Engine(settings.pop("model"), json.dumps(settings).encode(), not quiet)
        except ValueError as error:
            raise ValueError(with_keywords(str(error))) from None


class AsyncEngineArgs(EngineArgs):
    pass


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    elif type(value).__module__ == "torch" and name.endswith("dtype"):
        value = str(value).removeprefix("torch.")
    elif hasattr(value, "tolist"):
        value = value.tolist()
    check.to_json(name, value)
    return value


def with_keywords(message: str) -> str:
    """Spells the flags in a message as Python does."""
    return re.sub(r"(?<![\w/.-])--([a-z][a-z0-9-]*)", lambda flag: flag[1].replace("-", "_"), message)
