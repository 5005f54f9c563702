"""Sampled rows under a nested schema: how many finish and validate, and what the constraint costs per token."""

import argparse
import json
import random
import sys
from statistics import median

import jsonschema

from benchmarks.harness import measure_rowmill, spread, verdict
from benchmarks.workloads import MODEL, made_up

_NAME = {"type": "string", "minLength": 1, "maxLength": 24}
_STEP = {
    "type": "object",
    "properties": {
        "action": {"enum": ["has", "gets", "loses"]},
        "count": {"type": "integer", "minimum": 0, "maximum": 999},
    },
    "required": ["action", "count"],
}
SCHEMA = {
    "type": "object",
    "properties": {
        "owner": {"type": "object", "properties": {"place": _NAME, "goods": _NAME}, "required": ["place", "goods"]},
        "steps": {"type": "array", "items": _STEP, "minItems": 1, "maxItems": 3},
        "solvable": {"type": "boolean"},
    },
    "required": ["owner", "steps", "solvable"],
}
_MIN_FINISHED, _MAX_COST = 0.95, 1.10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    arguments, generator = parser.parse_args(), random.Random(0)
    rows = [{"prompt": f"Describe as JSON: {made_up(generator, 1)['question']}"} for _ in range(arguments.rows)]
    sampling, ratios = {"temperature": 0.8, "max_new_tokens": 128}, []
    for _ in range(arguments.repeats):
        held = measure_rowmill(rows, {"model": {"uri": MODEL}, "sampling": sampling | {"json_schema": SCHEMA}}, (0, 3))
        # Free rows of the very same lengths make the very same batches.
        sized = [row | {"length": len(ids)} for row, ids in zip(rows, held.table["out_token_ids"], strict=True)]
        same_lengths = {"ignore_eos": True, "columns": {"max_new_tokens": "length"}}
        free = measure_rowmill(sized, {"model": {"uri": MODEL}, "sampling": sampling | same_lengths})
        ratios.append(held.seconds / free.seconds)
        print(f"with the schema {held.seconds:.1f} s, without {free.seconds:.1f} s", flush=True)
    finished = [row for row in held.table.to_pylist() if row["out_error"] is None]
    validator = jsonschema.Draft202012Validator(SCHEMA)
    valid = sum(
        validator.is_valid(row["out_json"]) and row["out_json"] == json.loads(row["out_text"]) for row in finished
    )
    summary = f"{len(finished)} of {len(rows)} finished, {valid} valid; {spread(ratios)} the time per token"
    agrees = valid == len(finished) >= _MIN_FINISHED * len(rows)
    sys.exit(0 if verdict("structured", summary, median(ratios) < _MAX_COST, agrees) else 1)


if __name__ == "__main__":
    main()
