"""Make the audio clips that the tests use, and record what Transformers computes on them in float32.

Usage: python scripts/record_speech.py      (needs: torch, transformers, and the programs espeak-ng and ffmpeg)
"""

import json
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration, WhisperProcessor

MODEL = "openai/whisper-base"
ROOT = Path(__file__).parent.parent
CLIPS, SPEECH = ROOT / "crates/audio/clips", ROOT / "tests/speech"
RATE = 16_000
SWEEP = "0.5*sin(2*PI*(300+1000*t)*t)"
# Noise that starts suddenly and fades, in another rhythm on each channel, takes short windows and every code book.
BURSTS = "|".join(f"'(random({at})-0.5)*exp(-40*mod(t,0.{11 + at}))'" for at in range(7))

ENCODINGS = {
    "adpcm.wav": "-ar 8000 -c:a adpcm_ima_wav",
    "mu-law.wav": "-ar 8000 -c:a pcm_mulaw",
    "stereo.mp3": "-ar 44100 -ac 2 -b:a 48k",
    "headless.mp3": "-ar 16000 -b:a 24k -write_xing 0 -id3v2_version 0",
    "six.flac": "-ar 8000 -ac 6 -sample_fmt s16 -metadata_header_padding 0 -frame_size 1024",
    "vorbis.ogg": "-ar 22050 -c:a libvorbis",
    "opus.ogg": "-ac 2 -c:a libopus -b:a 32k",
    "six-opus.ogg": "-ac 6 -c:a libopus -b:a 96k",
    "aac.m4a": "-ar 16000 -b:a 32k",
    "fragments.m4a": "-ar 16000 -ac 2 -b:a 48k -movflags frag_keyframe+empty_moov",
    "alac.m4a": "-ar 8000 -c:a alac -sample_fmt s16p -movflags faststart",
    "5.1.m4a": "-ar 16000 -af pan=5.1|c0=0.1*c0|c1=0.2*c0|c2=c0|c4=0.3*c0|c5=0.8*c0 -b:a 160k",
    "quad.m4a": "-ar 16000 -af pan=quad|c1=0.2*c0|c2=0.4*c0|c3=c0 -b:a 112k",
    "opus.webm": "-c:a libopus -b:a 24k",
    "live.webm": "-c:a libopus -b:a 24k -live 1",
}
SENTENCES = {
    "boat": ("en-us", "The small boat left the harbor before sunrise, and the fishermen watched the weather."),
    "mill": ("en-us", "The old mill stands beside the river. Every morning the farmers bring their wheat there."),
    "train": ("en-us", "Please remember that the last train to the city leaves at seven in the evening."),
    "spanish": ("es", "Buenos días. Mi hermano trabaja en una escuela muy grande, cerca de la playa."),
}
# Each has the clips to join, and the request's fields.
CASES: dict[str, tuple[list[str], dict[str, Any]]] = {
    "plain": (["boat"], {}),
    "timed": (["mill", "train"], {"timestamps": True}),
    "prompted": (["boat"], {"prompt": "THE HARBOUR LOG, IN CAPITALS.", "language": "en"}),
    "spanish": (["spanish"], {"timestamps": True}),
    "translated": (["spanish"], {"task": "translate"}),
    "long": (["boat", "mill", "train", "mill", "boat", "train", "mill"], {"timestamps": True}),
}


def ffmpeg(*words: str | Path, data: bytes = b"") -> bytes:
    return subprocess.check_output(["ffmpeg", "-v", "error", "-y", *words], input=data)


def encode(source: list[str], flags: str, path: Path, data: bytes = b"") -> None:
    ffmpeg(*source, *flags.split(), "-bitexact", "-map_metadata", "-1", path, data=data)


def record_features() -> str:
    """A line has the least number of frames, a frame's number, and its bands."""
    time = np.arange(RATE // 2) / RATE
    sweep = (0.5 * np.sin(2 * np.pi * (300 + 1000 * time) * time)).astype(np.float32)
    lines = []
    for bands, least, frames in [(80, 3000, [0, 17, 50, 2999]), (128, 3000, [33]), (80, 0, [1, 49])]:
        padding = "max_length" if least else "longest"
        features = WhisperFeatureExtractor(bands)(sweep, sampling_rate=RATE, padding=padding).input_features[0]
        lines += [" ".join([str(least), str(at), *(f"{value:.4f}" for value in features[:, at])]) for at in frames]
    return "\n".join(lines) + "\n"


@torch.no_grad()
def record(model: Any, processor: Any, clips: list[str], fields: dict[str, Any]) -> dict[str, Any]:
    joined = b"".join((SPEECH / f"{name}.mp3").read_bytes() for name in clips)
    samples = np.frombuffer(ffmpeg("-f", "mp3", "-i", "-", "-f", "f32le", "-", data=joined), np.float32)
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
    inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
    timed = fields.get("timestamps", False)
    output = model.generate(
        **inputs,
        task=fields.get("task", "transcribe"),
        language=fields.get("language"),
        prompt_ids=processor.get_prompt_ids(fields["prompt"], return_tensors="pt") if "prompt" in fields else None,
        return_timestamps=timed,
        return_token_timestamps=timed,
        return_segments=True,
    )
    text = processor.decode(output["sequences"][0], skip_special_tokens=True)
    case = {"clips": clips, **fields, "duration": len(samples) / RATE, "text": text}
    if not timed:
        return case
    segments = output["segments"][0]
    case["segments"] = [
        {
            "start": round(float(segment["start"]), 2),
            "end": round(float(segment["end"]), 2),
            "tokens": segment["tokens"].tolist(),
            "token_ends": [round(time, 2) for time in segment["token_timestamps"].tolist()],
        }
        for segment in segments
    ]
    # The first window's logprobs, before any token is suppressed.
    tokens = segments[0]["result"]["sequences"]
    logits = model(inputs.input_features[..., :3000], decoder_input_ids=tokens[None, :-1]).logits[0]
    logprobs = logits.log_softmax(-1)
    no_speech = processor.tokenizer.convert_tokens_to_ids("<|nocaptions|>")
    return case | {
        "language": processor.tokenizer.convert_ids_to_tokens(int(tokens[1]))[2:-2],
        "avg_logprob": round(float(logprobs.gather(1, tokens[1:, None])[2:].mean()), 5),
        "no_speech_prob": round(float(logprobs[0, no_speech].exp()), 5),
    }


def main() -> None:
    for folder in CLIPS, SPEECH:
        folder.mkdir(exist_ok=True)
    for name, flags in ENCODINGS.items():
        encode(["-f", "lavfi", "-i", f"aevalsrc={SWEEP}:s=48000:d=0.5"], flags, CLIPS / name)
    bursts = ["-f", "lavfi", "-i", f"aevalsrc={BURSTS}:c=6.1:s=16000:d=0.3"]
    encode(bursts, "-b:a 200k -aac_pns 0", CLIPS / "bursts.aac")
    decoded = ffmpeg("-i", CLIPS / "bursts.aac", "-f", "f32le", "-")
    (CLIPS / "bursts.f32").write_bytes(np.frombuffer(decoded, "<f4").reshape(-1, 7).mean(1)[::16].tobytes())
    (CLIPS / "features.txt").write_text(record_features())
    for name, (voice, sentence) in SENTENCES.items():
        spoken = subprocess.check_output(["espeak-ng", "-v", voice, "-s", "150", "--stdout", sentence])
        encode(["-i", "-"], ENCODINGS["headless.mp3"], SPEECH / f"{name}.mp3", spoken)
    model, processor = WhisperForConditionalGeneration.from_pretrained(MODEL), WhisperProcessor.from_pretrained(MODEL)
    cases = [f"{json.dumps(name)}: {json.dumps(record(model, processor, *case))}" for name, case in CASES.items()]
    (SPEECH / "expected.json").write_text("{\n" + ",\n".join(cases) + "\n}\n")


if __name__ == "__main__":
    main()
