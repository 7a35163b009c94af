"""The helper that vLLM's users take request ids from."""

import uuid


def random_uuid() -> str:
    return uuid.uuid4().hex
