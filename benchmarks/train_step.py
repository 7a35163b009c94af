"""Times one LoRA training step of PEFT with PyTorch: the twin of `cargo bench -p tokenmill-train`.

Usage: python benchmarks/train_step.py MODEL_FOLDER float32|bfloat16 [EXAMPLES_AT_A_TIME]
Needs: torch, transformers, peft
"""

import statistics
import sys
import time

import peft
import torch
import transformers

RANK, EXAMPLES, TOKENS, STEPS = 16, 8, 256, 3
MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"]


def main(folder: str, dtype: str, at_a_time: str = str(EXAMPLES)) -> None:
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    config = peft.LoraConfig(r=RANK, lora_alpha=32, target_modules=MODULES)
    # An adapter in the model's own type is PEFT's fastest.
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=False)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-4, fused=True)
    seconds = []
    for _ in range(1 + STEPS):
        tokens = torch.randint(base.config.vocab_size, (EXAMPLES, TOKENS + 1))
        began = time.perf_counter()
        for part in tokens.split(int(at_a_time)):
            logits = model(part[:, :-1], use_cache=False).logits.flatten(0, 1)
            torch.nn.functional.cross_entropy(logits, part[:, 1:].flatten(), reduction="sum").backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
    print(f"{statistics.median(seconds[1:]):.2f} s a step on {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main(*sys.argv[1:])
