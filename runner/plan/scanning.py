"""A job's input as the planner knows it: its files, rows and columns, and how they are cut into parts."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from rowmill.runner.inputs.files import Inputs
from rowmill.runner.inputs.listing import SKIPPED
from rowmill.runner.inputs.splits import InputScan, changed
from rowmill.runner.notices import Notices, notice
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.results import input_schema
from rowmill.runner.plan.binding import Binding
from rowmill.runner.plan.model import Site
from rowmill.runner.prompts.named_columns import open_inputs
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import RowError
from rowmill.schemas.inputs import ACCESS_KEYS
from rowmill.schemas.job import Job
from rowmill.schemas.stored import RULES_VERSION, FileContent, Plan

# (up to this many input rows, rows per part)
_PART_SIZES = ((1_000, 64), (10_000, 256), (100_000, 1024), (1_000_000, 4096))
_LARGEST_PART = 16384
_MAX_INPUT_BYTES_PER_PART = 128 << 20
# A growing input keeps its size of parts until a fresh run would choose one this many times as large.
_MAX_GROWTH = 4


class ScannedInput:
    """The input of a model's job. An unchanged input of a complete table is not read: its plan says enough."""

    def __init__(self, job: Job, site: Site, folder: OutputFolder, earlier: Plan | None, was_complete: bool) -> None:
        self._site, self._earlier = site, earlier
        self.files = open_inputs(job, folder.uri, earlier.model if earlier else None)
        settings = job.input.model_dump(mode="json", exclude=ACCESS_KEYS, exclude_defaults=True)
        self.layout, self.encodings = self._layout([settings, job.output.prefix, *self.files.version], was_complete)
        self.is_unchanged = bool(earlier and (earlier.inputs, earlier.layout) == (self.files.stamps, self.layout))
        # The earlier plan, if what it says of the input still holds.
        self.known = earlier if earlier and self.is_unchanged and earlier.rules_version == RULES_VERSION else None
        self.rows = self.known.input_rows if self.known and was_complete else self._scan.rows
        schema = input_schema(self.known) if self.known else None
        self.schema = self._scan.schema if schema is None or self.files.respells(schema) else schema

    def _layout(self, settings: list[Any], was_complete: bool) -> tuple[str, tuple[str, ...]]:
        """A digest of how the files become rows, and the guessed encodings, which are in it.

        Where the settings and the encodings do not decide the rows, their counts are in it too.
        """

        def layouts(encodings: Sequence[str], contents: Sequence[FileContent]) -> tuple[str, str]:
            of_settings = digest(*settings, *encodings)
            return of_settings, digest(of_settings, [file.rows for file in contents])

        earlier = self._earlier
        if earlier and was_complete and earlier.encodings is not None:
            is_settled = (earlier.inputs, earlier.rules_version) == (self.files.stamps, RULES_VERSION)
            if is_settled and earlier.layout in layouts(earlier.encodings, earlier.contents):
                return earlier.layout, earlier.encodings
        of_settings, with_counts = layouts(self._scan.encodings, self._scan.contents)
        return with_counts if self._scan.may_vary else of_settings, self._scan.encodings

    @property
    def scan(self) -> InputScan:
        """The counting pass over all files, made when it is first needed."""
        if self._scan.rows != self.rows:
            raise changed("The input")
        return self._scan

    @cached_property
    def _scan(self) -> InputScan:
        contents = self._earlier.contents if self._earlier else ()
        return self._site.near_storage(self.files.is_shared, partial(self.files.scan, contents))

    @property
    def notices(self) -> Notices:
        of_values = (self.known or self.scan).notices
        notices = self.files.notices | {code: count for code, count in of_values.items() if code not in SKIPPED}
        return notices if self.rows else notices | notice("empty_input", 0)

    def unchanged_rows(self, earlier: Plan) -> int:
        """How many of the first rows are what they were under `earlier`, in every column."""
        if not self._earlier or earlier.inputs != self._earlier.inputs:
            return 0  # An attempt's plan may be older than the table's, with which the scan has compared the files.
        rows = 0
        for index, (file, stamp, old) in enumerate(
            zip(self.scan.files, self.files.stamps, earlier.inputs, strict=False)
        ):
            known = file.rows if stamp == old else earlier.contents[index].rows if file.continues else 0
            rows += known
            if stamp != old and (not file.continues or file.rows > known):
                break
        return min(rows, earlier.input_rows)

    def linked_files_version(self, binding: Binding) -> str:
        """A digest of the files that cells point to, such as images. Empty if chats turn out to have none."""
        return self._site.near_storage(
            self.files.is_shared, partial(linked_files_version, binding, self.files, self.rows)
        )


def linked_files_version(binding: Binding, inputs: Inputs, rows: int) -> str:
    shards = (shard.values(binding.columns) for shard in inputs.shards(_LARGEST_PART, rows, binding.columns))
    version = binding.images.version if binding.images else binding.task.outside_version
    return version([row for row in shard if not isinstance(row, RowError)] for shard in shards)


def auto_rows_per_part(rows: int, output_bytes: int, earlier: int | None = None) -> int:
    """The input rows of a part. `earlier` is the size of stored parts that could stay."""
    size = next((size for max_rows, size in _PART_SIZES if rows <= max_rows), _LARGEST_PART)
    while size > 1 and size * output_bytes > _MAX_INPUT_BYTES_PER_PART * rows:
        size //= 2
    return earlier if earlier and earlier <= size <= _MAX_GROWTH * earlier else size
