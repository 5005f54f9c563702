"""Which files of `_rowmill/saved` outlive a commit, because a later run may want their results."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from rowmill.runner.output.folder import SAVED, OutputFolder, part_name
from rowmill.runner.output.key_index import key_hashes
from rowmill.runner.part_format import read_unchecked_columns
from rowmill.schemas.stored import Plan


def kept_saved_files(folder: OutputFolder, plan: Plan, saved: Sequence[str], has_upstream_errors: bool) -> set[str]:
    """The parts that the plan has set aside, and those of a replaced table whose results an earlier step has cost.

    A few rows come and go every night. So a replaced table is kept only if the new one lacks more of its results than
    `output.max_removed_fraction`, or has rows that failed upstream.
    """

    def parts_of(plan_ids: Iterable[str]) -> list[str]:
        prefixes = tuple(f"{SAVED}/{plan_id}-" for plan_id in plan_ids)
        return [name for name in saved if name.startswith(prefixes)]

    kept = set(parts_of(plan.set_aside))
    if replaced := list(filter(None, map(parts_of, plan.replaced))):
        read = partial(_result_hashes, folder)
        current = np.concatenate(folder.for_each(read, list(map(part_name, range(plan.parts)))))
        allowed = 0 if has_upstream_errors else plan.job["output"]["max_removed_fraction"] * plan.rows
        for names in replaced:
            stored = folder.for_each(read, names)
            is_lost = np.split(~np.isin(np.concatenate(stored), current), np.cumsum(list(map(len, stored)))[:-1])
            if sum(map(np.count_nonzero, is_lost)) > allowed:
                kept.update(name for name, rows in zip(names, is_lost, strict=True) if rows.any())
    return kept


def _result_hashes(folder: OutputFolder, name: str) -> np.ndarray:
    """The hashes of the keys of a part's rows that have a result. Empty for a damaged file."""
    with suppress(ValueError), folder.open_footer(name) as (footer, stream):
        keys, errors = read_unchecked_columns(stream, [f"{footer.prefix}key", f"{footer.prefix}error"]).columns
        return key_hashes(keys.filter(errors.is_null()).to_pylist())
    return key_hashes([])
