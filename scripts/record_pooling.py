"""Record what sentence-transformers and Transformers compute in float32, for tests/test_pooling_accuracy.py: on tiny
random checkpoints, which it writes, and on published ones.

Usage: python scripts/record_pooling.py [NAME...]      (needs: torch, transformers, sentence-transformers)
"""

import json
import shutil
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

from fixtures.common import randomize, write_json

OUT = Path(__file__).parent.parent / "tests/pooling"
SAMPLES = json.loads((OUT / "samples.json").read_text())
TEXTS, QUERY, DOCUMENTS = SAMPLES["texts"], SAMPLES["query"], SAMPLES["documents"]
# More than one tile of keys.
POSITIONS = 300
SHAPE = {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 2}
DISTILLED_SHAPE = {"dim": 40, "hidden_dim": 56, "n_layers": 2, "n_heads": 2}
DECODER_SHAPE = SHAPE | {"num_key_value_heads": 1, "head_dim": 20}
MODERN_SHAPE = SHAPE | {"num_hidden_layers": 4, "local_attention": 24, "cls_token_id": 2, "sep_token_id": 3}
MODERN_SHAPE |= {"bos_token_id": 2, "eos_token_id": 3}
BIAS = "encoder.relative_attention_bias.weight"
Record = dict[str, Any]


def rounded(values: Any) -> Any:
    return [rounded(value) for value in values] if values.ndim else round(float(values), 6)


def make(folder: Path, architecture: str, tokenizer_class: str, **config: Any) -> None:
    """A random model, and a tokenizer that is trained on the samples."""
    tokenizer = getattr(transformers, tokenizer_class)()
    tokenizer = tokenizer.train_new_from_iterator([[*TEXTS, *DOCUMENTS, "yes no"]], vocab_size=300, show_progress=False)
    tokenizer.model_max_length = POSITIONS
    tokenizer.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(tokenizer.backend_tokenizer.to_str())
    model_class = getattr(transformers, architecture)
    positions = POSITIONS + 2 * ("Roberta" in architecture or "MPNet" in architecture)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": positions, "pad_token_id": tokenizer.pad_token_id}
    model = model_class(model_class.config_class(**sizes | config))
    randomize(model, torch.float16)
    model.save_pretrained(folder)


def add_modules(folder: Path, *modules: Any) -> None:
    stack = SentenceTransformer(modules=[Transformer(str(folder)), *modules], device="cpu")
    tokenizer = (folder / "tokenizer.json").read_text()
    stack.save(str(folder), create_model_card=False)
    (folder / "tokenizer.json").write_text(tokenizer)


def embeddings(model: str | Path) -> Record:
    stack = SentenceTransformer(str(model), device="cpu").float()
    counts = [len(stack.tokenizer(text, truncation=True, max_length=stack.max_seq_length).input_ids) for text in TEXTS]
    return {"route": "/v1/embeddings", "tokens": sum(counts), "values": rounded(stack.encode(TEXTS, batch_size=1))}


def scores(model: str | Path) -> Record:
    encoder = CrossEncoder(str(model), device="cpu").float()
    counts = [len(encoder.tokenizer(QUERY, document, truncation=True).input_ids) for document in DOCUMENTS]
    values = encoder.predict([(QUERY, document) for document in DOCUMENTS], batch_size=1)
    return {"route": "/score", "tokens": sum(counts), "values": rounded(values[:, None])}


def outputs(model: str | Path, kind: str, route: str, read: Callable[[Any, Any], Any], pairs: bool = False) -> Record:
    """`read` takes Transformers' output for one input, and the tokenizer."""
    network = getattr(transformers, kind).from_pretrained(model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    inputs = [(QUERY, document) for document in DOCUMENTS] if pairs else [(text,) for text in TEXTS]
    encoded = [tokenizer(*texts, truncation=True, return_tensors="pt") for texts in inputs]
    values = [rounded(read(network(**one), tokenizer).flatten()) for one in encoded]
    return {"route": route, "tokens": sum(one.input_ids.numel() for one in encoded), "values": values}


def classes(model: str | Path, squash: Callable[[Any], Any] = lambda logits: logits.softmax(-1)) -> Record:
    return outputs(model, "AutoModelForSequenceClassification", "/classify", lambda output, _: squash(output.logits))


def first_states(model: str | Path) -> Record:
    return outputs(model, "AutoModel", "/v1/embeddings", lambda output, _: unit(output.last_hidden_state[0, 0]))


def bert_mean_dense(folder: Path) -> Record:
    """As old checkpoints are: only a vocab.txt, and TensorFlow's names for norms."""
    make(folder, "BertModel", "BertTokenizer", **SHAPE)
    add_modules(folder, Pooling(40, "mean"), Dense(40, 24), Normalize())
    record = embeddings(folder)
    words = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "vocab.txt").write_text("".join(f"{word}\n" for word in sorted(words, key=words.get)))
    (folder / "tokenizer.json").unlink()
    weights = load_file(folder / "model.safetensors").items()
    old = {k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v.clone() for k, v in weights}
    save_file(old, folder / "model.safetensors")
    return record


def roberta_max(folder: Path) -> Record:
    make(folder, "RobertaModel", "RobertaTokenizer", type_vocab_size=1, layer_norm_eps=1e-2, **SHAPE)
    add_modules(folder, Pooling(40, "max"))
    return embeddings(folder)


def distilbert_masked(folder: Path) -> Record:
    make(folder, "DistilBertForMaskedLM", "BertTokenizer", **DISTILLED_SHAPE)
    return first_states(folder)


def xlm_roberta_reranker(folder: Path) -> Record:
    make(folder, "XLMRobertaForSequenceClassification", "XLMRobertaTokenizer", num_labels=1, type_vocab_size=1, **SHAPE)
    return scores(folder)


def bert_multi_label(folder: Path) -> Record:
    labels = {"id2label": dict(enumerate(["river", "bread", "night"])), "problem_type": "multi_label_classification"}
    make(folder, "BertForSequenceClassification", "BertTokenizer", **SHAPE | labels)
    return classes(folder, torch.sigmoid)


def bert_tagger(folder: Path) -> Record:
    make(folder, "BertForTokenClassification", "BertTokenizer", num_labels=2, **SHAPE)
    return outputs(folder, "AutoModelForTokenClassification", "/pooling", lambda output, _: output.logits.softmax(-1))


def mpnet_mean(folder: Path) -> Record:
    make(folder, "MPNetModel", "RobertaTokenizer", **SHAPE)
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {BIAS: 2 * weights[BIAS]}, folder / "model.safetensors")
    add_modules(folder, Pooling(40, "mean"), Normalize())
    return embeddings(folder)


def modernbert_mean(folder: Path) -> Record:
    make(folder, "ModernBertModel", "BertTokenizer", **MODERN_SHAPE)
    add_modules(folder, Pooling(40, "mean"), Normalize())
    return embeddings(folder)


def modernbert_classifier(folder: Path) -> Record:
    biases = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
    make(folder, "ModernBertForSequenceClassification", "BertTokenizer", num_labels=3, **MODERN_SHAPE | biases)
    return classes(folder)


def modernbert_reranker(folder: Path) -> Record:
    head = {"num_labels": 1, "classifier_pooling": "mean"}
    make(folder, "ModernBertForSequenceClassification", "BertTokenizer", **MODERN_SHAPE | head)
    return scores(folder)


def modernbert_tagger(folder: Path) -> Record:
    make(folder, "ModernBertForTokenClassification", "BertTokenizer", num_labels=2, **MODERN_SHAPE)
    return outputs(folder, "AutoModelForTokenClassification", "/pooling", lambda output, _: output.logits.softmax(-1))


def nomic_mean(folder: Path) -> Record:
    """With only GPT-2's keys, as the first published configs have."""
    make(folder, "NomicBertModel", "BertTokenizer", **SHAPE)
    add_modules(folder, Pooling(40, "mean"))
    record = embeddings(folder)
    config = json.loads((folder / "config.json").read_text())
    old: dict[str, object] = {"n_embd": 40, "n_inner": 56, "n_layer": 2, "n_head": 2, "layer_norm_epsilon": 1e-12}
    old |= {"prenorm": False, "activation_function": "swiglu", "rotary_emb_base": 1000, "rotary_emb_fraction": 1.0}
    kept = {key: config[key] for key in ("architectures", "model_type", "vocab_size", "type_vocab_size")}
    write_json(folder / "config.json", kept | old)
    return record


def embedding_gemma(folder: Path) -> Record:
    layers = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
    attention = {"use_bidirectional_attention": True, "sliding_window": 48, "query_pre_attn_scalar": 12}
    make(folder, "Gemma3TextModel", "Qwen2Tokenizer", **DECODER_SHAPE | layers | attention)
    dense = [Dense(*sizes, bias=False, activation_function=torch.nn.Identity()) for sizes in [(40, 64), (64, 40)]]
    add_modules(folder, Pooling(40, "mean"), *dense, Normalize())
    return embeddings(folder)


def qwen3_last(folder: Path) -> Record:
    make(folder, "Qwen3Model", "Qwen2Tokenizer", **DECODER_SHAPE)
    add_modules(folder, Pooling(40, "lasttoken"), Normalize())
    return embeddings(folder)


def llama_classifier(folder: Path) -> Record:
    make(folder, "LlamaForSequenceClassification", "Qwen2Tokenizer", num_labels=3, **DECODER_SHAPE)
    return classes(folder)


def gemma3_converted(folder: Path) -> Record:
    make(folder, "Gemma3ForCausalLM", "Qwen2Tokenizer", sliding_window=48, **DECODER_SHAPE)
    record = outputs(folder, "AutoModel", "/v1/embeddings", lambda output, _: unit(output.last_hidden_state[0].mean(0)))
    return record | {"flags": ["--convert", "embed", "--pooler-config", '{"pooling_type": "MEAN"}']}


def qwen3_reranker(folder: Path) -> Record:
    def chance_of_yes(output: Any, tokenizer: Any) -> Any:
        return output.logits[0, -1, tokenizer.convert_tokens_to_ids(["n", "y"])].softmax(-1)[1]

    make(folder, "Qwen3ForCausalLM", "Qwen2Tokenizer", **DECODER_SHAPE)
    head = {"classifier_from_token": ["n", "y"], "is_original_qwen3_reranker": True}
    overrides = json.dumps({"architectures": ["Qwen3ForSequenceClassification"]} | head)
    record = outputs(folder, "AutoModelForCausalLM", "/score", chance_of_yes, pairs=True)
    return record | {"flags": ["--hf-overrides", overrides]}


def unit(vector: Any) -> Any:
    return vector / vector.norm()


TINY = [bert_mean_dense, roberta_max, distilbert_masked, xlm_roberta_reranker, bert_multi_label, bert_tagger]
TINY += [mpnet_mean, modernbert_mean, modernbert_classifier, modernbert_reranker, modernbert_tagger, nomic_mean]
TINY += [embedding_gemma, qwen3_last, llama_classifier, gemma3_converted, qwen3_reranker]
PUBLISHED: dict[str, Callable[[str], Record]] = {
    "sentence-transformers/all-MiniLM-L6-v2": embeddings,
    "sentence-transformers/all-mpnet-base-v2": embeddings,
    "answerdotai/ModernBERT-base": first_states,
    "intfloat/e5-small-v2": embeddings,
    "cross-encoder/ms-marco-MiniLM-L6-v2": scores,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": classes,
}


@torch.no_grad()
def main(names: list[str]) -> None:
    transformers.logging.disable_progress_bar()
    for write in TINY:
        folder = OUT / write.__name__.replace("_", "-")
        if folder.name in names or not names:
            torch.manual_seed(zlib.crc32(folder.name.encode()))
            shutil.rmtree(folder, ignore_errors=True)
            (folder / "expected.json").write_text(json.dumps(write(folder), separators=(",", ":")) + "\n")
    if "published" in names or not names:
        records = {model: record(model) for model, record in PUBLISHED.items()}
        (OUT / "published.json").write_text(json.dumps(records, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
