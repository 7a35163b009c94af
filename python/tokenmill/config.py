"""Settings that are given as objects."""

from typing import TypedDict


class PoolerConfig(TypedDict, total=False):
    """For the keyword `pooler_config`, which also takes a plain dict."""

    pooling_type: str
    seq_pooling_type: str
    use_activation: bool
    dimensions: int
