"""The operator, who pauses the server, puts it to sleep and changes its adapters while the clients are at work."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

from soaking.cases import SLOTS
from soaking.subjects import OVERFLOWING, Subject
from wire import ask_once, encode

MODES = ["abort", "wait", "keep"]


class Fault(Exception):
    """The server broke a promise."""


@dataclass
class Changes:
    """Counts a kind of order as it begins and ends, so that a request can tell whether one overlapped it."""

    begun: int = 0
    ended: int = 0


class Operator:
    def __init__(self, port: int, rng: Random, subject: Subject, tally: Counter[str]) -> None:
        self.port, self.rng, self.subject, self.tally = port, rng, subject, tally
        self.versions = [name for name in subject.adapters if name != OVERFLOWING]
        # Each slot's versions so far, with None for an empty slot, and the index of the latest that surely holds.
        self.history: dict[str, list[str | None]] = {slot: [None] for slot in SLOTS}
        self.settled = dict.fromkeys(SLOTS, 0)
        self.aborts, self.orders = Changes(), Changes()
        self.in_flight: set[str] = set()
        self.aborted: set[str] = set()
        # What clients do while the server holds requests back.
        self.meanwhile: Callable[[], Awaitable[None]] = partial(asyncio.sleep, 0)
        self.repertoire: dict[str, Callable[[], Awaitable[Any]]] = {
            **{f"pause ({mode})": partial(self.pause, mode) for mode in MODES},
            **{f"sleep ({mode})": partial(self.sleep, mode) for mode in MODES},
            "adapter swap": self.swap,
            "adapter unload and load": self.reload,
            "abort by id": self.abort_some,
            "cache reset": partial(self.post, "/reset_prefix_cache"),
        }
        if subject.weights:
            self.repertoire["weight update"] = partial(self.post, "/update_weights", weight_dir=subject.weights)
        self.due: list[str] = []

    async def call(self, method: str, route: str, body: Any = None) -> bytes:
        status, content = await ask_once(self.port, encode(route, body, method))
        if status != 200:
            raise Fault(f"{route} answered {status}: {content!r}")
        return content

    async def post(self, route: str, **body: Any) -> bytes:
        return await self.call("POST", route, body)

    async def load(self) -> int:
        return int(json.loads(await self.call("GET", "/load"))["server_load"])

    async def metrics(self) -> Counter[str]:
        """Each name's sum over its labels."""
        sums: Any = Counter()
        for line in (await self.call("GET", "/metrics")).decode().splitlines():
            if not line.startswith("#"):
                sums[line.partition("{")[0].partition(":")[2]] += float(line.rpartition(" ")[2])
        return Counter(sums)

    async def prepare(self) -> None:
        await self.post("/v1/load_lora_adapter", lora_name=OVERFLOWING, lora_path=self.subject.adapters[OVERFLOWING])
        for slot, version in zip(SLOTS, self.versions, strict=False):
            await self.put(slot, version)

    async def give_an_order(self) -> None:
        """Each kind comes up once before any comes again."""
        self.due = self.due or self.rng.sample(list(self.repertoire), len(self.repertoire))
        name, is_busy = self.due.pop(), await self.load() > 0
        self.orders.begun += 1
        await self.repertoire[name]()
        self.orders.ended += 1
        await self.call("GET", "/health")
        self.tally[name] += is_busy

    async def hold(self, mode: str, stop: str, go_on: str) -> None:
        self.aborts.begun += mode == "abort"
        await self.post(stop)
        self.aborts.ended += mode == "abort"
        await self.meanwhile()
        await self.post(go_on)

    async def pause(self, mode: str) -> None:
        await self.hold(mode, f"/pause?mode={mode}&clear_cache={self.rng.choice(['true', 'false'])}", "/resume")

    async def sleep(self, mode: str) -> None:
        await self.hold(mode, f"/sleep?mode={mode}&level={self.rng.randint(0, 2)}", "/wake_up")

    async def put(self, slot: str, version: str | None) -> None:
        self.history[slot].append(version)
        if version is None:
            await self.post("/v1/unload_lora_adapter", lora_name=slot)
        else:
            folder = self.subject.adapters[version]
            await self.post("/v1/load_lora_adapter", lora_name=slot, lora_path=folder, load_inplace=True)
        self.settled[slot] = len(self.history[slot]) - 1

    async def swap(self) -> None:
        slot = self.rng.choice(SLOTS)
        await self.put(slot, self.rng.choice([other for other in self.versions if other != self.history[slot][-1]]))

    async def reload(self) -> None:
        slot = self.rng.choice(SLOTS)
        await self.put(slot, None)
        await self.put(slot, self.rng.choice(self.versions))

    async def abort_some(self) -> None:
        names = ["nobody", *self.rng.sample(sorted(self.in_flight), len(self.in_flight) // 3)]
        self.aborted.update(names)
        await self.post("/abort_requests", request_ids=names)
