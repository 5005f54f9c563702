"""Which parts a plan has, and what their footers say together."""

from collections.abc import Container, Iterable

from loguru import logger

from rowmill.runner.notices import Notices, merge_notices
from rowmill.runner.output.folder import DATA, OutputFolder, part_name
from rowmill.schemas.stored import Environment, FileStamp, Level, PartFooter, Plan, combined_level


def finished_parts(plan: Plan, footers: dict[str, PartFooter | None]) -> dict[int, PartFooter]:
    """The parts that belong to this plan, in order."""
    found = ((index, footers.get(part_name(index))) for index in range(plan.parts))
    return {index: footer for index, footer in found if footer and plan.owns(footer, index)}


def damaged_parts(folder: OutputFolder, stamps: Iterable[FileStamp], trusted: Container[FileStamp]) -> dict[str, str]:
    """With what is wrong. A file is read whole unless it was found or written sound under the very same stamp."""

    def damage(name: str) -> str | None:
        try:
            with folder.open_part(name):
                return None
        except ValueError as error:
            return str(error)

    names = [stamp.path for stamp in stamps if not (stamp.version and stamp in trusted)]
    return {name: found for name, found in zip(names, folder.for_each(damage, names), strict=True) if found}


def sound_footers(
    folder: OutputFolder, plan: Plan, trusted: Container[FileStamp], share: Container[int]
) -> tuple[dict[str, PartFooter | None], set[FileStamp]]:
    """The footers of all that data/ holds, and the stamps of the plan's parts in `share` whose content is sound.

    A part that is damaged has None. Those of other plans are checked when their rows are reused.
    """
    listing = folder.listing(DATA)
    found = folder.footers(listing)
    names = {part_name(index) for index in finished_parts(plan, found) if index in share}
    own = [stamp for stamp in listing if stamp.path in names]
    damaged = damaged_parts(folder, own, trusted)
    for name, damage in damaged.items():
        logger.warning("The rows of {} are computed again: {}", name, damage)
    return found | dict.fromkeys(damaged), {stamp for stamp in own if stamp.path not in damaged}


def environments_of(footers: Iterable[PartFooter]) -> list[Environment]:
    return list({each.model_dump_json(): each for footer in footers for each in footer.environments}.values())


def level_of(footers: list[PartFooter]) -> Level:
    return combined_level(footer.way for footer in footers)


def notices_of(plan: Plan, footers: Iterable[PartFooter]) -> Notices:
    return merge_notices([plan.notices, *(footer.notices for footer in footers)])
