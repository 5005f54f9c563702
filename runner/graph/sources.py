"""The rows that a step of SQL or Python reads."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from rowmill.runner.inputs.readers.base import Batch
from rowmill.runner.inputs.splits import InputScan, SplitReader
from rowmill.runner.notices import Notices
from rowmill.runner.prompts.named_columns import open_inputs
from rowmill.schemas.errors import JobError
from rowmill.schemas.inputs import Input
from rowmill.schemas.job import Job
from rowmill.schemas.resolving import NOWHERE


class RowSource:
    def __init__(self, job: Job, settings: Input) -> None:
        """`job` is the step that reads them."""
        if settings.uri == (NOWHERE,):
            raise JobError("input.uri: it is required. Add it at the top of the file.")
        if settings.chunk and not settings.chunk.tokenizer:
            raise JobError("input.chunk.tokenizer: this step has no model to count tokens. Name one.")
        self.settings = settings
        self.inputs = open_inputs(job.model_copy(update={"input": settings, "metrics": ()}), job.output.uri)

    @property
    def version(self) -> Any:
        """Changes with its rows."""
        layout = self.settings.model_dump(mode="json", exclude={"uri", "storage_options"}, exclude_defaults=True)
        chunker = self.inputs.chunker
        return [stamp.model_dump() for stamp in self.inputs.stamps], layout, chunker and chunker.version

    @cached_property
    def scan(self) -> InputScan:
        return self.inputs.scan()

    @property
    def notices(self) -> Notices:
        return self.inputs.notices | self.scan.notices

    def batches(self, columns: list[str]) -> Iterator[Batch]:
        scan = self.scan
        reader = SplitReader(self.inputs.reader(scan.schema.names), columns, scan.selection)
        for split in self.inputs.splits(scan, max(1, scan.rows), [0]):
            yield from reader.batches(split)
