"""A row's conditioning: a vector in place of a placeholder token, and a code prompt after the text."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors

from rowmill.backends.filesystems import open_filesystem, storage_error
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.prompts import Conditions, virtual_token
from rowmill.runner.inputs.columns import nested, require_column
from rowmill.runner.prompts.packed_strings import decode_codes, decode_vector
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError, describe
from rowmill.schemas.job import Job, read_once
from rowmill.schemas.retries import retried

_EPSILON = 1e-12


@dataclass(frozen=True)
class Condition:
    placeholder: int | None = None
    # Stand-in ids.
    vector: int | None = None
    frames: list[int] = field(default_factory=list)
    values: Conditions | None = None
    # Those of a plain prompt's images, which follow its BOS if it has one.
    images: list[int] = field(default_factory=list)
    bos: int | None = None

    @property
    def length(self) -> int:
        """How many tokens it adds to a prompt."""
        return len(self.frames) + len(self.images)

    def apply(self, tokens: list[int]) -> list[int]:
        if self.images:
            start = int(tokens[:1] == [self.bos])
            return tokens[:start] + self.images + tokens[start:]
        if self.placeholder is None:
            return tokens + self.frames
        if self.vector is None and self.placeholder in tokens:
            raise RowError("null_value", "the prompt has a placeholder, and the row's vector is null.")
        if self.vector is not None and self.placeholder not in tokens:
            raise RowError("no_placeholder", "the prompt lacks conditioning.placeholder, so the vector has no place.")
        return [self.vector if self.vector and token == self.placeholder else token for token in tokens] + self.frames


class Conditioner:
    def __init__(self, job: Job) -> None:
        assert job.conditioning is not None
        self._job, self._settings = job, job.conditioning

    @cached_property
    def codebooks(self) -> np.ndarray | None:
        job, uri = self._job, self._settings.codebooks
        return read_once(job, "conditioning.codebooks", lambda: _read_codebooks(job, uri) if uri else None)

    def settings(self) -> dict[str, Any]:
        given = self._settings.model_dump(mode="json", exclude_defaults=True, exclude={"codebooks"})
        given |= {key: digest(given[key]) for key in ("vector", "codes") if key in given}
        if self.codebooks is not None:
            given["codebooks"] = digest(self.codebooks.shape, hashlib.sha256(self.codebooks.tobytes()).hexdigest())
        return {f"conditioning.{key}": value for key, value in given.items()}

    def columns(self, schema: pa.Schema) -> set[str]:
        named = {key: column for key in ("vector_column", "codes_column") if (column := getattr(self._settings, key))}
        for key, column in named.items():
            require_column(f"conditioning.{key}", column, schema)
        return set(named.values())

    def fit(self, facts: ModelFacts, tokenizer: Tokenizer | None) -> None:
        task, self._width = self._job.task, facts.width
        if (
            facts.family != "causal"
            or facts.own_window
            or not (task.kind in ("generate", "choose") or task.continuation)
        ):
            raise JobError(
                "conditioning: it needs a causal transformers model, and generate, choose or a continuation to score."
            )
        if self.codebooks is not None and self.codebooks.shape[2] != facts.width:
            raise JobError(
                f"conditioning.codebooks: its tables are {self.codebooks.shape[2]} wide, and the model {facts.width}."
            )
        given = self._settings.placeholder
        ids = (
            [] if given is None else [given] if isinstance(given, int) else tokenizer.encode(given) if tokenizer else []
        )
        if given is not None and (len(ids) != 1 or ids[0] >= facts.vocabulary):
            raise JobError(f"conditioning.placeholder: {given!r} is not one token of the model. Give one, or its id.")
        self._placeholder = ids[0] if ids else None
        try:
            self._shared = self._parse("vector", self._settings.vector), self._parse("codes", self._settings.codes)
        except RowError as error:
            raise JobError(f"conditioning.{error.args[1]}") from None

    def read(self, values: dict[str, Any]) -> Condition:
        columns = self._settings.vector_column, self._settings.codes_column
        vector, codes = (
            self._parse(kind, nested(values[column])) if column else shared
            for kind, column, shared in zip(("vector", "codes"), columns, self._shared, strict=True)
        )
        found: Conditions = {virtual_token(each): each for each in (*vector, *codes)}
        return Condition(
            self._placeholder, virtual_token(vector[0]) if vector else None, list(map(virtual_token, codes)), found
        )

    def _parse(self, kind: str, value: Any) -> list[np.ndarray]:
        parse: Callable[[Any], list[np.ndarray]] = self._vector if kind == "vector" else self._frames
        try:
            return [] if value in (None, "") else parse(value)
        except (TypeError, ValueError, OverflowError) as error:
            raise RowError("bad_conditioning", f"{kind}: {describe(error)}.") from None

    def _vector(self, value: Any) -> list[np.ndarray]:
        vector = np.array(decode_vector(value) if isinstance(value, str) else value, np.float64)
        if vector.shape != (self._width,) or not np.isfinite(vector).all():
            raise ValueError(f"it must be {self._width} finite numbers, and has the shape {vector.shape}")
        return [(vector / max(float(np.sqrt(np.square(vector).sum())), _EPSILON)).astype(np.float32)]

    def _frames(self, value: Any) -> list[np.ndarray]:
        assert self.codebooks is not None
        codes, (count, size, _) = (
            decode_codes(value) if isinstance(value, str) else np.array(value),
            self.codebooks.shape,
        )
        if (
            codes.ndim != 2
            or len(codes) != count
            or (codes.size and (codes.dtype.kind != "i" or codes.min() < 0 or codes.max() >= size))
        ):
            raise ValueError(f"they must be {count} rows, one for each codebook, of whole numbers below {size}")
        return list(np.ascontiguousarray(codes.T, np.int64))


def _read_codebooks(job: Job, uri: str) -> np.ndarray:
    filesystem, path = open_filesystem("conditioning.codebooks", uri, job.model.storage_options)
    try:
        data = retried(lambda: filesystem.cat_file(path))
    except Exception as error:
        raise storage_error("model.uri", f"read conditioning.codebooks, {uri}", error) from None
    from rowmill.backends.model.tensors import float_type

    try:
        entries = sorted(
            safetensors.deserialize(data), key=lambda entry: re.sub(r"\d+", lambda m: m[0].zfill(9), entry[0])
        )
        tables = [np.frombuffer(each["data"], float_type(each["dtype"])).reshape(each["shape"]) for _, each in entries]
        return np.concatenate([table.reshape(-1, *table.shape[-2:]) for table in tables]).astype(np.float32)
    except Exception as error:
        raise JobError(
            f"conditioning.codebooks: {describe(error)}. Give a safetensors file of [codes, width] tables of one shape."
        ) from None
