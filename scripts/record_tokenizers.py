"""Train tiny tokenizers, and record each as GGUF metadata with the ids that its own library gives.

Usage: python scripts/record_tokenizers.py      (needs: transformers, sentencepiece)
"""

import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sentencepiece
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import GemmaTokenizer, GPT2Tokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

OUT = Path(__file__).parent.parent / "crates/text/tests/chat/tokenizers.json"
NORMAL, UNKNOWN, CONTROL, BYTE = 1, 2, 3, 6

TEXTS = [
    "The miller's wheel turns, and the miller'S daughter doesn't grind the rye.",
    "In 1874 the mill ground 12345 sacks at 0.0625 each (1874/12).",
    "  two spaces,   three\tand a tab \n\n  then lines;\r\n\r\nthe end  ",
    "def grind(sacks):\n    return [sack*2 for sack in sacks]  # twice!!\n",
    "Grüße, déjà vu, 水車 and 🌾.",
    "the theme then thins",
    " ",
]
UNSEEN = ["Ünseen 字 cafe\u0301 x=1874187;\n\n\n", ""]
# Where the newer pre-tokenizers part ways: marks, changes of case, Han beside other letters, and a word after a dot.
FINE_POINTS = ["चक्की का पहिया", "millStone HTTPServer's", "mill水車みずぐるまmill", "sacks.grind(+x);\n//x"]

CLASSES: dict[str, Any] = {"gpt-2": GPT2Tokenizer, "qwen2": Qwen2Tokenizer, "qwen35": Qwen3_5Tokenizer}
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"


def cased(tail: str, digits: str, after_marks: str, excluded: str = "") -> str:
    lead = r"[^\r\n\p{L}\p{N}]?"
    upper, lower = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{excluded}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = f"{lead}{upper}*{lower}+{tail}|{lead}{upper}+{lower}*{tail}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_marks}]*|{SPACES}"


# Transformers has no class for these. Each has its published patterns, and says whether it adds a start token.
PATTERNS = {
    "llama-bpe": ([TikTokenConverter().pattern], True),
    "glm4": ([TikTokenConverter().pattern], False),
    "smaug-bpe": ([TikTokenConverter().pattern], False),
    "pixtral": ([cased("", "", "/")], True),
    "gpt-4o": ([cased(CONTRACTION, "{1,3}", "/")], False),
    "kimi-k2": ([r"\p{Han}+|" + cased(CONTRACTION, "{1,3}", "", r"&&[^\p{Han}]")], False),
    "deepseek-v3": (
        [
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
        ],
        False,
    ),
}


def recording(metadata: dict[str, Any], encode: Callable[[str], list[int]]) -> dict[str, Any]:
    metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    return {"metadata": metadata, "cases": [[text, encode(text)] for text in TEXTS + FINE_POINTS + UNSEEN]}


def pieces(prefix_space: bool) -> dict[str, Any]:
    """Llama 2, Mistral and Phi-3 put a space before the text, and Gemma does not."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=model,
        model_type="bpe",
        vocab_size=420,
        byte_fallback=True,
        add_dummy_prefix=prefix_space,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    own = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(own.vocab_size())
    tests = {UNKNOWN: own.is_unknown, CONTROL: own.is_control, BYTE: own.is_byte}
    metadata = {
        "model": "llama",
        "tokens": [own.id_to_piece(i) for i in ids],
        "scores": [own.get_score(i) for i in ids],
        "token_type": [next((kind for kind, test in tests.items() if test(i)), NORMAL) for i in ids],
        "bos_token_id": own.bos_id(),
        "eos_token_id": own.eos_id(),
        "add_space_prefix": prefix_space,
    }
    return recording(metadata, lambda text: own.encode(text, add_bos=True))


def byte_level(pre: str) -> dict[str, Any]:
    # Merges are learnt across words, so that cutting words in the wrong places gives other tokens.
    own = Tokenizer(models.BPE())
    own.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=520, initial_alphabet=alphabet, special_tokens=["<s>", "</s>"])
    own.train_from_iterator(TEXTS + FINE_POINTS * 2, trainer)
    model = json.loads(own.to_str())["model"]
    vocab, merges = model["vocab"], [tuple(pair) for pair in model["merges"]]
    metadata = {
        "model": "gpt2",
        "pre": pre,
        "tokens": sorted(vocab, key=vocab.get),
        "token_type": [CONTROL, CONTROL] + [NORMAL] * (len(vocab) - 2),
        "merges": [" ".join(pair) for pair in merges],
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    if pre in CLASSES:
        return recording(metadata, CLASSES[pre](vocab=vocab, merges=merges).encode)
    patterns, starts = PATTERNS[pre]
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    own.model = models.BPE(vocab, merges, ignore_merges=pre != "deepseek-v3")
    own.pre_tokenizer = pre_tokenizers.Sequence([*splits, own.pre_tokenizer])
    return recording(metadata, lambda text: [0] * starts + own.encode(text).ids)


def gemma4() -> dict[str, Any]:
    """SentencePiece's spelling, with merges in place of scores."""
    own = Tokenizer(models.BPE())
    reserved = ["<s>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=450, special_tokens=reserved)
    own.train_from_iterator([text.replace(" ", "▁") for text in TEXTS], trainer)
    model = json.loads(own.to_str())["model"]
    vocab, merges = model["vocab"], [tuple(pair) for pair in model["merges"]]
    metadata = {
        "model": "gemma4",
        "tokens": sorted(vocab, key=vocab.get),
        "token_type": [CONTROL, CONTROL, UNKNOWN] + [BYTE] * 256 + [NORMAL] * (len(vocab) - len(reserved)),
        "merges": [" ".join(pair) for pair in merges],
        "bos_token_id": 0,
        "eos_token_id": 1,
        "add_bos_token": False,
    }
    original = GemmaTokenizer(vocab=vocab, merges=merges)
    return recording(metadata, lambda text: [0, *original.encode(text, add_special_tokens=False)])


def main() -> None:
    recordings = {"sentencepiece": pieces(True), "sentencepiece without a space": pieces(False)}
    recordings |= {pre: byte_level(pre) for pre in [*CLASSES, *PATTERNS]} | {"gemma4": gemma4()}
    lines = [f'"{name}": {json.dumps(value, ensure_ascii=False)}' for name, value in recordings.items()]
    OUT.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
