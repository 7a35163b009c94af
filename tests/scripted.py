"""A model that says what a test dictates, to any client: its next token depends only on the last one.

Its template ends with a token for the number of tool results so far. That leads through the two tokens of a reply,
and then to the end.
"""

import json
import re
import struct

import toy
from tensors import HIDDEN, SHAPES

# As today's templates are: one system message at most, and by default reasoning only since the last question.
TEMPLATE = (
    "{% set ns = namespace(question=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.question = loop.index %}{% endif %}{% endfor %}"
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('The system message comes first.') }}{% endif %}"
    "<{{ m.role }}>"
    "{% if m.reasoning_content and (preserve_thinking or loop.index > ns.question) %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}" + toy.CALLS["qwen3_coder"] + "{% endfor %}"
    "{% endfor %}<assistant>"
)


def call(name, **arguments):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def write(folder, replies, template=TEMPLATE, **changes):
    """A request without tools gets the last reply."""
    toy.write(folder, num_hidden_layers=1, **changes)
    tokenizer = toy.tokenizer()
    vocabulary = tokenizer["model"]["vocab"]
    spelling = {byte: letter for letter, byte in vocabulary.items()}
    vocabulary |= {added["content"]: added["id"] for added in tokenizer["added_tokens"]}

    def token(text):
        return vocabulary.setdefault("".join(spelling[byte] for byte in text.encode()), len(vocabulary))

    following = {}
    for turn, reply in enumerate(replies):
        text = f"<think>Step {turn}.</think>{reply}"
        # A call is cut where its first value starts.
        middle = found.end() if (found := re.search(r"<parameter=\w+>\n", text)) else len(text) - 1
        cue, first, second = token(f"<turn{turn}>"), token(text[:middle]), token(text[middle:])
        following |= {cue: first, first: second, second: toy.token("<end>")}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": cue, "content": f"<turn{turn}>"})
    last = len(replies) - 1
    results = "messages | selectattr('role', 'eq', 'tool') | list | length"
    cue = f"<turn{{{{ [{results}, {last}] | min if tools else {last} }}}}>"
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": template + cue}))

    embedding, head = ([0.0] * toy.VOCABULARY * HIDDEN for _ in range(2))
    for place, (current, upcoming) in enumerate(following.items()):
        embedding[current * HIDDEN + place], head[upcoming * HIDDEN + place] = 1, 10
    norms = ["model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"]
    tensors = {name: ((HIDDEN,), [1.0] * HIDDEN) for name in norms}
    tensors |= {f"model.layers.0.{name}": (shape, [0.0] * shape[0] * shape[1]) for name, shape in SHAPES.items()}
    tensors |= {
        "model.embed_tokens": ((toy.VOCABULARY, HIDDEN), embedding),
        "lm_head": ((toy.VOCABULARY, HIDDEN), head),
    }
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        header[f"{name}.weight"] = {
            "dtype": "F32",
            "shape": shape,
            "data_offsets": [len(data), len(data) + 4 * len(values)],
        }
        data += struct.pack(f"<{len(values)}f", *values)
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    return folder
