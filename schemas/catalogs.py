"""The settings of an Iceberg catalogue: pyiceberg's properties, most of which may be credentials."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Annotated, Any

from pydantic import BeforeValidator

from rowmill.schemas.keys import CATALOG_KEYS

# The properties that say which catalogue it is. All others are treated as storage options are.
_PUBLIC = ("name", "type", "uri", "warehouse")
_SQLITE = "sqlite:///"


def _named(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


# A catalogue's name alone may stand for the mapping.
Catalog = Annotated[dict[str, Any], BeforeValidator(_named, json_schema_input_type=str | dict[str, Any])]


def catalogs_of(job: Any) -> dict[str, dict[str, Any]]:
    """The catalogues that a job sets, by their dotted keys."""
    values = {key: reduce(lambda at, name: getattr(at, name, None), key.split("."), job) for key in CATALOG_KEYS}
    return {key: catalog for key, catalog in values.items() if catalog is not None}


def public_properties(catalog: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in catalog.items() if name in _PUBLIC}


def secret_properties(catalog: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in catalog.items() if name not in _PUBLIC}


def sqlite_file(uri: Any) -> str | None:
    """The database file that a catalogue's `uri` names, if it is SQLite's."""
    path = uri.removeprefix(_SQLITE).partition("?")[0] if isinstance(uri, str) and uri.startswith(_SQLITE) else ""
    return path if path and not path.startswith((":memory:", "file:")) else None


def locate_catalog(catalog: dict[str, Any], locate: Callable[[str, str], str]) -> None:
    """Make the paths of an SQL catalogue absolute, in place. `locate` takes a property's name and its path."""
    uri, warehouse = catalog.get("uri"), catalog.get("warehouse")
    if path := sqlite_file(uri):
        catalog["uri"] = str(uri).replace(_SQLITE + path, _SQLITE + locate("uri", path), 1)
    # To a REST or Glue catalogue, a warehouse is a name.
    is_sql = catalog.get("type") == "sql" or str(uri).startswith(("sqlite", "postgresql"))
    if is_sql and isinstance(warehouse, str) and warehouse and not warehouse.startswith("file:/"):
        catalog["warehouse"] = locate("warehouse", warehouse)
