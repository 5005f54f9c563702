"""The ways in which pandas writes a whole frame as one JSON object."""

from typing import Any


def rows_of_frame(found: dict[str, Any]) -> list[dict[str, Any]] | None:
    """None for an object that may as well be one row."""
    match found:
        case {"schema": {"fields": list()}, "data": list(rows)} if len(found) == 2 and _all_are(dict, rows):
            return rows
        case {"columns": list(names), "data": list(rows)} if found.keys() <= {"columns", "index", "data"}:
            fits = _all_are(list, rows) and all(len(row) == len(names) for row in rows)
            return [dict(zip(map(str, names), row, strict=True)) for row in rows] if fits else None
    if found and all(map(_is_numbered, found.values())):
        index = dict.fromkeys(at for column in found.values() for at in column)
        return [{name: column.get(at) for name, column in found.items()} for at in index]
    return list(found.values()) if found and _is_numbered(found) and _all_are(dict, list(found.values())) else None


def _has_equal_objects(found: dict[str, Any]) -> bool:
    values = list(found.values())
    return bool(values) and _all_are(dict, values) and all(each.keys() == values[0].keys() for each in values)


def looks_like_table(found: dict[str, Any]) -> bool:
    """Columns by an index of names, columns as lists, or rows wrapped in an object."""
    values = list(found.values())
    if any(_is_numbered(each) and len(each) > 1 for each in values):
        return True
    if _has_equal_objects(found):
        return len(values[0]) > 1
    if values and _all_are(list, values) and len(set(map(len, values))) == 1 and _all_are(str, values[0]):
        return len(values[0]) > 1
    return any(isinstance(found.get(name), list) for name in ("data", "rows", "records"))


def _all_are(kind: type, values: list[Any]) -> bool:
    return all(isinstance(value, kind) for value in values)


def _is_numbered(value: Any) -> bool:
    return isinstance(value, dict) and all(key.removeprefix("-").isdecimal() for key in value)
