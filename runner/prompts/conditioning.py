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
    """What one row's prompt holds beside text, as virtual token ids. `values` has what those ids stand for."""

    placeholder: int | None = None
    vector: int | None = None
    frames: list[int] = field(default_factory=list)
    values: Conditions | None = None
    # The images of a plain prompt, which go first, or after its BOS.
    images: list[int] = field(default_factory=list)
    bos: int | None = None

    @property
    def length(self) -> int:
        """How many tokens `apply` adds."""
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
    """Reads each row's `Condition` as the section `conditioning` says. Call `fit` before `read`."""

    def __init__(self, job: Job) -> None:
        assert job.conditioning is not None
        self._job, self._settings = job, job.conditioning

    @cached_property
    def codebooks(self) -> np.ndarray | None:
        job, uri = self._job, self._settings.codebooks
        return read_once(job, "conditioning.codebooks", lambda: _read_codebooks(job, uri) if uri else None)

    def settings(self) -> dict[str, Any]:
        """The entries in the fingerprint."""
        keys = self._settings.model_dump(mode="json", exclude_defaults=True, exclude={"codebooks"})
        keys |= {key: digest(keys[key]) for key in ("vector", "codes") if key in keys}
        if self.codebooks is not None:
            keys["codebooks"] = digest(self.codebooks.shape, hashlib.sha256(self.codebooks.tobytes()).hexdigest())
        return {f"conditioning.{key}": value for key, value in keys.items()}

    def columns(self, schema: pa.Schema) -> set[str]:
        named = {key: column for key in ("vector_column", "codes_column") if (column := getattr(self._settings, key))}
        for key, column in named.items():
            require_column(f"conditioning.{key}", column, schema)
        return set(named.values())

    def fit(self, facts: ModelFacts, tokenizer: Tokenizer | None) -> None:
        task, self._width, name = self._job.task, facts.width, self._settings.placeholder
        is_causal = facts.family == "causal" and not facts.trained_window
        if not (is_causal and (task.kind in ("generate", "choose") or task.continuation)):
            raise JobError(
                "conditioning: it needs a causal transformers model, and generate, choose or a continuation to score."
            )
        if self.codebooks is not None and (width := self.codebooks.shape[2]) != facts.width:
            raise JobError(f"conditioning.codebooks: its tables are {width} wide, and the model {facts.width}.")
        ids = [name] if isinstance(name, int) else tokenizer.encode(name) if tokenizer and name else []
        if name is not None and (len(ids) != 1 or ids[0] >= facts.vocabulary):
            raise JobError(f"conditioning.placeholder: {name!r} is not one token of the model. Give one, or its id.")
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
        ids = list(map(virtual_token, [*vector, *codes]))
        arrays: Conditions = dict(zip(ids, [*vector, *codes], strict=True))
        return Condition(self._placeholder, ids[0] if vector else None, ids[len(vector) :], arrays)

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
        count, size, _ = self.codebooks.shape
        codes = decode_codes(value) if isinstance(value, str) else np.array(value)
        in_range = not codes.size or (codes.dtype.kind == "i" and codes.min() >= 0 and codes.max() < size)
        if not (codes.ndim == 2 and len(codes) == count and in_range):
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
        # Names sort by their numbers, so that `9` comes before `10`.
        entries = sorted(safetensors.deserialize(data), key=lambda e: re.sub(r"\d+", lambda m: m[0].zfill(9), e[0]))
        tables = [np.frombuffer(info["data"], float_type(info["dtype"])).reshape(info["shape"]) for _, info in entries]
        return np.concatenate([table.reshape(-1, *table.shape[-2:]) for table in tables]).astype(np.float32)
    except Exception as error:
        raise JobError(
            f"conditioning.codebooks: {describe(error)}. Give a safetensors file of [codes, width] tables of one shape."
        ) from None
