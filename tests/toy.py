"""A model with made-up weights and a token for each byte. It starts at once, and a test dictates what it says."""

import json

SPECIAL = ["<end>", "<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>"]
TOKENS = 256 + len(SPECIAL)
# Wider than the tokenizer, as Qwen's output layer is.
VOCABULARY = 320
CONTEXT = 400_000
# Attention makes this take many minutes.
ENDLESS = {"max_tokens": CONTEXT, "ignore_eos": True}
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
TEMPLATE = TURNS + "{% if add_generation_prompt %}assistant: {% endif %}"


def token(text):
    return 256 + SPECIAL.index(text) if text in SPECIAL else ord(text)


def favour(*texts):
    """A logit_bias for these tokens, the first most."""
    return {str(token(text)): 100 - 20 * place for place, text in enumerate(texts)}


SWITCH = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
LAMP = {"type": "function", "function": {"name": "set_lamp", "parameters": SWITCH}}
# Makes the model switch the lamp on, and end as soon as it may.
BRIEF = favour("<end>", "]", "t")


ARGUMENTS = "{{ call.function.arguments | tojson }}"
NAME = "{{ call.function.name }}"
# How a template writes each `call`, by the parser that reads it.
CALLS = {
    "none": f"{NAME}({ARGUMENTS})",
    "hermes": f'<tool_call>{{"name": "{NAME}", "arguments": {ARGUMENTS}}}</tool_call>',
    "llama3_json": f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}{{{{ "" if loop.last else "; " }}}}',
    "mistral": f'[TOOL_CALLS][{{"name": "{NAME}", "arguments": {ARGUMENTS}}}]',
    "qwen3_coder": f"<tool_call>\n<function={NAME}>\n"
    "{% for key, value in call.function.arguments.items() %}<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "openai": f" to=functions.{NAME}<|channel|>commentary json<|message|>{ARGUMENTS}",
}
LAMP_CALL = '<tool_call>{"name": "set_lamp", "arguments": {"on": true}}</tool_call>'


def template(parser="none", thinks=False, opening=""):
    """A template that lists tools and writes calls. If it `thinks`, it has the closing tag in a comment."""
    return (
        "{# </think> #}" * thinks + "{% for tool in tools or [] %}tool {{ tool.function.name }}\n{% endfor %}"
        "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        f"{{% for call in m.tool_calls or [] %}}{CALLS[parser]}{{% endfor %}}"
        f";{{% endfor %}}assistant: {opening}"
    )


def tokenizer():
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {chr(256 + at): byte for at, byte in enumerate(others)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "added_tokens": [{"id": token(text), "content": text, "special": True} | plain for text in SPECIAL],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def write(folder, generation_config=None, **changes):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-5,
        "eos_token_id": token("<end>"),
    }
    files = {
        "config": config | changes,
        "generation_config": generation_config or {},
        "tokenizer": tokenizer(),
        "tokenizer_config": {"eos_token": "<end>", "chat_template": TEMPLATE},
    }
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
