"""The forms that a prompt takes."""

from typing import TypeAlias, TypedDict


class _Salted(TypedDict, total=False):
    cache_salt: str


class TextPrompt(_Salted):
    prompt: str


class _Captioned(_Salted, total=False):
    prompt: str


class TokensPrompt(_Captioned):
    """Its `prompt`, if it has one, is only passed on to the output."""

    prompt_token_ids: list[int]


PromptType: TypeAlias = str | TextPrompt | TokensPrompt | list[int]
