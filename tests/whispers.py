"""A Whisper that starts at once, and sound for it."""

import io
import json
import wave

WHISPER = "openai/whisper-base"


def silence(seconds):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 1000, 0, "NONE", ""))
        writer.writeframes(bytes(2000 * seconds))
    return file.getvalue()


def small(folder):
    """The flags for a made-up model with Whisper's tokenizer and a window of 1 s, for what needs no real words."""
    stack = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in stack.items()}
    config = {"model_type": "whisper", "vocab_size": 51865, "d_model": 32, "num_mel_bins": 128, **sizes}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"max_source_positions": 50, "max_target_positions": 24}))
    return [folder, "--tokenizer", WHISPER, "--load-format", "dummy", "--threads", 1]
