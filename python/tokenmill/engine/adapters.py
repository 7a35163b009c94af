"""Keeps the adapters that were used last in memory."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from tokenmill import _arguments as check
from tokenmill import _native
from tokenmill.lora.request import LoRARequest

USUAL_CAPACITY = 16
Choice: TypeAlias = LoRARequest | Sequence[LoRARequest | None] | None


def adapter_for_each(lora_request: Choice, count: int) -> list[LoRARequest | None]:
    def read(name: str, adapter: object) -> LoRARequest | None:
        return check.optional(check.instance, name, adapter, LoRARequest)

    return check.for_each("lora_request", lora_request, count, read)


class Adapters:
    def __init__(self, engine: _native.Engine, capacity: int) -> None:
        self._engine, self._capacity = engine, capacity
        # Each one's folder, the least recently used first.
        self._folders: dict[str, str] = {}
        self._lock = threading.Lock()

    @contextmanager
    def loaded(self, request: LoRARequest) -> Iterator[str]:
        """Gives its name in the engine. Requests that are checked meanwhile keep it for as long as they need it."""
        request.__post_init__()
        name = f"{request.lora_name}#{request.lora_int_id}"
        with self._lock:
            if request.load_inplace or self._folders.get(name) != request.lora_path:
                self._engine.load_adapter(name, request.lora_path)
            self._folders.pop(name, None)
            self._folders[name] = request.lora_path
            for oldest in list(self._folders)[: -self._capacity]:
                del self._folders[oldest]
                self._engine.unload_adapter(oldest)
            yield name
