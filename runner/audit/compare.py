"""`rowmill compare`: how the settings, rows and metrics of finished outputs differ from the first one's."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from posixpath import dirname
from typing import Any

import numpy as np

from rowmill.runner.metrics import figure
from rowmill.runner.output.comparison import pair_rows, paired_metrics
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.results import Results
from rowmill.runner.terminal import shorten
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError

_MAX_EXAMPLES, _MAX_ROWS_LISTED, _MAX_TEXT_LENGTH = 5, 1000, 60


def compare(uris: Sequence[str | OutputFolder]) -> dict[str, Any]:
    """What `rowmill compare --json` prints. A folder of steps stands for its last step."""
    first, *others = outputs = [Results.open(uri) for uri in uris]
    for output in outputs:
        if output.folder.manifest() is None:
            raise JobError(f"{output.name} is not complete. Finish its job first.")
        if not output.plan.runs_model:
            raise JobError(f"{output.name} is a step without a model. Name the folder of a step that has one.")
    return {"first": first.name, "comparisons": [_compare_pair(first, other) for other in others]}


def _compare_pair(first: Results, second: Results) -> dict[str, Any]:
    old, new = (_earlier_settings(side.folder) | _settings(side.folder) for side in (first, second))
    changed = [key for key in old | new if old.get(key) != new.get(key) and not key.endswith("output.uri")]
    old_names, new_names = (side.result_schema.names for side in (first, second))
    names = [name for name in old_names if name in new_names and name not in ("row", "key")]
    pairs, paired_by = pair_rows(first, second)
    unequal = _digests(first, names)[pairs[:, 0]] != _digests(second, names)[pairs[:, 1]]  # [pairs, columns]
    differing = pairs[unequal.any(axis=1)]
    return {
        "second": second.name,
        "settings": {key: [old.get(key), new.get(key)] for key in changed},
        "paired_by": paired_by,
        "rows_paired": len(pairs),
        "rows_unpaired": [side.plan.input_rows - len(pairs) for side in (first, second)],
        "rows_differing": len(differing),
        "differing_rows": differing[:_MAX_ROWS_LISTED, 0].tolist(),
        "differing_columns": {name: n for name, n in zip(names, unequal.sum(axis=0).tolist(), strict=True) if n},
        "examples": _examples(first, second, names, pairs, unequal),
        "metrics": list(paired_metrics(first, second, pairs)),
    }


def _settings(folder: OutputFolder) -> dict[str, Any]:
    """A table's settings, environment and fingerprint, by dotted key. Empty if the table is unfinished."""
    if (manifest := folder.manifest()) is None:
        return {}
    machines = [{"processor": machine.processor, **machine.versions} for machine in manifest.environments]
    environment = {
        key: " and ".join(sorted({machine[key] for machine in machines if key in machine}))
        for machine in machines
        for key in machine
    }
    recorded = {"engine": " and ".join(manifest.engines), "reproducibility": manifest.reproducibility}
    return dict(_flatten(folder.require_plan().job | recorded | environment, manifest.fingerprint.shown))


def _earlier_settings(folder: OutputFolder) -> dict[str, Any]:
    """For a step's folder, the settings of the steps before it, as `steps.NAME.KEY`."""
    settings: dict[str, Any] = {}
    with suppress(JobError):  # The folder around an ordinary output may not be readable.
        overview = (parent := folder.member("..")).overview()
        for member in overview.members if overview and overview.kind == "steps" else ():
            if (step := parent.member(member.name)).uri == folder.uri:
                return settings
            # The path of another step differs between any two outputs.
            if (keys := _settings(step)) and dirname(keys["input.uri"][0]) == dirname(keys["output.uri"]):
                del keys["input.uri"]
            settings |= _flatten(keys, prefix=f"steps.{member.name}.")
    return {}


def _flatten(*sections: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in (item for section in sections for item in section.items()):
        yield from _flatten(value, prefix=f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def _cells(results: Results, names: list[str]) -> Iterator[list[Any]]:
    """For every input row, the value of every column, or its list of values if the row has several samples."""
    columns = [results.job.output.prefix + name for name in names]
    for samples in results.rows(columns):
        yield [[sample[column] for sample in samples] if len(samples) > 1 else samples[0][column] for column in columns]


def _digests(results: Results, names: list[str]) -> np.ndarray:
    """[input rows, columns], with eight bytes a cell, so that large tables fit in memory."""
    hashes = (int(digest(cell)[:16], 16) for row in _cells(results, names) for cell in row)
    return np.fromiter(hashes, np.uint64).reshape(-1, len(names))


def _examples(first: Results, second: Results, names: list[str], pairs: np.ndarray, unequal: np.ndarray) -> list[Any]:
    # Rows that differ in an early column go first: another text says more than another last digit.
    rows = np.flatnonzero(unequal.any(axis=1))
    rows = rows[np.argsort(unequal[rows].argmax(axis=1), kind="stable")[:_MAX_EXAMPLES]]
    old, new = (
        {at: row for at, row in enumerate(islice(_cells(side, names), max(wanted, default=-1) + 1)) if at in wanted}
        for side, wanted in zip((first, second), pairs[rows].T.tolist(), strict=True)
    )
    return [
        {"row": at, "column": names[column], "values": [old[at][column], new[other][column]]}
        for (at, other), column in zip(pairs[rows].tolist(), unequal[rows].argmax(axis=1), strict=True)
    ]


def describe_comparison(report: dict[str, Any]) -> str:
    """The result of `compare` as text."""
    blocks = []
    for pair in report["comparisons"]:
        settings = [f"setting   {key}: {_change(values)}" for key, values in pair["settings"].items()]
        lines = [f"{report['first']} -> {pair['second']}", *(settings or ["settings  equal"])]
        lines.append("rows      {rows_differing:,} of {rows_paired:,} differ, paired by {paired_by}".format(**pair))
        if any(pair["rows_unpaired"]):
            lines.append("unpaired  {:,} only in the first, {:,} only in the second".format(*pair["rows_unpaired"]))
        if pair["differing_columns"]:
            lines.append("columns   " + ", ".join(f"{name} in {n:,}" for name, n in pair["differing_columns"].items()))
        lines += [f"row {row['row']:<5} {row['column']}: {_change(row['values'])}" for row in pair["examples"]]
        for metric in pair["metrics"]:
            lines.append(_metric_line(metric["name"], metric))
            lines += [_metric_line(f"  {metric['by']} = {name}", group) for name, group in metric["groups"].items()]
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def _change(values: list[Any]) -> str:
    """`old -> new`. Long values are shown from just before they begin to differ."""
    texts = [json.dumps(value, ensure_ascii=False, default=str) for value in values]
    same = len(os.path.commonprefix(texts))  # noqa: RUF071
    if same > _MAX_TEXT_LENGTH // 2 and max(map(len, texts)) > _MAX_TEXT_LENGTH:
        texts = [f"...{text[same - _MAX_TEXT_LENGTH // 3 :]}" for text in texts]
    return " -> ".join(shorten(text, _MAX_TEXT_LENGTH) for text in texts)


def _metric_line(name: str, metric: dict[str, Any]) -> str:
    old, new, difference = (figure(metric[key]) for key in ("first", "second", "difference"))
    spread = f"95% interval {' to '.join(map(figure, metric['interval'] or [None]))}; {metric['rows']:,} pairs"
    return f"metric    {name}: {old} -> {new}, difference {difference} ({spread})"
