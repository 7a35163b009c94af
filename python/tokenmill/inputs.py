"""The forms that a prompt takes."""

from typing import Any, TypeAlias, TypedDict


class _Options(TypedDict, total=False):
    cache_salt: str
    # {"image": one or a list}, with the model's marker for each in the prompt.
    multi_modal_data: dict[str, Any]
    mm_processor_kwargs: dict[str, Any]


class TextPrompt(_Options):
    prompt: str


class _Captioned(_Options, total=False):
    prompt: str


class TokensPrompt(_Captioned):
    """Its `prompt`, if it has one, is only passed on to the output."""

    prompt_token_ids: list[int]


PromptType: TypeAlias = str | TextPrompt | TokensPrompt | list[int]
