"""One round of clients, of good and bad manners."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import Any, TypeVar

from soaking.answers import Answer
from soaking.cases import COMPLETIONS, Case, Dealer
from soaking.control import Fault, Operator
from wire import Connection, encode

T = TypeVar("T")
# A request that takes longer than this many seconds is stuck.
PATIENCE = 240
QUEUE = 24
# How often a case comes up in a round, on average.
REPEATS = 5
STALLED = {True: "stalled stream", False: "stalled plain reply"}
HANG_UPS = ["while sending", "once sent", "before the answer", "in a stream", "while held", "after stalling"]
numbers = count()


@dataclass
class Visit:
    """A request, what came of it, and what the operator did meanwhile."""

    case: Case
    streams: bool
    answer: Answer
    # The models that may have answered. None is no such model.
    versions: list[str | None]
    may_be_cut: bool
    # How many orders had ended when it was sent, and how many had begun when it was answered.
    orders: tuple[int, int]
    # When it was sent and when it was answered, by a count of such events.
    times: tuple[int, int]


async def patiently(work: Awaitable[T], what: object) -> T:
    try:
        return await asyncio.wait_for(work, PATIENCE)
    except asyncio.TimeoutError:
        raise Fault(f"stuck for {PATIENCE} s: {what}") from None


class Round:
    def __init__(self, operator: Operator, rng: Random, is_calm: bool) -> None:
        self.is_calm = is_calm
        self.operator, self.rng, self.tally, self.port = operator, rng, operator.tally, operator.port
        self.dealer, self.left = Dealer(rng, operator.subject), operator.subject.round_requests
        self.deck = self.dealer.deck(self.left // REPEATS)
        self.visits: list[Visit] = []
        self.progress, self.others_are_done = asyncio.Event(), asyncio.Event()
        self.extras: list[asyncio.Task[None]] = []
        operator.meanwhile = self.crowd_in

    async def run(self) -> list[Visit]:
        # Nobody shares its prompt, which a round with no orders can only lose by eviction.
        witness = self.dealer.plain(COMPLETIONS)
        witness.body["prompt"] = self.dealer.text(20)
        await self.visit_once(witness)
        stalled = [asyncio.create_task(self.stall(streams, self.rng.random() < 0.7)) for streams in (True, False)]
        # Drafts are only made in a small batch, and only a large one is preempted.
        clients = [self.client(Random(self.rng.random()), until) for until in self.shifts()]
        await asyncio.gather(self.operate(), *clients)
        await asyncio.gather(*self.extras)
        self.others_are_done.set()
        await asyncio.gather(*stalled)
        await self.visit_once(witness)
        return self.visits

    def shifts(self) -> list[int]:
        """For each client, how many requests are left when it goes home."""
        return [0] * 3 + [self.left // 4] * min(self.rng.randint(8, 20), self.left // 4)

    async def operate(self) -> None:
        if self.is_calm:
            return
        gap = self.operator.subject.requests_between_orders
        while (due := self.left - self.rng.randint(1, 2 * gap)) > 0:
            while self.left > due:
                self.progress.clear()
                await self.progress.wait()
            await patiently(self.operator.give_an_order(), "an order")

    async def crowd_in(self) -> None:
        """While requests are held, one more hangs up, and at times more come than the queue takes."""
        for _ in range(QUEUE + 1 if self.rng.random() < 0.15 else 0):
            self.extras.append(asyncio.create_task(self.visit_once(self.rng.choice(self.deck))))
        await self.hang_up("while held", self.rng.choice(self.deck), self.rng.random() < 0.5)

    async def client(self, rng: Random, until: int) -> None:
        connection = await Connection.open(self.port)
        while self.left > until:
            self.left -= 1
            self.progress.set()
            case, streams = rng.choice(self.deck), rng.random() < 0.5
            if rng.random() < 0.1:
                await self.hang_up(rng.choice(HANG_UPS[:4]), case, streams)
            elif rng.random() < 0.01:
                await self.garble(connection, case)
            elif await self.visit(connection, case, streams, connection.body) == 503:
                await asyncio.sleep(0.02)
        connection.close()

    def request(self, case: Case, streams: bool, name: str = "") -> bytes:
        self.tally["sent"] += 1
        manner = {"stream": True, "stream_options": {"include_usage": True}} if streams else {}
        return encode(case.route, case.body | manner | {"request_id": name})

    async def visit(
        self, connection: Connection, case: Case, streams: bool, read: Callable[[], Coroutine[Any, Any, bytes]]
    ) -> int:
        operator, model, sent = self.operator, case.body["model"], next(numbers)
        name, aborts, orders = f"r{sent}", operator.aborts.ended, operator.orders.ended
        first_version = operator.settled.get(model)
        operator.in_flight.add(name)

        async def exchange() -> tuple[int, bytes]:
            connection.send(self.request(case, streams, name))
            status = await connection.status()
            return status, await (read() if status == 200 else connection.body())

        status, body = await patiently(exchange(), case)
        operator.in_flight.remove(name)
        if not body and not connection.writer.is_closing():
            raise Fault(f"a reply with status {status} is empty: {case}")
        if status == 503 and "retry-after" in connection.headers and b"queue is full" in body:
            self.tally["503 from a full queue"] += 1
        elif body:
            self.tally["requests"] += 1
            answer = Answer.read(status, body)
            versions = [model] if first_version is None else operator.history[model][first_version:]
            may_be_cut = operator.aborts.begun > aborts or name in operator.aborted
            if not answer.is_whole and not connection.writer.is_closing():
                raise Fault(f"a stream ended without [DONE]: {case}")
            spans = (orders, operator.orders.begun), (sent, next(numbers))
            self.visits.append(Visit(case, streams, answer, versions, may_be_cut or not answer.is_whole, *spans))
        operator.aborted.discard(name)
        return status

    async def visit_once(self, case: Case) -> None:
        connection = await Connection.open(self.port)
        await self.visit(connection, case, False, connection.body)
        connection.close()

    async def garble(self, connection: Connection, case: Case) -> None:
        self.tally["sent"] += 1
        status, body = await patiently(connection.ask(encode(case.route, b'{"prompt": [1, 2')), "broken JSON")
        if status not in (400, 503):
            raise Fault(f"broken JSON got {status}: {body!r}")
        self.tally["broken JSON"] += status == 400

    async def hang_up(self, stage: str, case: Case, streams: bool) -> None:
        connection, happened = await Connection.open(self.port), True

        async def read_a_little() -> bytes:
            nonlocal happened
            seen = b""
            async for piece in connection.pieces():
                seen += piece
                if happened := b'"token_ids":[' in seen and seen.endswith(b"}\n\n"):
                    connection.close()
                    break
            return seen

        if stage == "in a stream":
            happened = await self.visit(connection, case, True, read_a_little) == 200 and happened
        elif stage in ("while sending", "once sent"):
            request = self.request(case, streams)
            connection.send(request if stage == "once sent" else request[: self.rng.randrange(len(request))])
        else:
            connection.send(self.request(case, streams))
            try:
                await asyncio.wait_for(connection.reader.readuntil(b'"token_ids":['), self.rng.uniform(0.001, 0.02))
                happened = False
            except asyncio.TimeoutError:
                happened = case.status == 200
        connection.close()
        self.tally[f"hang-up {stage}"] += happened

    async def stall(self, streams: bool, returns: bool) -> None:
        """It reads nothing until every other client has been served."""
        connection = await Connection.open(self.port, narrow=True)

        async def read_late() -> bytes:
            await self.others_are_done.wait()
            if not returns:
                self.tally["hang-up after stalling"] += 1
                connection.close()
                return b""
            body = await connection.body()
            self.tally[STALLED[streams]] += len(body) > 200_000
            return body

        await self.visit(connection, self.dealer.bulky(), streams, read_late)
        connection.close()
