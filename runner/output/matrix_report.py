"""What a matrix's report opens with: a grid of its keys, charts with intervals, and paired differences."""

import base64
import hashlib
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

from rowmill.runner.metrics import figure
from rowmill.runner.output.report import page_source
from rowmill.runner.output.status import as_text
from rowmill.runner.terminal import printable, shorten

_LABEL_LENGTH, _MAX_GRID_COLUMNS, _MAX_TICKS = 48, 8, 5
# What `difference_of_averages` returns.
Difference = dict[str, Any]


@dataclass(frozen=True)
class ReportEntry:
    """A combination, or the average of those that differ only in the keys of `summary.over`."""

    # By key, without the keys that it averages over.
    values: dict[str, Any]
    # By name: value, standard_error, low, high and more.
    metrics: dict[str, dict[str, Any]] = field(default_factory=dict)
    rows: int = 0
    # A combination's folder: its name, and its address. An average has none.
    name: str | None = None
    output: str | None = None
    has_failed: bool = False


@dataclass(frozen=True)
class MatrixSummary:
    """A matrix's figures."""

    over: tuple[str, ...]
    entries: list[ReportEntry]
    # The values of the entries or combinations that have differences.
    compared: list[dict[str, Any]]
    # [later][earlier][metric]: the later of `compared` minus the earlier. A list may end before the later's own place.
    differences: list[list[dict[str, Difference]]]


class ValueLabels:
    """A short text for each value of a matrix's keys, which tells it from the key's other values.

    `clean` is applied to a value's text before that is cut.
    """

    def __init__(self, combinations: Sequence[dict[str, Any]], clean: Callable[[str], str]) -> None:
        self._labels: dict[str, dict[str, str]] = {}
        for key in combinations[0]:
            texts = {repr(values[key]): printable(clean(as_text(values[key]))) for values in combinations}
            self._labels[key] = dict(zip(texts, _told_apart(list(texts.values())), strict=True))

    def of_value(self, key: str, value: Any) -> str:
        return self._labels[key][repr(value)]

    def of_key(self, key: str) -> list[str]:
        return list(self._labels[key].values())

    def of(self, values: dict[str, Any]) -> str:
        return ", ".join(f"{printable(key)}={self.of_value(key, value)}" for key, value in values.items())


def _told_apart(texts: list[str]) -> list[str]:
    texts = [" ".join(text.split()) or '""' for text in texts]
    labels = [shorten(text, _LABEL_LENGTH) for text in texts]
    start = len(os.path.commonprefix(texts)) - _LABEL_LENGTH // 4  # noqa: RUF071
    if len(set(labels)) < len(labels) and start > 0:
        labels = [shorten(f"...{text[start:]}", _LABEL_LENGTH) for text in texts]
    return labels if len(set(labels)) == len(labels) else [f"#{at} {label}" for at, label in enumerate(labels, 1)]


class GridCell(NamedTuple):
    entry: ReportEntry
    # None in a matrix without metrics.
    metric: str | None
    # From 0 to 1, over the range of all the metric's intervals, so that values within the noise look alike.
    shade: float


class Grid(NamedTuple):
    """A table with a row for each combination of `row_keys`. Its columns are the values of a key, or the metrics."""

    title: str
    row_keys: list[str]
    column_key: str | None
    columns: list[str]
    # The labels of a row's values, and its cells.
    rows: list[tuple[tuple[str, ...], list[GridCell]]]


class IntervalChart(NamedTuple):
    """One metric of every entry, on one axis. Places are percentages of the width."""

    metric: str
    # (the labels of its values, its figures, the places of those among value, low and high that it has)
    points: list[tuple[list[str], dict[str, Any], dict[str, float]]]
    # (place, text)
    ticks: list[tuple[float, str]]


def matrix_sections(summary: MatrixSummary, labels: ValueLabels) -> dict[str, Any]:
    """The context of `matrix.html`."""
    entries = summary.entries
    keys = [key for key in entries[0].values if len(labels.of_key(key)) > 1] or list(entries[0].values)
    metrics = list(dict.fromkeys(name for entry in entries for name in entry.metrics))
    fixed = {key: value for key, value in entries[0].values.items() if key not in keys}

    def label(values: dict[str, Any]) -> str:
        return labels.of({key: value for key, value in values.items() if key not in fixed})

    def point_labels(entry: ReportEntry) -> list[str]:
        return [labels.of_value(key, entry.values[key]) for key in keys] or ["average"]

    script = page_source("differences.js")
    return {
        "over": {key: labels.of_key(key) for key in summary.over},
        "fixed": labels.of(fixed),
        "keys": keys,
        "grids": _grids(entries, keys, metrics, labels),
        "charts": list(filter(None, (_chart(name, entries, point_labels) for name in metrics))),
        "compared": list(map(label, summary.compared)),
        "differences": _differences_as_texts(summary.differences),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }


def _grids(entries: list[ReportEntry], keys: list[str], metrics: list[str], labels: ValueLabels) -> list[Grid]:
    """For one key, a grid of its values by the metrics. For more, a grid for each metric, with one key across."""
    by_labels = {frozenset((key, labels.of_value(key, entry.values[key])) for key in keys): entry for entry in entries}
    values = {name: [number for entry in entries for number in _marks(entry, name).values()] for name in metrics}
    ranges = {name: (min(found), max(found)) for name, found in values.items() if found}

    def cell(place: dict[str, str], metric: str | None) -> GridCell:
        entry, (lowest, highest) = by_labels[frozenset(place.items())], ranges.get(metric or "", (0, 0))
        value = _marks(entry, metric or "").get("value")
        return GridCell(
            entry, metric, 0 if value is None or lowest == highest else (value - lowest) / (highest - lowest)
        )

    def grid(title: str, across: str | None, columns: dict[str, tuple[dict[str, str], str | None]]) -> Grid:
        down, rows = [key for key in keys if key != across], []
        for row in product(*map(labels.of_key, down)):
            place = dict(zip(down, row, strict=True))
            rows.append((row, [cell(place | column, metric) for column, metric in columns.values()]))
        return Grid(title, down, across, list(columns), rows)

    shown: Sequence[str | None] = metrics or [None]
    if len(keys) < 2:
        return [grid("", None, {metric or "Rows": ({}, metric) for metric in shown})]
    narrow = [key for key in keys if len(labels.of_key(key)) <= _MAX_GRID_COLUMNS]
    across = narrow[-1] if narrow else min(keys, key=lambda key: len(labels.of_key(key)))
    return [
        grid(metric or "Rows", across, {label: ({across: label}, metric) for label in labels.of_key(across)})
        for metric in shown
    ]


def _marks(entry: ReportEntry, metric: str) -> dict[str, float]:
    """Those among the metric's value, low and high that the entry has."""
    figures = entry.metrics.get(metric, {})
    return {name: figures[name] for name in ("value", "low", "high") if figures.get(name) is not None}


def _chart(
    metric: str, entries: list[ReportEntry], labels_of: Callable[[ReportEntry], list[str]]
) -> IntervalChart | None:
    drawn = [(entry, marks) for entry in entries if (marks := _marks(entry, metric))]
    if not (numbers := [number for _, marks in drawn for number in marks.values()]):
        return None
    ticks = _ticks(min(numbers), max(numbers))

    def place(number: float) -> float:
        return round(100 * (number - ticks[0]) / (ticks[-1] - ticks[0]), 2)

    points = [
        (labels_of(entry), entry.metrics[metric], {name: place(number) for name, number in marks.items()})
        for entry, marks in drawn
    ]
    return IntervalChart(metric, points, [(place(tick), f"{tick:.6g}") for tick in ticks])


def _ticks(lowest: float, highest: float) -> list[float]:
    """A few round numbers, evenly spaced, from at most `lowest` to at least `highest`."""
    # Six digits must tell the ticks apart.
    span = max(highest - lowest, 1e-3 * max(abs(lowest), abs(highest)), 1e-9 if highest or lowest else 1.0)
    unit = 10.0 ** math.floor(math.log10(span / _MAX_TICKS))
    step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= _MAX_TICKS)
    first = math.floor(lowest / step)
    return [step * index for index in range(first, max(first + 1, math.ceil(highest / step)) + 1)]


def _differences_as_texts(differences: list[list[dict[str, Difference]]]) -> dict[str, Any] | None:
    """`metrics`, and `pairs` as [later][earlier][metric]. A figure is [rows, difference, low, high], or is cut short.

    None if no two entries have a row in common.
    """
    pairs = [pair for row in differences for pair in row]
    metrics = list(dict.fromkeys(name for pair in pairs for name, found in pair.items() if found["rows"]))

    def texts(found: Difference | None) -> list[str]:
        if not (found and found["rows"]):
            return []
        return [f"{found['rows']:,}", figure(found["difference"]), *map(figure, found["interval"] or ())]

    table = [[[texts(pair.get(name)) for name in metrics] for pair in row] for row in differences]
    return {"metrics": list(map(printable, metrics)), "pairs": table} if metrics else None
