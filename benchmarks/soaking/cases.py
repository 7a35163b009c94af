"""What the clients ask. Each round has a new deck, whose cases come up several times."""

from base64 import b64encode
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

from soaking.subjects import CONTEXT, OVERFLOWING, Subject

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
BASE = "base"
# The names under which versions of adapters come and go.
SLOTS = ["left", "right"]
WORDS = ["the", "mill", "turns", "by", "a", "slow", "river", "and", "grinds", "corn", "naïve", "水車", "🌾", "12", "\n"]
IMAGES = [
    f"data:;base64,{b64encode(path.read_bytes()).decode()}"
    for path in sorted((Path(__file__).parents[2] / "tests/vision").glob("*.png"))
]
SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}, "level": {"enum": [1, 20, "high"]}},
    "required": ["on", "level"],
    "additionalProperties": False,
}
GRAMMARS = [{"json": SCHEMA}, {"regex": "[a-f]{3,9}-[0-9]{2,12}"}, {"choice": ["north", "northeast", "south"]}]
SAMPLING: list[dict[str, Any]] = [
    {"top_k": 5},
    {"top_p": 0.8},
    {"min_p": 0.1},
    {"repetition_penalty": 1.3, "presence_penalty": 0.5},
    {"logit_bias": {"97": 4, "98": -4}},
    {"stop": ["e", "an"]},
    {"allowed_token_ids": [97, 98, 99]},
    {"ignore_eos": True},
]
INVALID: list[dict[str, Any]] = [
    {"temperature": -1},
    {"max_tokens": 10 * CONTEXT},
    {"max_tokens": "many"},
    {"logit_bias": {"99999999": 1}},
    {"structured_outputs": {"regex": "(unclosed"}},
    {"prompt": "mill " * 2 * CONTEXT, "messages": []},
    # This one fails only once it runs.
    {"structured_outputs": {"choice": ["zz"]}, "allowed_token_ids": [97]},
]


@dataclass(eq=False)
class Case:
    route: str
    body: dict[str, Any]
    # What it puts to the test, for the tally.
    traits: list[str] = field(default_factory=list)
    status: int = 200


class Dealer:
    def __init__(self, rng: Random, subject: Subject) -> None:
        self.rng, self.subject = rng, subject
        self.openings = [self.text(16) for _ in range(3)]

    def text(self, words: int) -> str:
        return " ".join(self.rng.choices(WORDS, k=words))

    def plain(self, route: str) -> Case:
        rng = self.rng
        text = rng.choice([*self.openings, ""]) + self.text(rng.randint(1, 6))
        asked: Any = {"prompt": text} if route == COMPLETIONS else {"messages": [{"role": "user", "content": text}]}
        usual = {"model": BASE, "seed": rng.getrandbits(31), "max_tokens": rng.randint(1, 48), "return_token_ids": True}
        return Case(route, asked | usual, ["completion" if route == COMPLETIONS else "chat"])

    def good(self) -> Case:
        rng = self.rng
        case = self.plain(rng.choice([COMPLETIONS, CHAT]))
        is_chat = case.route == CHAT

        def perhaps(chance: float, trait: str, **fields: Any) -> bool:
            if taken := rng.random() < chance:
                case.body.update(fields)
                case.traits.append(trait)
            return taken

        if is_chat and self.subject.has_images:
            parts = [{"type": "image_url", "image_url": {"url": url}} for url in rng.sample(IMAGES, rng.randint(1, 2))]
            perhaps(
                0.6, "images", messages=[{"role": "user", "content": [*parts, {"type": "text", "text": self.text(3)}]}]
            )
        if not perhaps(0.25, "several samples", n=rng.randint(2, 4)):
            perhaps(0.3, "greedy", temperature=0)
        top = rng.randint(0, 2)
        perhaps(0.7, "logprobs", **({"logprobs": True, "top_logprobs": top} if is_chat else {"logprobs": top}))
        perhaps(0.15, "prompt logprobs", prompt_logprobs=top)
        perhaps(0.3, "adapter", model=rng.choice(SLOTS))
        perhaps(0.1, "cache salt", cache_salt=rng.choice("ab"))
        tools = [{"type": "function", "function": {"name": "lamp", "parameters": SCHEMA}}]
        calls = is_chat and self.subject.has_tools
        if not (
            perhaps(0.2, "grammar", structured_outputs=rng.choice(GRAMMARS))
            or (calls and perhaps(0.1, "tools", tools=tools, tool_choice="required", max_tokens=100))
        ):
            case.body.update(rng.choice(SAMPLING) | rng.choice(SAMPLING))
        return case

    def invalid(self) -> Case:
        case = self.plain(self.rng.choice([COMPLETIONS, CHAT]))
        return Case(case.route, case.body | self.rng.choice(INVALID), status=400)

    def poisoned(self) -> Case:
        """Its NaN lands in the cache, if it can behind blocks that it shares with others."""
        case, token = self.plain(COMPLETIONS), self.subject.poison_token
        if token is not None and self.rng.random() < 0.7:
            case.body["prompt"] = [*case.body["prompt"].encode(), token, *self.text(5).encode()]
        else:
            case.body["model"] = OVERFLOWING
        return Case(case.route, case.body, status=500)

    def bulky(self) -> Case:
        """Its answer is more than the buffers of a narrow connection hold."""
        case = self.plain(CHAT)
        bulk = {"n": 3, "max_tokens": 64, "logprobs": True, "top_logprobs": 20, "allowed_token_ids": [*range(97, 123)]}
        return Case(CHAT, case.body | bulk, case.traits)

    def deck(self, size: int) -> list[Case]:
        bad = max(1, size // 20)
        return [deal() for deal in [self.good] * size + [self.invalid] * bad + [self.poisoned] * bad]
