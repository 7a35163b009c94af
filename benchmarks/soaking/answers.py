"""Answers in one form, whole or streamed, and how they may differ from their twins."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

# Numbers stay as they were written, so that equal means the same bits.
decode = json.JSONDecoder(parse_float=str).decode


@dataclass
class Choice:
    ids: list[int] = field(default_factory=list)
    scores: list[Any] = field(default_factory=list)
    prompt_scores: Any = None
    text: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)
    end: tuple[str, Any] | None = None

    def absorb(self, piece: dict[str, Any], around: dict[str, Any]) -> None:
        message = piece.get("delta") or piece.get("message") or {}
        self.text += piece.get("text") or message.get("content") or ""
        for function in (call["function"] for call in message.get("tool_calls") or []):
            # In a stream, only a call's first piece has its name.
            name, arguments = (function["name"], "") if "name" in function else self.calls.pop()
            self.calls.append((name, arguments + function["arguments"]))
        self.ids += piece.get("token_ids") or []
        if scores := piece.get("logprobs"):
            self.scores += scores["content"] if "content" in scores else zip(*scores.values(), strict=True)
        self.prompt_scores = self.prompt_scores or piece.get("prompt_logprobs") or around.get("prompt_logprobs")
        if piece.get("finish_reason"):
            self.end = (piece["finish_reason"], piece.get("stop_reason"))

    @property
    def is_cut(self) -> bool:
        return self.end is None or self.end[0] == "abort"

    def begins(self, whole: "Choice") -> bool:
        # It may end within a character, or with part of a stop string. A call that is cut off in its name is text.
        text = self.text.rstrip("\ufffd")
        text_agrees = bool(whole.calls) or whole.text.startswith(text) or text.startswith(whole.text)
        return (
            text_agrees and self.ids == whole.ids[: len(self.ids)] and self.scores == whole.scores[: len(self.scores)]
        )


@dataclass
class Answer:
    status: int
    error: str = ""
    choices: defaultdict[int, Choice] = field(default_factory=lambda: defaultdict(Choice))
    usage: dict[str, Any] = field(default_factory=dict)
    # A stream has said [DONE].
    is_whole: bool = True

    @classmethod
    def read(cls, status: int, body: bytes) -> "Answer":
        answer, text = cls(status), body.decode()
        events = [text]
        if text.startswith("data: "):
            events = [event.removeprefix("data: ") for event in text.split("\n\n")[:-1]]
            answer.is_whole = events[-1] == "[DONE]"
        for data in (decode(event) for event in events if event != "[DONE]"):
            if error := data.get("error"):
                answer.status, answer.error = error["code"], error["message"]
            answer.usage = data.get("usage") or answer.usage
            for piece in data.get("choices", []):
                answer.choices[piece["index"]].absorb(piece, data)
        # Chat has them once, for all of its choices.
        shared = next((choice.prompt_scores for choice in answer.choices.values() if choice.prompt_scores), None)
        for choice in answer.choices.values():
            choice.prompt_scores = choice.prompt_scores or shared
        return answer

    @property
    def is_cut(self) -> bool:
        return not self.is_whole or (self.status == 200 and any(choice.is_cut for choice in self.choices.values()))

    @property
    def cached_tokens(self) -> int:
        return int(self.usage["prompt_tokens_details"]["cached_tokens"])

    def equals(self, twin: "Answer") -> bool:
        if self.status != 200 or twin.status != 200:
            return (self.status, self.error) == (twin.status, twin.error)
        counts = ("prompt_tokens", "completion_tokens")
        return self.choices == twin.choices and all(self.usage[count] == twin.usage[count] for count in counts)

    def begins(self, twin: "Answer") -> bool:
        """It was cut short, perhaps before the point at which its twin failed."""
        return twin.status != 200 or all(
            choice.begins(twin.choices[index]) if choice.is_cut else choice == twin.choices[index]
            for index, choice in self.choices.items()
        )
