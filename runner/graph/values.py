"""What a user's function returns, as JSON that keeps its types. A stranger's pickle could run code."""

import base64
import json
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

_TAG = "\0type"
# A datetime is a date too, so it goes first.
_TYPES: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "duration": (timedelta, lambda own: own // timedelta(microseconds=1), lambda count: timedelta(microseconds=count)),
    "decimal": (Decimal, str, Decimal),
    "bytes": (bytes, lambda own: base64.b64encode(own).decode(), base64.b64decode),
}


def _tagged(value: Any) -> Any:
    for name, (kind, write, _) in _TYPES.items():
        if isinstance(value, kind):
            return {_TAG: name, "value": write(value)}
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        return value.tolist()
    raise TypeError(f"it returned a {type(value).__name__}, which a table cannot hold")


def _untagged(fields: dict[str, Any]) -> Any:
    return _TYPES[fields[_TAG]][2](fields["value"]) if _TAG in fields else fields


def encode(value: Any) -> bytes:
    return json.dumps(value, default=_tagged, ensure_ascii=False).encode()


def decode(data: bytes) -> Any:
    return json.loads(data, object_hook=_untagged)
