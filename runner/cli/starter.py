"""`rowmill init`: a job to start from."""

import shlex
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple


class Starter(NamedTuple):
    summary: str
    # The files that it needs beside the example job of its name.
    files: tuple[str, ...]


_NOTES = tuple(f"data/notes/{name}" for name in ("bees.pdf", "bread.md", "water-mills.md"))
STARTERS = {
    "quickstart": Starter("answers questions (the default)", ("data/questions.jsonl",)),
    "synthetic": Starter("drafts answers, judges them and keeps the best", ("data/questions.jsonl",)),
    "grid": Starter("evaluates two models with two prompts", ("data/quiz.jsonl",)),
    "agent": Starter("evaluates a model that uses tools", ("data/shop.py", "data/shop-requests.jsonl")),
    "chats": Starter("writes chats of two turns for fine-tuning", ("data/questions.jsonl",)),
    "documents": Starter("searches a folder of PDFs, text files and recordings", ("data/searches.jsonl", *_NOTES)),
}


def write_starter(directory: str, name: str = "quickstart") -> str:
    from rowmill.schemas.errors import JobError, describe  # The help text needs this module, and must not wait.

    sources = {"job.yaml": f"{name}.yaml"} | {file: file for file in STARTERS[name].files}
    targets = {Path(directory, file): source for file, source in sources.items()}
    for target in targets:
        if target.exists():
            raise JobError(f"{target} already exists, and nothing was written. Name another folder: rowmill init DIR")
    try:
        for target, source in targets.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(files("rowmill.jobs").joinpath(source).read_bytes())
    except OSError as error:
        raise JobError(f"Cannot write to {directory}: {describe(error)}. Name another folder.") from None
    job, output = (shlex.quote(str(Path(directory, path))) for path in ("job.yaml", f"out/{name}"))
    others = "; ".join(f"{other} {starter.summary}" for other, starter in STARTERS.items() if other != name)
    return (
        f"Wrote {' and '.join(map(str, targets))}. Next:\n  rowmill run {job}\n  rowmill show {output}\n"
        f"--starter names another: {others}."
    )
