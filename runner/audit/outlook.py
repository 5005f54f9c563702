"""`rowmill plan` for whatever a job file stands for."""

from dataclasses import replace
from typing import Any

from rowmill.runner.audit.dry_run import describe_preview, preview
from rowmill.runner.execute.keeper import WarmPool
from rowmill.runner.graph.checks import Chain, check_seeds, errors_of
from rowmill.runner.graph.model_stage import RunOptions
from rowmill.runner.graph.whole import Whole
from rowmill.runner.output.status import describe_members, label_of, members_of
from rowmill.schemas.errors import RowmillError
from rowmill.schemas.job import Job, redact
from rowmill.schemas.loader import Work
from rowmill.schemas.matrix import Matrix
from rowmill.schemas.steps import Steps
from rowmill.schemas.stored import Member


def outlook(work: Work, options: RunOptions, measure: bool = False) -> dict[str, Any]:
    if isinstance(work, Job):
        return preview(work, options.overwrite, measure, options.warm_pool)
    options = replace(options, warm_pool=options.warm_pool or WarmPool())
    whole = Whole(work.whole, "steps" if isinstance(work, Steps) else "matrix", [Member(name="any")])
    found = _of_steps(work, options, measure) if isinstance(work, Steps) else _of_matrix(work, options, measure)
    return redact(work.whole, {"output": whole.folder.name} | found)


def _of_steps(steps: Steps, options: RunOptions, measure: bool) -> dict[str, Any]:
    """A step whose input is there as it will be is previewed in full. The others are checked by their columns."""
    chain, found, settled = Chain(steps, options), {}, set[str]()
    for step in chain.steps:
        found[step.name] = own = chain.check(step)
        own["waits_for"] = [name for name in own["reads"] if name not in settled]
        if not own["waits_for"]:
            with errors_of(step):
                if table_step := chain.table_step(step):
                    own["finished"] = bool(table_step.finished())
                else:
                    own |= preview(step.job, options.overwrite, measure, options.warm_pool)
                    own["finished"] = own["parts_finished"] == own["parts"]
        if own.setdefault("finished", False):
            settled.add(step.name)
        if own["finished"] and own["columns"] is None:
            del chain.schemas[step.name]  # Its folder has them.
    return {"steps": found}


def _of_matrix(matrix: Matrix, options: RunOptions, measure: bool) -> dict[str, Any]:
    check_seeds(matrix, options)
    found = {}
    for each in matrix.combinations:
        try:
            found[each.name] = outlook(each.work, options, measure) | {"values": each.values}
        except RowmillError as error:
            raise type(error)(f"combination {label_of(each.name, each.values)}: {error}") from None
    return {"combinations": found}


def describe_outlook(found: dict[str, Any]) -> str:
    if members_of(found):
        return "\n\n".join([f"output    {found['output']}", *describe_members(found, describe_outlook)])
    if "samples" in found:
        return describe_preview(found)
    waits = f"checked; its rows are known after {' and '.join(found['waits_for'])}"
    return "\n".join(
        [
            f"runs on   {found.get('route', found['kind'])}",
            f"reads     {', '.join(found['reads']) or 'the input'}",
            f"state     {'finished' if found['finished'] else waits if found['waits_for'] else 'checked'}",
            f"columns   {', '.join(found['columns'] or ['whatever Python returns; checked once it has run'])}",
        ]
    )
