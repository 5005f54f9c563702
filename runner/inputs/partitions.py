"""Hive partitions: folders named `key=value` give the rows below them a column."""

import os
import re
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from rowmill.runner.inputs.listing import InputFile

_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def partitions_of(files: list[InputFile]) -> tuple[list[dict[str, Any]], dict[str, pa.DataType]]:
    """Each file's values, and the columns. One holds numbers only if that loses nothing: `01` stays text."""
    found: list[dict[str, Any]] = []
    for file in files:
        pairs = (folder.partition("=") for folder in file.folders if _indexed(file) is None)
        found.append(
            {unquote(key): None if text == _NULL else unquote(text) for key, equals, text in pairs if key and equals}
        )
    types = {}
    for name in dict.fromkeys(name for own in found for name in own):
        given = [own for own in found if own.get(name) is not None]
        numbers = given and all(_WHOLE_NUMBER.fullmatch(own[name]) for own in given)
        types[name] = pa.int64() if numbers else pa.string()
        for own in given if numbers else ():
            own[name] = int(own[name])
    for own, file in zip(found, files, strict=True):
        for name, value in (_indexed(file) or {}).items():
            own[name], types[name] = value.as_py(), value.type
    # The files give a column its type. One that none of them has yet is all nulls.
    for schema in dict.fromkeys(file.member.schema for file in files if file.member and file.member.schema):
        types |= {field.name: field.type for field in schema}
    return found, types


def paths_of(files: list[InputFile]) -> list[str]:
    """From the folder that input.uri names, or the one that holds all that it names. They stay when that is moved."""
    names = [file.name.partition("?")[0].split("/") if "://" in file.name else file.name.split("/") for file in files]
    roots = [name[: len(name) - 1 - len(file.folders)] for name, file in zip(names, files, strict=True)]
    shared = len(os.path.commonprefix(roots))  # noqa: RUF071  Of lists of names.
    return ["/".join(name[shared:]) for name in names]


def _indexed(file: InputFile) -> dict[str, pa.Scalar] | None:
    return file.member.partition if file.member else None
