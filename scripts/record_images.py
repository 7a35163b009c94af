"""Record what Transformers computes in float32 for conversations with images, for tests/test_images_accuracy.py: on
tiny random checkpoints, which it writes, and on SmolVLM. `pictures` writes the test images.

Usage: python scripts/record_images.py LLAMA_CPP [NAME...]      (needs: torch, torchvision, pillow, transformers)

LLAMA_CPP is a checkout of llama.cpp, whose converter makes each random checkpoint's GGUF and mmproj files.
"""

import json
import shutil
import subprocess
import sys
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from fixtures import pictures, vision
from fixtures.common import randomize

ROOT = Path(__file__).parent.parent
OUT = ROOT / "tests/vision"
PUBLISHED = "HuggingFaceTB/SmolVLM-256M-Instruct"
# A turn's parts are texts, and the names of scenes.
CONVERSATIONS = [
    [["wide", "\nWhat colours does this have?"]],
    [["Compare ", "tall", "small", " in a sentence."], ["They differ."], ["And this? ", "square", "Say more."]],
]
PUBLISHED_CONVERSATIONS = [[[name, "Describe this image."]] for name in pictures.SCENES] + CONVERSATIONS[1:]
# The tests take the tokenizer from the checkpoint's folder, and the converter knows only published ones.
CONVERT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion.base import TextModel
def without_vocabulary(self, vocab_only, prepare=TextModel.prepare_metadata):
    self.set_vocab = lambda: self.gguf_writer.add_tokenizer_model("none")
    prepare(self, vocab_only)
TextModel.prepare_metadata = without_vocabulary
runpy.run_path(sys.argv.pop(1) + "/convert_hf_to_gguf.py", run_name="__main__")
"""
Record = dict[str, Any]


def messages_of(turns: list[list[str]]) -> list[Record]:
    def part(text: str) -> Record:
        return {"type": "image"} if text in pictures.SCENES else {"type": "text", "text": text}

    return [{"role": ["user", "assistant"][at % 2], "content": [*map(part, turn)]} for at, turn in enumerate(turns)]


def logprobs_of(model: Any, inputs: Record) -> torch.Tensor:
    if type(model).__name__.startswith("Gemma4Unified"):
        # Left alone, its forward pass would let images look ahead in the global layers too, unlike its generation.
        embeddings = model.get_input_embeddings()(inputs["input_ids"])
        positions = torch.arange(embeddings.shape[1])[None]
        types = inputs["mm_token_type_ids"]
        masks = model.create_masks_for_generate(model.config, embeddings, None, None, positions, types)
        inputs = inputs | {"attention_mask": masks}
    return model(**inputs, use_cache=False).logits[0].log_softmax(-1)  # type: ignore[no-any-return]


def record(model: Any, processor: Any, turns: list[list[str]], kwargs: Record, generated: int) -> Record:
    template = processor.chat_template or processor.tokenizer.chat_template
    prompt = processor.apply_chat_template(messages_of(turns), chat_template=template, add_generation_prompt=True)
    images = [Image.open(OUT / f"{part}.png") for turn in turns for part in turn if part in pictures.SCENES]
    inputs = dict(processor(text=[prompt], images=[images], add_special_tokens=False, return_tensors="pt", **kwargs))
    length = inputs["input_ids"].shape[1]
    settings = {"max_new_tokens": generated, "do_sample": False, "eos_token_id": []}
    ids = model.generate(**inputs, **settings)
    for key, filler in [("attention_mask", 1), ("token_type_ids", 0), ("mm_token_type_ids", 0)]:
        if key in inputs:
            inputs[key] = torch.nn.functional.pad(inputs[key], (0, generated), value=filler)
    scores = logprobs_of(model, inputs | {"input_ids": ids})[:-1]
    chosen = scores.gather(1, ids[0, 1:, None])[:, 0]
    ids, is_image = ids[0].tolist(), (ids[0] == model.config.image_token_id).tolist()
    # The logprobs of the tokens that are not placeholders, after the first.
    logprobs = [round(float(logprob), 5) for logprob, skipped in zip(chosen, is_image[1:], strict=True) if not skipped]
    greedy = scores[length - 1 :].argmax(-1) == torch.tensor(ids[length:])
    best = scores[length - 1 :].topk(2).values
    # The generated tokens that the pass above would have chosen too, up to a near-tie.
    kept = [*(greedy & (best[:, 0] - best[:, 1] > 0.005)).tolist(), False].index(False)
    return {
        "turns": turns,
        "kwargs": kwargs,
        "placeholder": model.config.image_token_id,
        "prompt": ids[:length],
        "generated": ids[length : length + kept],
        "logprobs": logprobs[: len(logprobs) - generated + kept],
    }


def write_records(path: Path, records: list[Record]) -> None:
    path.write_text(json.dumps(records, separators=(",", ":")) + "\n")


def as_published(model_type: str, name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
    if model_type == "gemma3":
        name = name.replace("vision_tower.", "vision_tower.vision_model.")
    if model_type == "qwen3_vl_moe" and ".experts." in name:
        tensor = tensor.transpose(1, 2)
    return name, tensor.contiguous().clone()


def write_model(folder: Path, config: Any, processor: Any) -> Any:
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomize(model, torch.float16)
    for name, buffer in model.named_buffers():
        means = {"input_min": -1.5, "output_min": -1.2, "input_max": 1.4, "output_max": 1.6, "std_scale": 1.0}
        if (part := name.rpartition(".")[2]) in (*means, "std_bias"):
            buffer.copy_(means.get(part, 0.0) + 0.2 * torch.randn_like(buffer))
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors").items()
    save_file(dict(as_published(config.model_type, *pair) for pair in tensors), folder / "model.safetensors")
    processor.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(processor.tokenizer.backend_tokenizer.to_str())
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def convert(converter: str, folder: Path) -> None:
    for name, flags in [("model", ["--no-mtp"] * (folder.name == "qwen3-5")), ("mmproj-model", ["--mmproj"])]:
        words = [converter, folder, "--outtype", "f16", "--outfile", folder / f"gguf/{name}.gguf", *flags]
        (folder / "gguf").mkdir(exist_ok=True)
        done = subprocess.run(
            [sys.executable, "-c", CONVERT, *map(str, words)], capture_output=True, text=True, check=False
        )
        if done.returncode:
            sys.exit(done.stderr)


@torch.no_grad()
def main(converter: str, names: list[str]) -> None:
    transformers.logging.disable_progress_bar()
    if "pictures" in names or not names:
        pictures.write_scenes(OUT)
        pictures.write_files(ROOT / "crates/image/tests/files")
        pictures.write_resized(ROOT / "crates/image/tests/resized")
    for make in vision.MODELS:
        folder = OUT / make.__name__.replace("_", "-")
        if folder.name in names or not names:
            torch.manual_seed(zlib.crc32(folder.name.encode()))
            shutil.rmtree(folder, ignore_errors=True)
            config, processor, kwargs = make()
            model = write_model(folder, config, processor)
            cases = [(CONVERSATIONS[0], {}), (CONVERSATIONS[1], {}), (CONVERSATIONS[1], kwargs)]
            write_records(folder / "expected.json", [record(model, processor, *case, 6) for case in cases])
            convert(converter, folder)
    if "published" in names or not names:
        model = transformers.AutoModelForImageTextToText.from_pretrained(PUBLISHED, dtype=torch.float32)
        processor = transformers.AutoProcessor.from_pretrained(PUBLISHED)
        cases = [
            (turns, {"size": {"longest_edge": 1024}} if len(turns) > 1 else {}) for turns in PUBLISHED_CONVERSATIONS
        ]
        write_records(OUT / "published.json", [record(model, processor, *case, 24) for case in cases])


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
