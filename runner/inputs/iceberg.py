"""Opens an Iceberg catalogue, and turns pyiceberg's failures into rowmill's errors."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rowmill.schemas.catalogs import secret_properties, sqlite_file
from rowmill.schemas.errors import JobError, RowmillError, RunError, describe
from rowmill.schemas.retries import is_full
from rowmill.schemas.secrets import Redactor

if TYPE_CHECKING:
    from pyiceberg.catalog import Catalog

# By name, since they come from pyiceberg, requests, thrift, botocore and SQLAlchemy, not all of which are installed.
_TRANSIENT = {
    "ConnectionError", "TimeoutError", "Timeout", "ServerError", "ServiceUnavailableError", "TooManyRequestsError",
    "CommitFailedException", "CommitStateUnknownException", "WaitingForLockException", "TTransportException",
    "OperationalError",
}  # fmt: skip


def require_pyiceberg(key: str) -> None:
    if find_spec("pyiceberg") is None:
        raise JobError(
            f"{key}: an Iceberg table needs a package that is not installed. Install rowmill with its `iceberg` extra."
        )


def open_catalog(settings: dict[str, Any], key: str, must_exist: bool = False) -> "Catalog":
    """The catalogue with these pyiceberg properties. `key` names the setting in errors.

    Only with `name` are they laid over that catalogue's entry in .pyiceberg.yaml or in PYICEBERG_CATALOG__*.
    An SQLite file is created, with its folder, unless it `must_exist`.
    """
    require_pyiceberg(key)
    properties = _flattened(settings)
    name = properties.pop("name", None)
    try:
        from pyiceberg import catalog as catalogs

        if file := sqlite_file(properties.get("uri")):
            if must_exist and not Path(file).is_file():
                raise JobError(f"{key}.uri: there is no file {file}. Check the path.")
            Path(file).parent.mkdir(parents=True, exist_ok=True)
        if not {"uri", "type"} & properties.keys() and (name or "").lower() not in catalogs.list_catalogs():
            unknown = f"no .pyiceberg.yaml has a catalogue {name!r}" if name else "it names no catalogue"
            raise JobError(f"{key}: {unknown}. Give its `uri` or `type`, or the `name` of one in .pyiceberg.yaml.")
        if name:
            return catalogs.load_catalog(name, **properties)
        kinds = {kind.value: kind for kind in catalogs.AVAILABLE_CATALOGS}
        if "type" in properties and properties["type"].lower() not in kinds:
            raise JobError(f"{key}.type: there is no {properties['type']!r}. Choose from {', '.join(kinds)}.")
        kind = kinds.get(properties.get("type", "").lower()) or catalogs.infer_catalog_type("default", properties)
        assert kind is not None
        # load_catalog would add the properties of the user's default catalogue, and send its token to this one.
        return catalogs.AVAILABLE_CATALOGS[kind]("default", properties)
    except Exception as error:
        raise catalog_error(settings, key, "open the catalogue", error) from None


def catalog_error(settings: dict[str, Any], key: str, action: str, error: Exception) -> RowmillError:
    """The error to report when `action` failed: a RunError if running again may help, else a JobError."""
    if isinstance(error, RowmillError):
        return error
    # SQLAlchemy's text adds the statement and a link to that of the database's own error.
    cause = Redactor({}, [secret_properties(settings)]).clean(describe(getattr(error, "orig", None) or error))
    is_refusal = any(words in cause for words in ("unable to open", "readonly", "authentication failed", "no such"))
    if is_full(error) or (_TRANSIENT & {kind.__name__ for kind in type(error).__mro__} and not is_refusal):
        return RunError(f"{key}: cannot {action}: {cause}. Finished work is kept; run the command again.")
    return JobError(f"{key}: cannot {action}: {cause}. Check the catalogue's settings.")


def _flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """pyiceberg's form: text under dotted names, which an override such as catalog.s3.region=x gives as a mapping."""
    properties: dict[str, Any] = {}
    for name, value in settings.items():
        if prefix + name == "auth":  # The one property that is a mapping.
            properties[name] = value
        elif isinstance(value, dict):
            properties |= _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            properties[prefix + name] = value if isinstance(value, str) else json.dumps(value)
    return properties
