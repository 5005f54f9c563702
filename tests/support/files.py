"""Writes input files, and reads them as a job would."""

import pyarrow as pa
from reportlab.pdfgen.canvas import Canvas

from rowmill.runner.inputs.files import Shard
from rowmill.runner.inputs.splits import SplitReader
from rowmill.runner.prompts import named_columns
from rowmill.schemas import Job
from rowmill.schemas.errors import RowError


def open_inputs(uri, column=None, **settings):
    return named_columns.open_inputs(
        Job(input={"uri": uri, **settings}, prompt={"column": column}, model={"uri": "m"}, output={"uri": "o"}),
        "file:///o",
    )


def read(path, **settings):
    """The rows as prompts see them, with an error code for a bad one, and as the output gets them."""
    inputs = open_inputs(str(path), **settings)
    scan = inputs.scan()
    schema, (split,) = scan.schema, inputs.splits(scan, 10**9, [0])
    shard = Shard(0, 0, list(SplitReader(inputs.reader(schema.names), schema.names).batches(split)))
    values = [row.args[0] if isinstance(row, RowError) else row for row in shard.values(schema.names)]
    return values, pa.table(shard.arrays(schema), schema=schema)


def written(folder, name, data):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder / name


def write_pdf(path, pages):
    canvas = Canvas(str(path), invariant=True)
    for text in pages:
        canvas.drawString(72, 720, text)
        canvas.showPage()
    canvas.save()
