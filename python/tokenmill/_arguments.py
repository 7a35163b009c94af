"""Checks of arguments. Each returns the plain value, or raises an error that names the argument."""

import json
import numbers
import operator
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, TypeVar

T = TypeVar("T")

LARGEST = 2**63 - 1
LARGEST_TOKEN = 2**32 - 1


def wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {expected}, got {type(value).__name__} {reprlib.repr(value)}.")


def instance(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise wrong_type(name, f"a {kind.__name__}", value)
    return value


def integer(name: str, value: Any, least: int = -LARGEST - 1, most: int = LARGEST) -> int:
    """NumPy's and PyTorch's integers count, and `True` does not."""
    try:
        whole = operator.index(value)
    except TypeError:
        raise wrong_type(name, "an integer", value) from None
    if isinstance(value, bool):
        raise wrong_type(name, "an integer", value)
    if not least <= whole <= most:
        raise ValueError(f"{name} must be {f'at least {least}' if whole < least else f'at most {most}'}, got {whole}.")
    return whole


def number(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise wrong_type(name, "a number", value)
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large.") from None


def switch(name: str, value: object) -> bool:
    if isinstance(value, Sized) or value not in (True, False):
        raise wrong_type(name, "True or False", value)
    return bool(value)


def text(name: str, value: object) -> str:
    string = instance(name, value, str)
    try:
        string.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode: it has a lone surrogate at index {error.start}.") from None
    return string


def is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray | Mapping)


def items(name: str, value: Any, check: Callable[[str, Any], T]) -> list[T]:
    if not is_collection(value):
        raise wrong_type(name, "a list", value)
    return [check(f"{name}[{index}]", item) for index, item in enumerate(value)]


def for_each(name: str, value: object, count: int, read: Callable[[str, Any], T]) -> list[T]:
    """A value for each of `count` prompts, from one for all or from a list."""
    if not is_collection(value):
        return [read(name, value)] * count
    values = items(name, value, read)
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} entries, for {count} prompts.")
    return values


def token_id(name: str, value: object) -> int:
    return integer(name, value, 0, LARGEST_TOKEN)


def token_ids(name: str, value: Any) -> list[int]:
    ids = value.tolist() if hasattr(value, "tolist") else value
    # Prompts are long, and nearly always plain.
    if type(ids) is list and set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= LARGEST_TOKEN:
        return ids.copy()
    return items(name, ids, token_id)


def optional(check: Callable[..., T], name: str, value: object, *more: Any) -> T | None:
    return None if value is None else check(name, value, *more)


def one_of(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {reprlib.repr(value)}.")
    return value


def refuse(**unsupported: object) -> None:
    """For what vLLM has and Tokenmill lacks. An empty value asks for nothing."""
    for name, value in unsupported.items():
        if len(value) if isinstance(value, Sized) else value:
            raise ValueError(f"{name} is not supported.")


def to_json(name: str, value: object) -> bytes:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name} must be plain JSON data: {error}") from None


def json_object(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise wrong_type(name, "a dict", value)
    fields = dict(value)
    to_json(name, fields)
    return fields
