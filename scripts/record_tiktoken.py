"""Train a tiny vocabulary in tiktoken's format, and record the ids that tiktoken gives with Kimi's pattern.

Usage: python scripts/record_tiktoken.py      (needs: tiktoken, and what record_tokenizers.py needs)
"""

import base64
import json

import tiktoken
from tiktoken._educational import bpe_train

from record_tokenizers import FINE_POINTS, OUT, PATTERNS, TEXTS, UNSEEN


def main() -> None:
    # Merges are learnt across words, so that cutting words in the wrong places gives other tokens.
    ranks = bpe_train("\n".join(TEXTS + FINE_POINTS * 2), 480, "(?s).+", visualise=None)
    special = {"[BOS]": len(ranks), "<|reserved_token_481|>": len(ranks) + 1, "<|im_end|>": len(ranks) + 2}
    encoding = tiktoken.Encoding(
        "tiny", pat_str=PATTERNS["kimi-k2"][0][0], mergeable_ranks=ranks, special_tokens=special
    )
    texts = [*TEXTS, *FINE_POINTS, *UNSEEN, "[BOS]the<|reserved_token_481|> mill<|im_end|>"]
    recording = {
        "model": "".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()),
        "cases": [[text, encoding.encode(text, allowed_special="all")] for text in texts],
    }
    OUT.with_name("tiktoken.json").write_text(json.dumps(recording, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
