"""With every bound in bytes set to almost nothing, so that small rows take the ways of wide ones."""

import pytest

from rowmill.runner import part_format
from rowmill.runner.audit.verify import verify
from rowmill.runner.execute import shard_reader, spool
from rowmill.runner.output import transfer
from tests.support.marks import slow
from tests.support.texts import prompts

ROWS = [{"prompt": text, "blob": f"{index}" * 300} for index, text in enumerate(prompts(50, longest=5))]


@pytest.mark.parametrize("batching", ["packed", slow("left_pad")])
def test_pieces_spools_and_row_groups_change_nothing(mill, monkeypatch, batching):
    settings = {"sampling": {"temperature": 1, "n": 2}, "hardware": {"batching": batching}}
    settings["output"] = {"rows_per_part": 30}
    expected, pieces, piece = mill.run(ROWS, **settings).table, [], shard_reader.Piece
    monkeypatch.setattr(shard_reader, "Piece", lambda *arguments: pieces.append(arguments) or piece(*arguments))
    for module, name in [
        (shard_reader, "PIECE_BYTES"),
        (shard_reader, "_STEP_BYTES"),
        (spool, "MEMORY_BYTES"),
        (part_format, "MAX_BYTES_IN_MEMORY"),
        (part_format, "_ROW_GROUP_BYTES"),
        (transfer, "MAX_BYTES_IN_MEMORY"),
    ]:
        monkeypatch.setattr(module, name, 1)
    run = mill.run(ROWS, "out", **settings)
    assert run.table == expected
    assert len(pieces) > 20 if batching == "packed" else len(pieces) == 2
    assert verify(str(run.folder), 5, 0, ())["ok"]
    longer = mill.run([*ROWS, ROWS[0]], "out", **settings)
    assert (longer.result.rows_computed, longer.table[:100]) == (2, expected)
