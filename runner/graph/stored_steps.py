"""What the stored plans of steps tell of the graph that wrote them, which may differ from today's."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import PurePosixPath

from rowmill.runner.output.folder import DATA, OutputFolder
from rowmill.schemas.errors import DamagedRecordError
from rowmill.schemas.stored import FileStamp, Plan


def plans_in(folder: OutputFolder, names: Iterable[str]) -> dict[str, Plan]:
    """The plans of those members of `folder` that have a sound one, by name."""
    plans = {}
    for name in names:
        with suppress(DamagedRecordError):  # Only that member's own run is to fail by it.
            if plan := folder.member(name).plan():
                plans[name] = plan
    return plans


def steps_read(plan: Plan) -> set[str]:
    return {step for file in plan.inputs if (step := _step_of(file))}


def input_files(plan: Plan, steps: Collection[str]) -> list[FileStamp]:
    """The files that a table has read, apart from the parts of `steps`."""
    return [file for file in plan.inputs if _step_of(file) not in steps]


def input_readers(plans: dict[str, Plan], step: str) -> set[str]:
    """The steps through which the job's input came into the stored table of `step`, which may be one of them."""
    lineage = {step} & plans.keys()
    while sources := {source for name in lineage for source in steps_read(plans[name]) if source in plans} - lineage:
        lineage |= sources
    return {name for name in lineage if input_files(plans[name], plans)}


def _step_of(file: FileStamp) -> str | None:
    """The step that a file is a part of, if its path is OUT/STEP/data/PART."""
    parent = PurePosixPath(file.path).parent
    return parent.parent.name if parent.name == DATA else None
