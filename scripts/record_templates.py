"""Record how Transformers renders chat templates and single Jinja expressions.

Usage: python scripts/record_templates.py [FOLDER]      (needs: transformers)

Renders each `FOLDER/*.jinja` into `FOLDER/expected.json`. By default the folder is the one that the tests read.
"""

import json
import sys
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

FOLDER = Path(__file__).parent.parent / "crates/text/tests/chat/templates"
SPECIAL_TOKENS: dict[str, Any] = {"bos_token": "<s>", "eos_token": "</s>"}

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "grind",
            "description": 'Grinds <grain> & weighs it,\nin the miller\'s "déjà vu" way 🌾',
            "parameters": {
                "type": "object",
                "properties": {
                    "sacks": {"type": "integer", "description": "How many", "minimum": 1, "default": None},
                    "grain": {"type": "string", "description": "Which", "enum": ["rye", "miller's mix"]},
                    "gaps": {"type": "array", "description": "In m", "items": {"type": "number"}, "default": [1e-05]},
                    "sift": {"type": ["boolean", "null"], "description": "Or not", "default": True},
                },
                "required": ["sacks"],
            },
        },
    },
    {
        "type": "function",
        "function": {"name": "rest", "description": "Stops", "parameters": {"type": "object", "properties": {}}},
    },
]
ARGUMENTS = {
    "sacks": 3,
    "grain": 'rye\t"fine" é',
    "gaps": [0.5, 2.0, 1e-07, 1e21],
    "sift": False,
    "note": None,
    "fee": {"share": 0.0625, "payer": "O'Neil", "terms": [], "lines": "a\nb\\"},
}


def say(role: str, content: Any, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content} | more


def call(call_id: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def text(content: str, **more: str) -> dict[str, str]:
    return {"type": "text", "text": content} | more


QUESTION = say("user", "Is the wheel turning?")
TURNS = [say("system", " Be brief. \n"), say("user", "Grüße, 水車 <b>\r\n"), say("assistant", "\nHello. "), QUESTION]
GRIND, REST = call("call00001", "grind", ARGUMENTS), call("call00002", "rest", {})
RESULTS = [say("tool", '{"kg": 75}', tool_call_id="call00001"), say("tool", "done", tool_call_id="call00002")]
THOUGHTS = [
    QUESTION,
    say("assistant", "<mull>\nOld.\n</mull>\n\n<think>\nOlder.\n</think>\n\nYes."),
    say("user", "And now?"),
    say("assistant", "No.", reasoning_content="\nThe pond is low.\nSo it stands.\n"),
]
PARTS = [text("Guten Tag. ", source_lang_code="de_AT", target_lang_code="en"), text("Thanks.")]
CONTINUE = {"add_generation_prompt": False, "continue_final_message": True}

CONVERSATIONS: dict[str, dict[str, Any]] = {
    "question": {"messages": [QUESTION]},
    "turns": {"messages": TURNS},
    "variables": {"messages": [QUESTION], "variables": {"enable_thinking": False, "persona": "You bake."}},
    "two questions": {"messages": [QUESTION, QUESTION]},
    "documents": {"messages": [QUESTION], "documents": [{"title": "Ledger", "text": "Rye: 40 sacks"}]},
    "tools": {"messages": TURNS, "tools": TOOLS},
    "one call": {"messages": [QUESTION, say("assistant", "", tool_calls=[GRIND]), RESULTS[0]], "tools": TOOLS[1:]},
    "two calls": {"messages": [QUESTION, say("assistant", "On it.", tool_calls=[GRIND, REST]), *RESULTS]},
    "reasoning": {"messages": THOUGHTS, "add_generation_prompt": False},
    "continued": {"messages": [QUESTION, say("assistant", "It is, and ")]} | CONTINUE,
    "parts": {"messages": [say("user", PARTS)]},
    "continued parts": {"messages": [say("user", PARTS), say("assistant", [text("Good "), text("day ")])]} | CONTINUE,
}


def render(tokenizer: Any, template: str, conversation: dict[str, Any]) -> str | None:
    """`None` if the template fails."""
    options: dict[str, Any] = {"add_generation_prompt": True} | conversation
    messages, variables = options.pop("messages"), options.pop("variables", {})
    try:
        return str(
            tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options, **variables)
        )
    except Exception:  # A template can raise whatever Python can.
        return None


def main(folder: Path = FOLDER) -> None:
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **SPECIAL_TOKENS)
    templates = {
        path.name: {name: render(tokenizer, path.read_text(), chat) for name, chat in CONVERSATIONS.items()}
        for path in sorted(folder.glob("*.jinja"))
    }
    lines = [line for path in folder.glob("*.txt") for line in path.read_text().splitlines()]
    snippets = {line: render(tokenizer, line, CONVERSATIONS["two calls"]) for line in lines}
    recording = {"variables": SPECIAL_TOKENS, "conversations": CONVERSATIONS, "templates": templates}
    text = json.dumps(recording | {"snippets": snippets}, indent=1, ensure_ascii=False)
    (folder / "expected.json").write_text(text + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
