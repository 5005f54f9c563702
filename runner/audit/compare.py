"""`rowmill compare`: each output held against the first."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rowmill.runner.metrics import figure
from rowmill.runner.metrics.estimates import CONFIDENCE
from rowmill.runner.output.comparison import pair_rows, paired_metrics
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.parts import result_schema
from rowmill.runner.output.results import Results
from rowmill.runner.tasks import task_of
from rowmill.runner.terminal import shorten
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError

_EXAMPLES, _SHOWN_LENGTH = 5, 60
_ROWS_LISTED = 1000


def compare(uris: Sequence[str | OutputFolder]) -> dict[str, Any]:
    first, *others = outputs = [Results.open(uri) for uri in uris]
    for output in outputs:
        if output.folder.manifest() is None:
            raise JobError(f"{output.folder.name} is not complete. Finish its job first.")
    return {"first": first.folder.name, "comparisons": [_compare_pair(first, other) for other in others]}


def _compare_pair(first: Results, second: Results) -> dict[str, Any]:
    old, new = _settings(first), _settings(second)
    shared = [name for name in _result_names(first) if name in _result_names(second)]
    pairs, paired_by = pair_rows(first, second)
    unequal = _digests(first, shared)[pairs[:, 0]] != _digests(second, shared)[pairs[:, 1]]  # [pairs, columns]
    differing = pairs[unequal.any(axis=1)]
    return {
        "second": second.folder.name,
        "settings": {key: [old.get(key), new.get(key)] for key in old | new if old.get(key) != new.get(key)},
        "paired_by": paired_by,
        "rows_paired": len(pairs),
        "rows_unpaired": [side.plan.input_rows - len(pairs) for side in (first, second)],
        "rows_differing": len(differing),
        "differing_rows": differing[:_ROWS_LISTED, 0].tolist(),
        "differing_columns": {
            name: int(count) for name, count in zip(shared, unequal.sum(axis=0), strict=True) if count
        },
        "examples": _examples(first, second, shared, pairs, unequal),
        "metrics": list(paired_metrics(first, second, pairs)),
    }


def _settings(results: Results) -> dict[str, Any]:
    def flat(value: Any, key: str) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict):
            for name, inner in value.items():
                yield from flat(inner, f"{key}.{name}" if key else name)
        elif key != "output.uri":
            yield key, value

    manifest = results.folder.manifest()
    assert manifest is not None
    machines = [{"processor": each.processor, **each.versions} for each in manifest.environments]
    environment = {key: " and ".join(sorted({each.get(key, "") for each in machines})) for key in machines[0]}
    recorded = {"engine": " and ".join(manifest.engines), "reproducibility": manifest.reproducibility}
    return dict(flat(results.plan.job | recorded | environment, "")) | dict(flat(manifest.fingerprint.shown, ""))


def _result_names(results: Results) -> list[str]:
    if not results.plan.runs_model:
        raise JobError(f"{results.folder.name} is a step without a model. Name the folder of a step that has one.")
    names = result_schema(task_of(results.job)).names
    return [name for name in names if name not in ("row", "key")]


def _cells(results: Results, names: list[str]) -> Iterator[list[Any]]:
    """For each input row, each column's value, or its values over the samples."""
    columns = [results.job.output.prefix + name for name in names]
    for samples in results.rows(columns):
        yield [[sample[column] for sample in samples] if len(samples) > 1 else samples[0][column] for column in columns]


def _digests(results: Results, names: list[str]) -> np.ndarray:
    """[input rows, columns]: eight bytes a cell, so that large tables fit in memory."""
    hashes = (int(digest(cell)[:16], 16) for row in _cells(results, names) for cell in row)
    return np.fromiter(hashes, np.uint64).reshape(-1, len(names))


def _examples(first: Results, second: Results, names: list[str], pairs: np.ndarray, unequal: np.ndarray) -> list[Any]:
    """Rows that differ in the earliest column come first: another text says more than another last digit."""
    rows = np.flatnonzero(unequal.any(axis=1))
    rows = rows[np.argsort(unequal[rows].argmax(axis=1), kind="stable")[:_EXAMPLES]]
    if not len(rows):
        return []
    old, new = (
        {at: cells for at, cells in zip(range(max(wanted) + 1), _cells(side, names), strict=False) if at in wanted}
        for side, wanted in ((first, set(pairs[rows, 0].tolist())), (second, set(pairs[rows, 1].tolist())))
    )
    return [
        {"row": at, "column": names[column], "values": [old[at][column], new[other][column]]}
        for (at, other), column in zip(pairs[rows].tolist(), unequal[rows].argmax(axis=1), strict=True)
    ]


def describe_comparison(found: dict[str, Any]) -> str:
    def both(values: list[Any]) -> str:
        texts = [json.dumps(value, ensure_ascii=False, default=str) for value in values]
        same = len(os.path.commonprefix(texts))  # noqa: RUF071
        if same > _SHOWN_LENGTH // 2 and max(map(len, texts)) > _SHOWN_LENGTH:
            texts = [f"...{text[same - _SHOWN_LENGTH // 3 :]}" for text in texts]
        return " -> ".join(shorten(text, _SHOWN_LENGTH) for text in texts)

    def paired(name: str, metric: dict[str, Any]) -> str:
        interval = " to ".join(map(figure, metric["interval"] or [None]))
        return (
            f"metric    {name}: {figure(metric['first'])} -> {figure(metric['second'])}, difference "
            f"{figure(metric['difference'])} ({CONFIDENCE:.0%} interval {interval}; {metric['rows']:,} pairs)"
        )

    blocks = []
    for pair in found["comparisons"]:
        lines = [f"{found['first']} -> {pair['second']}"]
        lines += [f"setting   {key}: {both(values)}" for key, values in pair["settings"].items()] or ["settings  equal"]
        lines.append(
            f"rows      {pair['rows_differing']:,} of {pair['rows_paired']:,} differ, paired by {pair['paired_by']}"
        )
        if any(pair["rows_unpaired"]):
            lines.append("unpaired  {:,} only in the first, {:,} only in the second".format(*pair["rows_unpaired"]))
        if pair["differing_columns"]:
            lines.append("columns   " + ", ".join(f"{name} in {n:,}" for name, n in pair["differing_columns"].items()))
        lines += [f"row {each['row']:<5} {each['column']}: {both(each['values'])}" for each in pair["examples"]]
        for metric in pair["metrics"]:
            lines.append(paired(metric["name"], metric))
            lines += [paired(f"  {metric['by']} = {name}", group) for name, group in metric["groups"].items()]
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)
