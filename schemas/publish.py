"""`output.publish`: the Delta or Iceberg table that a finished output is copied to."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rowmill.schemas.catalogs import Catalog
from rowmill.schemas.fields import Name, Section, wrong
from rowmill.schemas.secrets import hide_uri_secrets

# By format: the keys that it needs, and those that it may have.
_REQUIRED = {"delta": ("uri",), "iceberg": ("catalog", "table")}
_OPTIONAL = {"delta": ("storage_options",), "iceberg": ()}


class Publish(Section):
    """A table that one commit makes equal to the finished output. It needs `id_column`, and the format's extra."""

    format: Literal["delta", "iceberg"]
    """The table's format."""
    uri: Name | None = None
    """Delta: the table's folder, local or on an object store."""
    storage_options: dict[str, Any] = Field(default_factory=dict, repr=False)
    """Delta: passed to deltalake, whose names are not fsspec's. Never written to logs or results."""
    catalog: Catalog | None = Field(None, repr=False)
    """Iceberg: pyiceberg's properties of the catalogue, or its name in .pyiceberg.yaml."""
    table: Name | None = None
    """Iceberg: the table, as `namespace.name`."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for key in (key for key in self.departures() if key != "format"):
            if key not in _REQUIRED[self.format] + _OPTIONAL[self.format]:
                needs = " and ".join(_REQUIRED[self.format])
                raise wrong(key, f"it does not apply to {self.format}, which takes {needs}. Remove it, or set format")
        for key in _REQUIRED[self.format]:
            if getattr(self, key) is None:
                raise wrong(key, f"{self.format} needs it. Add it")
        if self.table and not all(self.table.rpartition(".")):
            raise wrong("table", "it needs a namespace. Write it as in support.tickets")
        if self.uri and self.uri.startswith("memory://"):
            raise wrong("uri", "a table in memory would be gone at once. Give a folder")
        return self

    @property
    def name(self) -> str:
        """The table, for messages."""
        return hide_uri_secrets(self.uri or self.table or "")
