"""From the arguments that describe a prompt to the JSON that the Rust API reads."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

from tokenmill import _arguments as check
from tokenmill.engine.images import plain_message, urls_in

Message: TypeAlias = Mapping[str, Any]


class Prompt(NamedTuple):
    # The argument that it came from, for errors.
    name: str
    json: bytes
    cache_salt: str | None = None
    # The text that came with token ids.
    caption: str | None = None
    content_format: str = "auto"


PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt", "multi_modal_data", "mm_processor_kwargs")


def read_prompt(name: str, prompt: object, mm_processor_kwargs: object = None) -> Prompt:
    """A prompt's own `mm_processor_kwargs` replace those that are given here."""
    if isinstance(prompt, str):
        return Prompt(name, check.to_json(name, {"text": check.text(name, prompt)}))
    if check.is_collection(prompt):
        return Prompt(name, check.to_json(name, {"tokens": check.token_ids(name, prompt)}))
    if not isinstance(prompt, Mapping):
        raise check.wrong_type(name, "a string, a list of token ids, a TextPrompt or a TokensPrompt", prompt)
    others = {key: value for key, value in prompt.items() if key not in PROMPT_KEYS}
    check.refuse(**{f"{name}[{key!r}]": value is not None for key, value in others.items()})
    text, salt = (check.optional(check.text, f"{name}[{key!r}]", prompt.get(key)) for key in ("prompt", "cache_salt"))
    ids = check.optional(check.token_ids, f"{name}['prompt_token_ids']", prompt.get("prompt_token_ids"))
    if ids is None and text is None:
        raise ValueError(f"{name} needs the key 'prompt' or 'prompt_token_ids'.")
    read: dict[str, Any] = {"text": text} if ids is None else {"tokens": ids}
    if images := check.optional(urls_in, f"{name}['multi_modal_data']", prompt.get("multi_modal_data")):
        settings = processor_fields(prompt.get("mm_processor_kwargs") or mm_processor_kwargs)
        read = {"images": {"prompt": read, "images": images, **settings}}
    return Prompt(name, check.to_json(name, read), salt, None if ids is None else text)


def processor_fields(mm_processor_kwargs: object) -> dict[str, Any]:
    return {"mm_processor_kwargs": check.optional(check.json_object, "mm_processor_kwargs", mm_processor_kwargs) or {}}


def read_prompts(name: str, prompts: Any, mm_processor_kwargs: object = None) -> list[Prompt]:
    """One prompt or many. A list of integers is one."""
    if not check.is_collection(prompts):
        return [read_prompt(name, prompts, mm_processor_kwargs)]
    listed = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    if listed and isinstance(listed[0], Integral):
        return [read_prompt(name, listed)]
    return check.items(name, listed, lambda name, prompt: read_prompt(name, prompt, mm_processor_kwargs))


def conversations(name: str, messages: object) -> tuple[list[tuple[str, list[dict[str, Any]]]], bool]:
    """Each conversation with its name, and whether there was a list of them."""

    def read(name: str, turns: object) -> tuple[str, list[dict[str, Any]]]:
        return name, check.items(name, turns, plain_message)

    listed = check.items(name, messages, lambda _, item: item)
    many = not listed or check.is_collection(listed[0])
    return (check.items(name, listed, read) if many else [read(name, listed)]), many


def chat_fields(
    chat_template: object,
    add_generation_prompt: object,
    continue_final_message: object,
    tools: object,
    variables: object,
) -> dict[str, Any]:
    """All that goes into a template but the messages."""
    fields = {
        "chat_template": check.optional(check.text, "chat_template", chat_template),
        "add_generation_prompt": check.switch("add_generation_prompt", add_generation_prompt),
        "continue_final_message": check.switch("continue_final_message", continue_final_message),
        "tools": check.optional(check.items, "tools", tools, check.json_object) or [],
        "chat_template_kwargs": check.optional(check.json_object, "chat_template_kwargs", variables) or {},
    }
    if add_generation_prompt and continue_final_message:
        raise ValueError("continue_final_message needs add_generation_prompt=False.")
    return fields


def tokenization_fields(tokenization_kwargs: object) -> dict[str, Any]:
    """`add_special_tokens`, and the fields for truncation if it is asked for."""
    name = "tokenization_kwargs"
    given = check.optional(check.json_object, name, tokenization_kwargs) or {}
    special = given.pop("add_special_tokens", None)
    fields: dict[str, Any] = {
        "add_special_tokens": check.optional(check.switch, f"{name}['add_special_tokens']", special)
    }
    length = check.optional(check.integer, f"{name}['max_length']", given.pop("max_length", None), 1)
    # These are Transformers' keys. It keeps a text's start, and takes a length alone as a wish to truncate.
    truncation = given.pop("truncation", None)
    if truncation is None:
        truncation = length and given.get("truncate_prompt_tokens") is None
    if truncation and truncation != "do_not_truncate":
        fields |= {"truncate_prompt_tokens": length or -1, "truncation_side": "right"}
    if (keep := given.pop("truncate_prompt_tokens", None)) is not None:
        fields["truncate_prompt_tokens"] = check.integer(f"{name}['truncate_prompt_tokens']", keep, -1)
    if (side := given.pop("truncation_side", None)) is not None:
        fields["truncation_side"] = check.one_of(f"{name}['truncation_side']", side, ("left", "right"))
    check.refuse(**{f"{name}[{key!r}]": value for key, value in given.items()})
    return fields
