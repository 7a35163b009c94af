"""The server's Prometheus metrics, as objects."""

import json
import re
from dataclasses import dataclass

_FAMILY = re.compile(r"^# TYPE (vllm:\S+) (\w+)\n((?:[^#\n].*\n)*)", re.MULTILINE)
_SERIES = re.compile(r"^([^{ \n]+)(?:\{(.*)\})? (\S+)$", re.MULTILINE)
_LABEL = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*")')


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    """Its name has no `_total`."""

    value: int


@dataclass
class Vector(Metric):
    """A counter for each position of a draft."""

    values: list[int]


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Histogram(Metric):
    """`buckets` has, for each upper edge, the observations up to it."""

    count: int
    sum: float
    buckets: dict[str, int]


def read_metrics(page: str) -> list[Metric]:
    metrics: list[Metric] = []
    for name, kind, lines in _FAMILY.findall(page):
        # For each set of labels, the values by bucket or position, or else by what their series' name ends with.
        groups: dict[tuple[tuple[str, str], ...], dict[str, float]] = {}
        for series, listed, value in _SERIES.findall(lines):
            labels = {key: json.loads(quoted, strict=False) for key, quoted in _LABEL.findall(listed)}
            part = labels.pop("le", None) or labels.pop("position", None) or series.removeprefix(name)
            groups.setdefault(tuple(labels.items()), {})[part] = float(value)
        metrics += (_metric(name, kind, dict(labels), parts) for labels, parts in groups.items())
    return metrics


def _metric(name: str, kind: str, labels: dict[str, str], parts: dict[str, float]) -> Metric:
    if kind == "gauge":
        return Gauge(name, labels, parts[""])
    if kind == "histogram":
        count, total = int(parts.pop("_count")), parts.pop("_sum")
        return Histogram(name, labels, count, total, {edge: int(seen) for edge, seen in parts.items()})
    name = name.removesuffix("_total")
    if "" in parts:
        return Counter(name, labels, int(parts[""]))
    return Vector(name, labels, [int(parts[position]) for position in sorted(parts, key=int)])
