"""Which parts a plan has, and what their footers say together."""

from collections.abc import Container, Iterable

from loguru import logger

from rowmill.runner.notices import Notices, merge_notices
from rowmill.runner.output.folder import DATA, OutputFolder, part_name
from rowmill.schemas.stored import Environment, FileStamp, Level, PartFooter, Plan, combined_level


def finished_parts(plan: Plan, footers: dict[str, PartFooter | None]) -> dict[int, PartFooter]:
    """The parts that belong to this plan, in order."""
    stored = ((index, footers.get(part_name(index))) for index in range(plan.parts))
    return {index: footer for index, footer in stored if footer and plan.owns(footer, index)}


def damaged_parts(folder: OutputFolder, stamps: Iterable[FileStamp], trusted: Container[FileStamp]) -> dict[str, str]:
    """What is wrong with each damaged part, by name. A file is read whole unless its stamp is `trusted`."""

    def damage(name: str) -> str | None:
        try:
            with folder.open_part(name):
                return None
        except ValueError as error:
            return str(error)

    names = [stamp.path for stamp in stamps if not (stamp.version and stamp in trusted)]
    return {name: fault for name, fault in zip(names, folder.for_each(damage, names), strict=True) if fault}


def sound_footers(
    folder: OutputFolder, plan: Plan, trusted: Container[FileStamp], share: Container[int]
) -> tuple[dict[str, PartFooter | None], set[FileStamp]]:
    """The footers of all that data/ holds, and the stamps of the plan's parts in `share` whose content is sound.

    A damaged part's footer is None. The parts of other plans are checked when their rows are reused.
    """
    listing = folder.listing(DATA)
    footers = folder.footers(listing)
    names = {part_name(index) for index in finished_parts(plan, footers) if index in share}
    stamps = [stamp for stamp in listing if stamp.path in names]
    damaged = damaged_parts(folder, stamps, trusted)
    for name, damage in damaged.items():
        logger.warning("The rows of {} are computed again: {}", name, damage)
    return footers | dict.fromkeys(damaged), {stamp for stamp in stamps if stamp.path not in damaged}


def environments_of(footers: Iterable[PartFooter]) -> list[Environment]:
    environments = (environment for footer in footers for environment in footer.environments)
    return list({environment.model_dump_json(): environment for environment in environments}.values())


def level_of(footers: list[PartFooter]) -> Level:
    return combined_level(footer.method for footer in footers)


def notices_of(plan: Plan, footers: Iterable[PartFooter]) -> Notices:
    return merge_notices([plan.notices, *(footer.notices for footer in footers)])
