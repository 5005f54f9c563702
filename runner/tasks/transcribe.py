"""The task `transcribe`: a recording's text, its language and its timed segments."""

import hashlib
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from rowmill.backends.model.audio import duration_of, require_audio_extra
from rowmill.backends.types.requests import Request, TranscribeRequest
from rowmill.backends.types.results import Transcription
from rowmill.runner.inputs.identity import Identity
from rowmill.runner.prompts.audio import AudioSource, file_named
from rowmill.runner.tasks.base import Cells, ModelView, RowWork, Slot, Task
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError, suggest

_SEGMENT = pa.struct({"start": pa.float64(), "end": pa.float64(), "text": pa.string()})
_FILE_IS = " The file is "


def _naming(error: str, file: str) -> str:
    """The error with its file's name. A reused result may still have the name of another file with the same bytes."""
    return error.partition(_FILE_IS)[0] + (_FILE_IS + file if file else "")


class TranscribeTask(Task):
    """Gives what is said in a recording."""

    headline = ("text", "language")
    fields = pa.schema(
        {"text": pa.string(), "language": pa.string(), "segments": pa.list_(_SEGMENT), "seconds": pa.float64()}
    )
    reads_prompts = False
    draws_text = True
    recordings: AudioSource

    def input_columns(self, schema: pa.Schema) -> set[str]:
        require_audio_extra("task.kind", "av")
        if changed := self.job.prompt.model_dump(exclude_defaults=True):
            raise JobError(f"prompt.{min(changed)}: a job on recordings has no prompt. Remove the key.")
        for key, value in (("conditioning", self.job.conditioning), ("input.chunk", self.job.input.chunk)):
            if value:
                raise JobError(f"{key}: it applies to text, and not to recordings. Move it to a later step.")
        self._column = self.job.task.audio_column or (schema.names[0] if len(schema) == 1 else "audio")
        if not self.job.task.audio_column and self._column not in schema.names:
            raise JobError(
                f"task.audio_column: the input has no column `audio`. Name one of {', '.join(schema.names[:20])}, "
                "or set input.format: audio to read a folder's recordings themselves."
            )
        self.recordings = AudioSource(self.job, schema, "task.audio_column", self._column)
        self.reads_outside = self.recordings.column_points_outside
        return {self._column}

    def outside_version(self, shards: Iterable[list[dict[str, Any]]]) -> str:
        return self.recordings.version(shards)

    def look_ahead(self, rows: list[dict[str, Any]]) -> None:
        self.recordings.fetch_ahead(rows)

    def check(self, model: ModelView) -> None:
        assert model.facts.speech is not None
        asked, known = self.job.task.language, model.facts.speech.languages
        if asked not in ("auto", *(known or ["en"])):
            fix = f"Give a code, such as en or de. {suggest(asked, list(known))}" if known else "It is English-only."
            raise JobError(f"task.language: the model does not know {asked!r:.40}. {fix}")
        self._language = "en" if not known else None if asked == "auto" else asked

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        file = file_named(values[self._column])
        try:
            data = self.recordings.read(values[self._column], self._column)
            seconds = duration_of(data)
        except RowError as error:
            raise RowError(error.args[0], _naming(error.args[1], file)) from None
        key = digest(model.fingerprint, hashlib.sha256(data).hexdigest())
        request = TranscribeRequest(key, data, self._language, seconds)
        return RowWork([Slot(key, {"prompt_tokens": 0, "truncated_tokens": 0}, file)], request)

    def error_in(self, slot: Slot, error: str) -> str:
        return self.clean_error(_naming(error, slot.detail)) if slot.detail is not None else error

    def totals(self, request: Request) -> dict[str, float]:
        assert isinstance(request, TranscribeRequest)
        return {"audio_seconds": request.seconds}

    def inconsistency(self, stored: Cells, request: Request, model: ModelView) -> str | None:
        spoken = "".join(segment["text"] for segment in stored["segments"] or ())
        is_joined = "".join(spoken.split()) == "".join((stored["text"] or "").split())
        return None if is_joined else "its text is not that of its segments"

    def cells(self, result: Transcription, slot: Slot) -> Cells:
        cells = {
            "text": "".join(segment.text for segment in result.segments).strip(),
            "language": result.language,
            "segments": [segment._asdict() | {"text": segment.text.strip()} for segment in result.segments],
            "seconds": result.seconds,
        }
        if result.loops_at is not None:
            cells["error"] = (
                f"cut_short: the model repeats itself without end in the window from {result.loops_at:.0f} s, which "
                "the text leaves out. Set task.language, or use a larger model."
            )
        return cells
