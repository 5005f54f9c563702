"""Which row of one output is which row of another."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from rowmill.runner.output.results import Results, input_schema
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError


def pair_rows(first: Results, second: Results) -> tuple[np.ndarray, str]:
    """[pairs, 2] positions, and by what. A position counts only where the rows there are shown to be the same."""
    if ids := _shared_ids(first, second):
        return _matches(_digests(first, ids), _digests(second, ids)), ", ".join(ids)
    count = min(first.plan.input_rows, second.plan.input_rows)
    in_place = np.arange(count).repeat(2).reshape(-1, 2)
    if (first.plan.inputs, first.plan.layout) == (second.plan.inputs, second.plan.layout) or not count:
        return in_place, "position"
    columns = [name for name in _kept(first) if name in _kept(second)]
    for subset in [columns, *([name] for name in columns if len(columns) > 1)] if columns else ():
        old, new = (list(_digests(side, subset)) for side in (first, second))
        # One column may have been edited, but another can stand for the row only if it tells the rows apart.
        if subset is not columns and (len(set(old)) < len(old) or len(set(new)) < len(new)):
            continue
        if old[:count] == new[:count]:
            return in_place, "position"
        if len(pairs := _matches(old, new)):
            return pairs, f"equal {', '.join(subset)}"
    # Equal prompt lengths are all that shows it where no input column was kept.
    lengths = [list(_digests(side, [f"{side.job.output.prefix}prompt_tokens"])) for side in (first, second)]
    if not columns and (lengths[0][:count] == lengths[1][:count] or _paths(first) == _paths(second)):
        return in_place, "position"
    raise JobError(
        f"{first.folder.name} and {second.folder.name} have no input row in common, so none can be paired. "
        "If they are the same rows, keep a column that names each, such as an input.id_column."
    )


def _shared_ids(first: Results, second: Results) -> tuple[str, ...]:
    for ids in (first.job.input.id_column, second.job.input.id_column):
        if ids and all(set(ids) <= set(input_schema(side.plan).names) for side in (first, second)):
            return ids
    return ()


def _paths(results: Results) -> list[tuple[str, int | None]]:
    return [(stamp.path, stamp.size) for stamp in results.plan.inputs]


def _kept(results: Results) -> list[str]:
    return [name for name in input_schema(results.plan).names if not results.is_dropped(name)]


def _digests(results: Results, columns: Iterable[str]) -> Iterator[str]:
    """Values count as text, since one table may come from CSV and the other from Parquet."""
    columns = list(columns)
    return (digest([str(samples[0][name]) for name in columns]) for samples in results.rows(columns))


def _matches(old: Iterable[str], new: Iterable[str]) -> np.ndarray:
    """Equal rows pair in their order."""
    places = {name: at for at, name in enumerate(_numbered(new))}
    return np.array([(at, places[name]) for at, name in enumerate(_numbered(old)) if name in places], int).reshape(
        -1, 2
    )


def _numbered(names: Iterable[str]) -> Iterator[Any]:
    seen: Counter[str] = Counter()
    for name in names:
        seen[name] += 1
        yield name, seen[name]
