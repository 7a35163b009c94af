"""The models and the pictures in `vision/`, and conversations that have them."""

import base64
import io
import json
from pathlib import Path

FOLDER = Path(__file__).parent / "vision"
FAMILIES = sorted(path.parent.name for path in FOLDER.glob("*/expected.json"))
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SCORED = {"logprobs": True, "prompt_logprobs": 0, "return_token_ids": True, "ignore_eos": True}


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def url_of(name):
    return data_url((FOLDER / f"{name}.png").read_bytes())


def flat(colour, size=(64, 64), kind="PNG"):
    from PIL import Image

    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, kind)
    return file.getvalue()


def part(item):
    """A file's bytes, a URL, the name of a picture, or a text."""
    if isinstance(item, bytes):
        item = data_url(item)
    elif item.isalpha() and (FOLDER / f"{item}.png").exists():
        item = url_of(item)
    is_url = item.startswith(("data:", "http:", "file:"))
    return {"type": "image_url", "image_url": {"url": item}} if is_url else {"type": "text", "text": item}


def chat(*turns):
    """The user's and the assistant's, in turn."""
    return [{"role": ["user", "assistant"][at % 2], "content": [*map(part, turn)]} for at, turn in enumerate(turns)]


def recordings(name):
    return json.loads((FOLDER / ("published.json" if name == SMOLVLM else f"{name}/expected.json")).read_text())


def errors_against(server, expected):
    """How far each logprob is from Transformers', whose tokens the server must have too."""
    request = {"messages": chat(*expected["turns"]), "mm_processor_kwargs": expected["kwargs"]}
    answer = server.answer("/v1/chat/completions", max_tokens=len(expected["generated"]), **request | SCORED)
    (choice,) = answer["choices"]
    assert answer["prompt_token_ids"] == expected["prompt"]
    assert choice["token_ids"] == expected["generated"]
    scored = zip(expected["prompt"][1:], answer["prompt_logprobs"][1:], strict=True)
    logprobs = [scores[str(token)]["logprob"] for token, scores in scored if token != expected["placeholder"]]
    logprobs += [entry["logprob"] for entry in choice["logprobs"]["content"]]
    return [abs(got - right) for got, right in zip(logprobs, expected["logprobs"], strict=True)]
