"""The tiny embedders and classifiers in `pooling/`, and the texts that they were recorded on."""

import json
from pathlib import Path

MODELS = Path(__file__).with_name("pooling")
SAMPLES = json.loads((MODELS / "samples.json").read_text())
TEXTS, QUERY, DOCUMENTS = SAMPLES["texts"], SAMPLES["query"], SAMPLES["documents"]
EMBEDDINGS = "/v1/embeddings"
EMBEDDER, RERANKER, CLASSIFIER = "bert-mean-dense", "xlm-roberta-reranker", "bert-multi-label"
DECODER = "qwen3-last"
# The last text and the last document have more tokens than this.
CONTEXT = 300
SHORT, FEW = TEXTS[:-1], DOCUMENTS[:-1]


def values_of(answer):
    """What any of the routes gave for each input."""
    assert [item["index"] for item in answer["data"]] == list(range(len(answer["data"])))
    return [
        next(item[key] for key in ("embedding", "data", "probs", "score") if key in item) for item in answer["data"]
    ]
