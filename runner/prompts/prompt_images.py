"""A prompt's images: where a row has them, and the virtual tokens that stand for them."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from rowmill.backends.model.images import decode_image
from rowmill.backends.model.processor import Processor
from rowmill.backends.types.prompts import Conditions, Messages, PromptImage, image_parts
from rowmill.runner.inputs.columns import nested, require_column
from rowmill.runner.prompts.images import ImageSource
from rowmill.runner.prompts.messages import image_sources
from rowmill.schemas.errors import RowError
from rowmill.schemas.job import Job

_KEY = "prompt.image_column"


class RowImages:
    """In `prompt.image_column`, and in the parts of chats. Knows nothing of the model."""

    def __init__(self, job: Job, schema: pa.Schema, chat_columns: set[str]) -> None:
        self.column, self.chat_columns = job.prompt.image_column, chat_columns
        self.source = ImageSource(job, schema, _KEY, self._cells)
        kind = require_column(_KEY, self.column, schema) if self.column else None
        self.column_points_outside = kind is not None and self.source.may_point_outside(kind)

    def in_column(self, values: dict[str, Any]) -> list[Any]:
        """A row without an image has null there, or an empty list."""
        cell = nested(values.get(self.column)) if self.column else None
        return cell if isinstance(cell, list) else [] if cell in (None, "") else [cell]

    def version(self, shards: Iterable[list[dict[str, Any]]]) -> str:
        """Changes with the files that these rows point to. Empty if they have no image at all."""
        found = False

        def noted(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
            nonlocal found
            found = found or any(True for values in rows for _ in self._cells(values))
            return rows

        version = self.source.versions(map(noted, shards))
        return version if found else ""

    def _cells(self, values: dict[str, Any]) -> Iterator[Any]:
        yield from self.in_column(values)
        for column in self.chat_columns:
            yield from image_sources(values.get(column))


class PromptImages:
    """In a chat, an image is the part {type: image, id: its digest}."""

    def __init__(self, rows: RowImages, processor: Processor) -> None:
        self._rows, self.processor = rows, processor
        # Of the rows at hand, by digest: each with the text that stands for it.
        self._known: dict[str, tuple[PromptImage, str]] = {}

    def look_ahead(self, rows: list[dict[str, Any]]) -> None:
        self._known = {}
        self._rows.source.fetch_ahead(rows)

    def parts_in_column(self, values: dict[str, Any]) -> list[dict[str, Any]]:
        return [self._part(cell, self._rows.column or "") for cell in self._rows.in_column(values)]

    def attach(self, messages: Messages, values: dict[str, Any]) -> Messages:
        """The column's images go where a part marks their place, and the others before the user's first text."""
        spare = self.parts_in_column(values)

        def resolved(part: dict[str, Any]) -> dict[str, Any]:
            if part["type"] != "image" or part["source"] is not None:
                return self._part(part["source"], "an image part") if part["type"] == "image" else part
            if not spare:
                raise RowError("bad_messages", f"an image part names no image, and {_KEY} has none left for it.")
            return spare.pop(0)

        messages = [
            each | {"content": list(map(resolved, each["content"]))} if image_parts([each]) else each
            for each in messages
        ]
        if spare:
            at = next((at for at, message in enumerate(messages) if message["role"] == "user"), 0)
            content = messages[at]["content"]
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            messages[at] = messages[at] | {"content": spare + parts}
        return messages

    def expand(self, parts: list[dict[str, Any]], text: str) -> str:
        """Each placeholder becomes what the model's processor makes of its image."""
        return self.processor.expand(text, [self._known[part["id"]][1] for part in parts])

    def made_virtual(self, parts: list[dict[str, Any]], tokens: list[int]) -> list[int]:
        virtual, marker = (
            [token for part in parts for token in self._known[part["id"]][0].tokens],
            self.processor.image_token,
        )
        if tokens.count(marker) != len(virtual):
            raise RowError("bad_messages", "the model's chat template leaves out an image. Put it in a user's message.")
        replacements = iter(virtual)
        return [next(replacements) if token == marker else token for token in tokens]

    def conditions(self, parts: list[dict[str, Any]]) -> Conditions:
        images = (self._known[part["id"]][0] for part in parts)
        return {image.tokens[0]: image for image in images}

    def _part(self, cell: Any, name: str) -> dict[str, Any]:
        data = self._rows.source.read(cell, name)
        if (digest := hashlib.sha256(data).hexdigest()) not in self._known:
            # Decoded in full, so that a damaged file fails here, with its row alone.
            text, length, grid = self.processor.expansion(decode_image(data).size)
            self._known[digest] = PromptImage(data, digest, length, grid), text
        return {"type": "image", "id": digest}
