"""Notices: counts of what a job cut, skipped, replaced or left out, each with the setting that changes it."""

from collections.abc import Iterable, Mapping
from typing import Any

from loguru import logger

from rowmill.runner.terminal import shorten
from rowmill.schemas.stored import Notice

Notices = dict[str, Notice]
# A code, and the detail that its message names.
Note = tuple[str, str]

# A message is printed after its count.
_MESSAGES = {
    "empty_input": "input rows, so the table is empty. Check input.uri, input.where and input.limit.",
    "empty_step": "rows came out of the step, so its table is empty.",
    "unmarked_failures": "rows that the query read had failed, and have null results. Select {0} to keep them marked, "
    "or add `where {0} is null`.",
    "dropped_rows": "rows are left out, since the step's function returned None or an empty list for them.",
    "repeated_rows": "rows repeat an earlier one, and are left out. {} in the step's folder lists them.",
    "uncompared_rows": "rows are kept without being compared, since their {} is null or a vector without a direction.",
    "unsearched_rows": "rows of {} are not searched, since they failed earlier or their vector has no direction.",
    "filtered_rows": "rows do not meet input.where, and are left out.",
    "skipped_outputs": "files lie in output folders and are skipped, such as {}. Name one in input.uri to read it.",
    "skipped_formats": "files of another format are skipped, such as {}. input.uri and input.format choose the files.",
    "skipped_pdfs": "PDFs are skipped, such as {}. Set input.format: documents to read their pages.",
    "skipped_unlisted": "files are not in their table's own index and are skipped, such as {}. "
    "Name one in input.uri to read it.",
    "guessed_encoding": "files are not UTF-8, and their encoding is a guess, such as {}. "
    "If their text looks garbled, set input.encoding.",
    "nan_values": "values are NaN and are read as null, first in {}. Put quotes around one that is meant as text.",
    "mixed_columns": "columns hold values of several types and are written as text, such as {}. "
    "input.keep_columns can leave them out.",
    "cut_rows": "rows were cut to fit the model. prompt.overflow decides that; `error` refuses such rows.",
    "cut_tokens": "tokens were cut from them, as the column of truncated tokens shows. See prompt.overflow.",
    "unused_text": "rows have words beside a tool call, which the chat template leaves out by design.",
    "unused_options": "lines set {}, which the chat template does not read. model.tokenizer can name another.",
    "unused_stop": "lines have both stop and response_format, and end where the JSON does. Remove stop.",
    "converted_role": "rows have a {} message, which the chat template does not take, so it is written as the user's. "
    "model.tokenizer can name another template.",
    "lowered_limit": "lines ask for more new tokens than the model has room for, and get fewer. Lower max_tokens.",
    "loose_schema": "rows are generated without enforcing {}, and are then checked against the whole schema. "
    "Remove that from sampling.json_schema to accept every result.",
    "hidden_markers": "results hold special tokens that their text leaves out. The token ids have them, and "
    "sampling.stop can end a result at one.",
    "max_turns": "episodes reached episode.max_turns while the model called a tool or the user had more to say.",
    "server_reasoning": "replies came with a thought that is not stored. sampling.reasoning: auto stores new ones.",
    "no_target": "rows have no target and are left out of {}. Fill it in, or name another `target`.",
    "unknown_target": "rows have a target that names no choice or label, and are left out of {}. "
    "Check `target_is` and `first_index`.",
    "unmatched_target": "rows have a target that target_regex does not match, and are left out of {}.",
    "list_like_target": "targets of {} are texts that look like lists, and count as one answer each. "
    "Store a real list in `target` to mean several.",
    "no_value": "rows have no number to average and are left out of {}. Check its `column` or `per`.",
    "no_grade": "rows are left out of {}, since its function returned None for them.",
    "grader_failed": "rows could not be graded: {}",
    "unchecked": "rows were written by an earlier release, which misread some chats, tables and models. "
    "Run the job again: it computes only the rows that would differ.",
}
_DETAIL_LENGTH = 400


def notice(code: str, count: int, detail: str = "") -> Notices:
    return {code: Notice(count=count, message=_MESSAGES[code].format(shorten(detail, _DETAIL_LENGTH)))}


def counted(notes: Mapping[Note, int]) -> Notices:
    return merge_notices(notice(code, count, detail) for (code, detail), count in notes.items() if count)


def merge_notices(groups: Iterable[Notices]) -> Notices:
    """Counts add up, and the first message stands for all."""
    merged: Notices = {}
    for group in groups:
        for code, entry in group.items():
            first = merged.get(code)
            merged[code] = Notice(count=first.count + entry.count, message=first.message) if first else entry
    return merged


def as_data(notices: Notices) -> dict[str, dict[str, Any]]:
    return {code: entry.model_dump() for code, entry in notices.items()}


def notice_lines(notices: dict[str, dict[str, Any]]) -> list[str]:
    return [f"notice    {entry['count']:,} {entry['message']}" for entry in notices.values()]


def log_notices(notices: Notices) -> None:
    for entry in notices.values():
        logger.warning("{:,} {}", entry.count, entry.message)
