"""`rowmill init`: a job to start from."""

import shlex
from importlib.resources import files
from pathlib import Path

from rowmill.schemas.errors import JobError, describe

# Where each file goes, and the example that it is.
_STARTER = {"job.yaml": "quickstart.yaml", "data/questions.jsonl": "data/questions.jsonl"}


def write_starter(directory: str) -> str:
    targets = {Path(directory, name): source for name, source in _STARTER.items()}
    for target in targets:
        if target.exists():
            raise JobError(f"{target} already exists, and nothing was written. Name another folder: rowmill init DIR")
    try:
        for target, source in targets.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(files("rowmill.jobs").joinpath(source).read_bytes())
    except OSError as error:
        raise JobError(f"Cannot write to {directory}: {describe(error)}. Name another folder.") from None
    job, output = (shlex.quote(str(Path(directory, name))) for name in ("job.yaml", "out/quickstart"))
    return f"Wrote {' and '.join(map(str, targets))}. Next:\n  rowmill run {job}\n  rowmill show {output}"
