"""What the footers of some parts say together."""

from collections.abc import Iterable

from rowmill.runner.output.folder import part_name
from rowmill.schemas.stored import Environment, Level, PartFooter, Plan, combined_level


def finished_parts(plan: Plan, footers: dict[str, PartFooter | None]) -> dict[int, PartFooter]:
    """The parts that belong to this plan, in order."""
    found = ((index, footers.get(part_name(index))) for index in range(plan.parts))
    return {index: footer for index, footer in found if footer and (footer.plan_id, footer.index) == (plan.id, index)}


def environments_of(footers: Iterable[PartFooter]) -> list[Environment]:
    return list({each.model_dump_json(): each for footer in footers for each in footer.environments}.values())


def level_of(footers: list[PartFooter]) -> Level:
    return combined_level(footer.way for footer in footers)
